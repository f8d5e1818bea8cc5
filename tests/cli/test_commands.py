import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

from srcmtm import Translator
from srcmtm.cli import demo
from srcmtm.cli.app import app
from tests.support.runs import ENVIRONMENT, make_train_arguments, read_log_rows, run_cli, start_cli

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["train", "--out=x", "--seed=-1"]]
)
def test_help_and_invalid_settings_do_not_import_torch(arguments):
    result = run_cli(*arguments, command=[sys.executable, "-X", "importtime", "-m", "srcmtm"])
    assert b"typer" in result.stderr
    assert b"torch" not in result.stderr


def test_train_accepts_the_documented_flags(corpus, tmp_path):
    result = run_cli(
        *("train", "--preset", "tiny", "--out", tmp_path, "--objective", "mask-predict"),
        *("--src", corpus / "train.en", "--tgt", corpus / "train.de", "--tgt-lang", "gsw"),
        *("--dev-src", corpus / "dev.en", "--dev-tgt", corpus / "dev.de", "--max-epochs", 1),
        *("--batch-tokens", 900, "--micro-batches", 3, "--seed", 4),
        *("--threads", 1, "--device", "cpu"),
    )
    assert (result.returncode, result.stdout) == (0, b"")
    assert re.search(
        rb"update (\d+)/\1  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left\n", result.stderr
    )
    assert b"nrefs:1|case:mixed" in result.stderr
    assert b"\x1b" not in result.stderr
    last = read_log_rows(tmp_path)[-1]
    assert 750 < last["tokens"] / last["update"] <= 900
    assert Translator.load(tmp_path).metadata.target_language == "gsw"


def test_train_shows_a_progress_bar_on_a_terminal(corpus, tmp_path):
    reader, terminal = pty.openpty()
    environment = ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "100"}
    output = b""
    with start_cli(*make_train_arguments(corpus, tmp_path), stderr=terminal, env=environment):
        os.close(terminal)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while chunk := os.read(reader, 4096):
                output += chunk
    assert all(text in output.decode() for text in ("━", "12/12", "tokens/s", "left"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.src": "absent.en"}, b"cannot read absent.en"),
        ({"data.tgt": "."}, b"cannot read .: Is a directory"),
        ({"data.dev_src": ""}, b"--dev-src is missing"),
        ({"model.widht": 3}, b"did you mean model.width"),
    ],
)
def test_invalid_setting_gives_a_one_line_error(corpus, tmp_path, overrides, message):
    result = run_cli(*make_train_arguments(corpus, tmp_path / "run", overrides))
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


def test_translate_output_is_line_aligned(trained):
    lines = ["The dog sees a cat.", "", "A child has\u2028helped the king.", " "]
    text = ("\ufeff" + "\r\n".join(lines)).encode()
    flags = ["--iterations", 3, "--length-beam", 2]
    result = run_cli(
        "translate", "--model", trained, *flags, input=text, env=ENVIRONMENT | {"LC_ALL": "C"}
    )
    expected = Translator.load(trained).translate(lines, iterations=3, length_beam=2)
    assert (result.stdout.decode().split("\n"), result.stderr) == ([*expected, ""], b"")


def test_translate_flushes_each_line_and_exits_silently_on_a_closed_pipe(trained):
    with start_cli("translate", "--model", trained, bufsize=0, **PIPES) as process:
        process.stdin.write(b"The dog sees a cat.\n")
        assert b"Hund" in process.stdout.readline()
        process.stdout.close()
        process.stdin.write(b"The dog sees a cat.\n")
        process.stdin.close()
        assert process.stderr.read() == b""


def test_translate_reports_a_full_disk(trained):
    with Path("/dev/full").open("wb") as full:
        result = run_cli(
            "translate", "--model", trained, input=b"A dog.\n", stdout=full, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr) == (1, b"srcmtm: No space left on device\n")


def test_translate_rejects_non_utf8_input(trained):
    result = run_cli("translate", "--model", trained, input="A dog.\nCafé\n".encode("latin-1"))
    assert result.returncode == 1
    assert result.stderr == b"srcmtm: standard input, line 2: not UTF-8 text; save as UTF-8\n"


def test_demo_builds_a_model_and_prints_its_metrics(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "_PAIR_COUNTS", {"train": 300, "dev": 5, "mono": 50, "test": 2})
    monkeypatch.setattr(demo, "_SETTINGS", dict.fromkeys(demo._SETTINGS, 2))
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path), "--device", "cpu"])
    assert result.exit_code == 0
    assert re.search(r"(?s)synthetic.*\nstudent +[\d.]+ .*nrefs:1", result.stdout)
    assert Translator.load(tmp_path).metadata.reviews
