import gzip
import json
import resource
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator
from srcmtm.cli import options
from srcmtm.cli.app import app
from srcmtm.text.lines import MAX_LINE_BYTES, compress_for_path
from tests.support.runs import ENVIRONMENT, run_cli

SOURCE, TARGET = "The dog sees the cat.", "Der Hund sieht die Katze."
EXPORT = Path(__file__).parents[1] / "stored/exported-v2/model"
TOO_LONG = "a" * (3 * MAX_LINE_BYTES)


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained)


@pytest.fixture
def translate_cli(translator, monkeypatch):
    """Runs in this process, and returns stdout and the final error message."""
    monkeypatch.setattr(options, "load_translator", lambda *_: translator)

    def invoke_cli(*arguments, input=""):
        result = CliRunner().invoke(app, ["translate", "--model=m", *map(str, arguments)], input)
        assert isinstance(result.exception, SrcmtmError | None), result.output
        return result.stdout, str(result.exception or "")

    return invoke_cli


def test_file_and_stdin_give_the_same_lines(translate_cli, tmp_path):
    (path := tmp_path / "text.en.gz").write_bytes(gzip.compress(f"{SOURCE}\n\n".encode()))
    assert translate_cli(path) == translate_cli("-", input=f"{SOURCE}\n\n") == (f"{TARGET}\n\n", "")
    assert "cannot read" in translate_cli(tmp_path / "missing.md")[1]


def test_failed_lines_are_reported_and_the_rest_are_translated(
    translate_cli, translator, monkeypatch, caplog
):
    def fail_on_bad(lines, translate=translator.try_translate):
        results = zip(lines, translate(lines), strict=True)
        return [SrcmtmError("no text") if line == "bad" else text for line, text in results]

    monkeypatch.setattr(translator, "try_translate", fail_on_bad)
    output, error = translate_cli(
        input="\n".join([*[SOURCE] * 10, TOO_LONG, SOURCE, "bad", SOURCE])
    )
    assert output.split("\n") == [*[TARGET] * 10, "", TARGET, "", TARGET, ""]
    assert caplog.messages == [
        "srcmtm: standard input, line 11: longer than the limit of 1,048,576 bytes",
        "srcmtm: standard input, line 13: no text",
    ]
    assert error.startswith("2 of 14 lines failed")


def test_oversized_request_gets_an_error_row(translate_cli):
    requests = [json.dumps({"text": text}) for text in (SOURCE, TOO_LONG, SOURCE)]
    output, error = translate_cli("--format=jsonl", input="\n".join(requests))
    rows = list(map(json.loads, output.splitlines()))
    assert [row["text"] for row in rows] == [TARGET, "", TARGET]
    assert ("longer than" in rows[1]["error"], error[:17]) == (True, "1 requests failed")


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize(
    "value", [[{"text": SOURCE}, {"text": SOURCE, "terms": ["a"]}], [SOURCE, SOURCE], [SOURCE]]
)
def test_non_jsonl_json_is_not_translated_as_text(translate_cli, value, indent):
    prose = [SOURCE, "[1] The dog", '["The dog"] sees', '"The dog": the cat']
    output, error = translate_cli(
        "--format=jsonl", input="\n".join([json.dumps(value, indent=indent), *prose])
    )
    errors = [json.loads(line)["error"] for line in output.splitlines()]
    assert all("one object on each line" in message for message in [*errors[: -len(prose)], error])
    assert not any(errors[-len(prose) :])


def test_document_format_comes_from_suffix_or_flag(translate_cli, tmp_path):
    page = f"# {SOURCE}\n\n    {SOURCE}\n"
    (path := tmp_path / "page.md.gz").write_bytes(gzip.compress(page.encode()))
    expected = page.replace(SOURCE, TARGET, 1), ""
    assert translate_cli(path) == translate_cli("--input-format=markdown", input=page) == expected
    assert translate_cli(path, "--input-format=text")[0].endswith(f"\n{TARGET}\n")
    assert "not for markdown documents" in translate_cli(path, "--format=jsonl")[1]
    assert translate_cli(path, "--input-format=xliff")[1].startswith(f"{path}: not well-formed XML")
    path.write_bytes(path.read_bytes()[:-5])
    assert "truncated or damaged" in translate_cli(path)[1]


