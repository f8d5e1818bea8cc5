"""`srcmtm serve`, with a trained model."""

import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

import srcmtm
from srcmtm import SrcmtmError, Translator
from srcmtm.cli.app import app
from srcmtm.serving.server import open_listener
from srcmtm.text.lines import read_lines
from tests.support.runs import ENVIRONMENT, start_cli
from tests.support.servers import PAIR, Client, read_response, run_server, wait_until

WITHOUT_TORCH = (  # Loading language_data's names takes hundreds of megabytes.
    "import sys; sys.modules.update(torch=None, language_data=None); import srcmtm.__main__"
)


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@contextmanager
def start_server(*arguments, warning=None, **options):
    with start_cli("serve", "--port=0", *arguments, text=True, **options) as process:
        try:
            assert not warning or warning in process.stderr.readline()
            line = process.stderr.readline()
            assert line.startswith("serving en to de at http://127.0.0.1:"), line
            yield process, Client(re.search(r"http\S+", line)[0])
        finally:
            process.kill()


def is_listening(client):
    with socket.socket() as probe:
        return probe.connect_ex(client.address) == 0


def test_export_is_served_without_torch_and_drains_on_sigterm(drafter, corpus, tmp_path):
    lines, model, glossary = read_lines(corpus / "test.en"), tmp_path / "model", tmp_path / "terms"
    assert invoke_cli("export", "--model", drafter, "--out", model).exit_code == 0
    glossary.write_text(f"{lines[0].split()[1]}\tFachwort\n")
    expected = Translator.load(model).translate(lines, reviews=1, glossary=glossary)
    assert "Fachwort" in expected[0]
    flags = f"--model={model}", "--threads=2", "--reviews=1", f"--glossary={glossary}"
    command, environment = [sys.executable, "-c", WITHOUT_TORCH], {"SRCMTM_API_KEY": "key"}
    with start_server(*flags, command=command, env=ENVIRONMENT | environment) as (process, client):
        glossary.unlink()
        assert client.translate(lines[0]).status == 400
        with ThreadPoolExecutor(16) as pool:
            responses = pool.map(lambda q: client.translate(q, api_key="key"), ["\0", *lines])
            assert [response.json.get("translatedText") for response in responses] == [
                None,
                *expected,
            ]
        body, connection = json.dumps({"q": lines, "api_key": "key", **PAIR}), client.connect()
        headers = {"Content-Type": "application/json", "Content-Length": len(body)}
        connection.request("POST", "/translate", body[:10], headers)
        assert client.send("GET", "/health").status == 200
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_listening(client))
        connection.send(body[10:].encode())
        assert read_response(connection).json == {"translatedText": expected}
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_language_flags_let_any_model_pass_the_weblate_probe(drafter, tmp_path):
    srcmtm.export(drafter, model := tmp_path / "model")
    config = model / "config.json"
    config.write_text(config.read_text().replace('"de"', '"fr"'))
    assert Translator.load(model).metadata.target_language == "fr"
    flags = f"--model={model}", "--src-lang=en", "--tgt-lang=de"
    with start_server(*flags, warning="translates en to fr") as (_, client):
        assert len(client.translate(["test"], api_key="").json["translatedText"]) == 1


def test_text_html_and_files_match_the_python_api(drafter, corpus):
    translator, (first, second, *_) = Translator.load(drafter), read_lines(corpus / "test.en")
    one, two = translator.translate([first, second])
    page = f'<h1 id="a">{first}</h1>\n<p>{second}</p>'
    files = {
        "html": page,
        "markdown": f"# {first}\n\n- {second}\n",
        "po": f'msgid "{first}"\nmsgstr ""\n',
    }
    with run_server(translator) as client:
        response = client.translate(f"\n  {first}\r\n\r\n{second} ").json
        assert response == {"translatedText": f"\n  {one}\r\n\r\n{two} "}
        response = client.translate(page, format="html").json
        assert response == {"translatedText": f'<h1 id="a">{one}</h1>\n<p>{two}</p>'}
        response = client.translate(first, alternatives=2).json
        assert (
            response["alternatives"] and response["translatedText"] not in response["alternatives"]
        )
        for kind, content in files.items():
            upload = client.post_multipart(
                "/translate_file", (f"a.{kind}", content.encode()), **PAIR
            )
            downloaded = client.download(upload).body.decode()
            assert one in downloaded and downloaded == srcmtm.translate_document(
                translator, content, kind
            )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key="], "the API key is empty"),
        (["--markup=html"], "--markup does not apply"),
        (["--host="], "--host is empty"),
        (["--iterations=3"], "iterations does not apply"),
        (["--glossary=absent.tsv"], "absent.tsv"),
        (["--tgt-lang=jp"], "--tgt-lang must be"),
        (["--tgt-lang=de"] * 2, "two models translate en to de"),
        (["--tgt-lang=de"] * 2 + ["--src-lang=en"] * 3, "1 or 3 times"),
    ],
)
def test_invalid_flag_is_rejected_at_startup(drafter, flags, cause):
    with pytest.raises(SrcmtmError, match=cause):
        invoke_cli("serve", "--model", drafter, "--port=0", *flags)


def test_empty_key_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("SRCMTM_API_KEY", "")
    with pytest.raises(SrcmtmError, match="the API key is empty"):
        invoke_cli("serve", "--model=never-loaded", "--port=0")


def test_port_in_use_is_reported():
    with open_listener("127.0.0.1", 0) as listener, pytest.raises(SrcmtmError, match="in use"):
        invoke_cli("serve", "--model=never-loaded", "--port", listener.getsockname()[1])


@pytest.mark.parametrize("missing", ["starlette", "uvicorn", "uvloop", "py3langid"])
def test_missing_extra_gives_a_one_line_error(monkeypatch, missing):
    for name in list(sys.modules):
        if name.startswith(("srcmtm.serving.", "uvicorn.protocols", missing)):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SrcmtmError, match=rf"^serve needs {missing}.*srcmtm\[serve\]'$"):
        invoke_cli("serve", "--model=never-loaded", "--port=0")
