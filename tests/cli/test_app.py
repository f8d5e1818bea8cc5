"""Behaviour that all subcommands share."""

import shlex
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

import srcmtm
from srcmtm.cli.app import app
from srcmtm.common.errors import SrcmtmError
from tests.support.runs import read_files, run_cli

SUBCOMMANDS = typer.main.get_command(app).commands
EXPORT = Path(__file__).parents[1] / "stored/exported-v2/model"


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_version_flag_prints_the_version():
    assert invoke_cli("--version").stdout == f"srcmtm {srcmtm.__version__}\n"


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_help_has_an_example_that_parses(subcommand):
    examples = (
        invoke_cli(subcommand, "--help").stdout.partition("Example:\n")[2].partition("\n\n")[0]
    )
    assert examples
    for example in examples.replace("\\\n", "").splitlines():
        program, name, *arguments = shlex.split(example.split(" <")[0].split(" >")[0])
        assert (program, name) == ("srcmtm", subcommand)
        assert SUBCOMMANDS[subcommand].make_context(subcommand, arguments).params


@pytest.mark.parametrize("subcommand", SUBCOMMANDS)
def test_repeated_flag_is_rejected_unless_it_takes_a_list(subcommand):
    for flag in SUBCOMMANDS[subcommand].params:
        name = flag.opts[0]
        if flag.multiple or not name.startswith("--"):
            continue
        arguments = (
            [name, *(flag.secondary_opts or [name])] if flag.is_flag else [name, 1, f"{name}=2"]
        )
        result = invoke_cli(subcommand, *arguments)
        assert result.exit_code == 2 and f"{name} is given 2 times" in result.stderr


def test_repeated_setting_is_rejected():
    result = invoke_cli(
        "train", "--set", "model.width=8", "--set=model.heads=2", "--set=model.width =16"
    )
    assert result.exit_code == 2 and "--set model.width is given 2 times" in result.stderr


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("distill --src text --out text", "text is named twice"),
        ("distill --src text --out link", "link is named twice"),
        ("distill --src text --out report.html", "report.html exists"),
        ("distill --src text --out notes", "notes.partial exists"),
        ("distill --src notes.partial --out notes", "notes.partial is named twice"),
        ("distill --src text --out settings", ".settings.json exists"),
        ("distill --src text --out .", "must be a plain file"),
        ("report --src text --ref text --out .", "report.html exists"),
        ("report --src text --ref text --out text/inside", "text is a file"),
    ],
)
def test_user_files_are_never_replaced(tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    for name in ("text", "report.html", "notes.partial", ".settings.json"):
        (tmp_path / name).write_text("user data\n")
    (tmp_path / "link").symlink_to("text")
    before = read_files(tmp_path)
    with pytest.raises(SrcmtmError, match=cause) as error_info:
        invoke_cli(*command.split(), "--model", "never-loaded")
    assert "delete" not in str(error_info.value)
    assert read_files(tmp_path) == before


def test_missing_extension_gives_a_one_line_error():
    program = (
        "import sys; sys.modules['srcmtm_kernels._cpu_portable'] = None; import srcmtm.__main__"
    )
    result = run_cli(
        "align", "--input=-", command=[sys.executable, "-c", program], input=b"a ||| b"
    )
    assert (result.returncode, result.stderr.count(b"\n")) == (1, 1)
    assert b"pip install ." in result.stderr


@pytest.mark.parametrize("flag", ["--threads=0", "--nbest=101", "--beam=two", "--format=xml"])
def test_invalid_value_is_a_usage_error(flag):
    result = invoke_cli("translate", "--model=never-loaded", flag)
    assert result.exit_code == 2
    assert f"Invalid value for '{flag.partition('=')[0]}'" in result.stderr


@pytest.mark.parametrize(
    "arguments", [["--help"], ["translate", f"--model={EXPORT}", "--threads=1", "--format=text"]]
)
def test_cold_start_imports_neither_pydantic_nor_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "srcmtm"]
    result = run_cli(*arguments, command=command, input=b"A dog.\n")
    assert result.returncode == 0 and b"typer" in result.stderr
    assert b"pydantic" not in result.stderr
    assert b"torch" not in result.stderr