def test_document_is_written_despite_a_failed_segment(translate_cli):
    output, error = translate_cli("--input-format=markdown", input=f"{SOURCE}\n\n{TOO_LONG}\n")
    assert output == f"{TARGET}\n\n{TOO_LONG}\n"
    assert "\nline 3: longer than" in error


@pytest.mark.parametrize(
    "suffix", ["xml", "mdx", "yaml", "CSV", "tsv.gz", "properties", "strings", "docx", "tex"]
)
def test_unsupported_format_is_rejected_by_name(translate_cli, tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(compress_for_path(path, SOURCE.encode()))
    output, error = translate_cli(path)
    assert not output and "a format that srcmtm does not translate: " in error
    assert translate_cli(path, "--input-format=text") == (f"{TARGET}\n", "")


@pytest.mark.parametrize(
    ("document", "advice"),
    [
        ("\ufeff<!-- a -->\r\n<!DOCTYPE html>\r\n<p>a", "--input-format html"),
        ('<?xml version="1.0"?>\n<xliff>', "--input-format xliff"),
        ('<?xml version="1.0"?>\n<resources>', "XLIFF"),
        ('# a\nmsgid "a"\nmsgstr ""', "--input-format po"),
        ('{\n  "a": "b"\n}', "--input-format json"),
        ("1\n00:00:01,000 --> 00:00:02,000\na", "--input-format srt"),
        ("WEBVTT\n", "--input-format vtt"),
        ("# Title\n\na", "--input-format markdown"),
    ],
)
def test_document_on_stdin_is_rejected(translate_cli, document, advice):
    output, error = translate_cli(input=f"{document}\n")
    assert not output and advice in error


@pytest.mark.parametrize("line", ["<b>The dog</b>", "{name} sees", "[1] The dog", "# 1", "Note:"])
def test_line_with_inline_syntax_is_text(translate_cli, line):
    assert translate_cli(input=f"{line}\n{SOURCE}\n")[0].endswith(f"\n{TARGET}\n")


def test_out_replaces_only_its_own_unmodified_result(translate_cli, tmp_path):
    source, out = tmp_path / "en.json", tmp_path / "de.json"
    source.write_text(json.dumps({"a": SOURCE}))
    assert translate_cli(source, "--out", out) == translate_cli(source, "--out", out) == ("", "")
    assert json.loads(out.read_text()) == {"a": TARGET}
    source.write_text("{")
    assert "not valid JSON" in translate_cli(source, "--out", out)[1]
    assert json.loads(out.read_text()) == {"a": TARGET}
    assert "named twice" in translate_cli(source, "--out", source)[1]
    out.write_text("edited")
    assert "not an unmodified" in translate_cli(source, "--out", out)[1]
    assert (source.read_text(), out.read_text()) == ("{", "edited")


def test_out_is_compressed_and_written_despite_a_failed_line(translate_cli, tmp_path):
    error = translate_cli("--out", out := tmp_path / "de.gz", input=f"{TOO_LONG}\n{SOURCE}\n")[1]
    assert error.startswith("1 of 2 lines failed")
    assert gzip.decompress(out.read_bytes()).decode() == f"\n{TARGET}\n"


@pytest.mark.parametrize(
    "arguments",
    [
        ["translate", "--model", EXPORT],
        ["translate", "--model", EXPORT, "--input-format=html"],
        ["align", "--input=-"],
    ],
)
def test_short_write_fails_with_unbuffered_stdout(arguments, tmp_path):
    with (tmp_path / "out").open("wb") as stdout:
        result = run_cli(
            *arguments,
            input=b"The dog sees ||| the cat\n" * 4,
            stdout=stdout,
            stderr=subprocess.PIPE,
            env={**ENVIRONMENT, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5, 5)),
        )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, b"srcmtm: File too large")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["translate", "--model=m", "a.txt"], b"--out"),
        (["translate", "--model=m"], b"--out"),
        (["align", "--input=a.txt"], b"redirect to another file"),
    ],
)
def test_input_that_is_also_stdout_is_rejected(arguments, advice, tmp_path):
    (path := tmp_path / "a.txt").write_text(SOURCE)
    with path.open("ab") as stdout, path.open("rb") as stdin:
        result = run_cli(
            *arguments, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE, cwd=tmp_path
        )
    assert (result.returncode, path.read_text()) == (1, SOURCE)
    assert advice in result.stderr
