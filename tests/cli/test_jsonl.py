import json

from srcmtm import Request, Translator
from tests.support.runs import run_cli

SOURCE = "The dog sees the cat."


def translate_jsonl(trained, lines, *flags):
    text = "".join(f"{line}\r\n" for line in lines).encode("utf-8-sig")
    result = run_cli("translate", "--model", trained, "--format=jsonl", *flags, input=text)
    assert b"Traceback" not in result.stderr
    return result.returncode, [json.loads(line) for line in result.stdout.splitlines()]


def test_requests_and_plain_lines_match_the_python_api(trained):
    request = {"id": "a  b", "text": SOURCE, "terms": ["Xylophon"], "partial": ["Ein", None]}
    exit_code, rows = translate_jsonl(
        trained, [json.dumps(request), "{0} sees.", ""], "--nbest=2", "--history"
    )
    expected = Translator.load(trained).translate_detailed(
        [Request(**request), "{0} sees.", ""], nbest=2, history=True
    )
    assert (exit_code, rows) == (0, json.loads(json.dumps(expected, default=vars)))
    assert rows[0]["id"] == "a  b"
    assert "<mask>" not in json.dumps(rows)


def test_each_invalid_request_gets_an_error_row(trained):
    invalid_requests = {
        '{"text": ': "not valid JSON",
        '{"id": 1, "txet": "a"}': "did you mean text?",
        '{"id": "\\ud800", "text": "\\ud800"}': "not UTF-8",
        '{"id": [], "text": "a"}': "id must be",
        '{"text": 5}': "text must be",
        '{"text": "a", "terms": 0}': "terms must be",
        "[" * 100_000: "not valid JSON",
        SOURCE: "not valid JSON",
    }
    exit_code, (*rows, last) = translate_jsonl(
        trained, [*invalid_requests, json.dumps({"text": SOURCE})], "--input-format=jsonl"
    )
    assert all(
        cause in row["error"] for cause, row in zip(invalid_requests.values(), rows, strict=True)
    )
    assert (exit_code, rows[1]["id"], last["text"], last["error"]) == (
        1,
        1,
        "Der Hund sieht die Katze.",
        None,
    )
