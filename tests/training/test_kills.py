"""Training subprocesses that are killed, signalled, or out of disk space."""

import resource
import signal
import sys

import pytest

from srcmtm import SrcmtmError, Translator, train
from srcmtm.training import dev_scoring
from srcmtm.training.stopping import StopCondition
from tests.support.runs import (
    assert_same_run,
    make_settings,
    make_train_arguments,
    read_checkpoint,
    read_files,
    read_log_rows,
    run_cli,
    start_cli,
    wait_until,
)

OVERRIDES = {"training.max_updates": 150, "training.save_every": 7, "dev.every": 40}


@pytest.fixture(scope="module")
def uninterrupted(corpus, tmp_path_factory):
    return train(
        make_settings(corpus, OVERRIDES), tmp_path_factory.mktemp("uninterrupted")
    ).model.parent


def kill_when(condition, corpus, out):
    with start_cli(*make_train_arguments(corpus, out, OVERRIDES)) as process:
        wait_until(condition, process)
        process.kill()


def test_killed_run_resumes_bit_for_bit(corpus, tmp_path, uninterrupted):
    kill_when(lambda: (tmp_path / ".srcmtm-lock").exists(), corpus, tmp_path)  # While preparing.
    kill_when(lambda: len(read_log_rows(tmp_path)) >= 2, corpus, tmp_path)
    kill_when(lambda: len(read_log_rows(tmp_path)) >= 9, corpus, tmp_path)
    assert Translator.load(tmp_path).translate(["A dog."]) != [""]
    assert run_cli(*make_train_arguments(corpus, tmp_path, OVERRIDES)).returncode == 0
    assert_same_run(tmp_path, uninterrupted)


KILL_BEFORE_RENAME = """
import os, pathlib, sys
from srcmtm.cli.app import main
target_name, replace, rename = sys.argv.pop(1), pathlib.Path.replace, pathlib.Path.rename
def wrap_move(move):
    return lambda old, new: os.kill(os.getpid(), 9) if new.name == target_name else move(old, new)
pathlib.Path.replace, pathlib.Path.rename = wrap_move(replace), wrap_move(rename)
main()
"""


def test_run_resumes_after_kill_during_each_file_write(corpus, tmp_path, uninterrupted):
    for target_name in (
        "cache",
        "model",
        "last.safetensors",
        "weights-80.safetensors",
        "model.safetensors",
    ):
        command = [sys.executable, "-c", KILL_BEFORE_RENAME, target_name]
        result = run_cli(*make_train_arguments(corpus, tmp_path, OVERRIDES), command=command)
        assert result.returncode == -signal.SIGKILL
    assert Translator.load(tmp_path).translate(["A dog."]) != [""]
    train(make_settings(corpus, OVERRIDES), tmp_path)
    assert_same_run(tmp_path, uninterrupted)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_exits(corpus, tmp_path, uninterrupted, signum):
    overrides = OVERRIDES | {"training.save_every": 0}
    with start_cli(*make_train_arguments(corpus, tmp_path, overrides)) as process:
        wait_until(lambda: read_log_rows(tmp_path), process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(SrcmtmError, match="locked by a running process"):
            train(make_settings(corpus, overrides), tmp_path)
        process.send_signal(signum)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == 75
        assert b"the same command resumes" in process.stderr.read()
    assert (
        10 <= read_checkpoint(tmp_path)["steps"][0] == read_log_rows(tmp_path)[-1]["update"] < 150
    )
    train(make_settings(corpus, overrides), tmp_path)
    assert_same_run(tmp_path, uninterrupted)


@pytest.mark.parametrize("evaluation", [2, 5], ids=["scheduled", "of the average"])
def test_signal_interrupts_evaluation(corpus, tmp_path, uninterrupted, monkeypatch, evaluation):
    calls = []

    def create_translator_and_signal(*arguments, **keywords):
        calls.append(None)
        if len(calls) == evaluation:
            signal.raise_signal(signal.SIGTERM)
        return Translator(*arguments, **keywords)

    monkeypatch.setattr(dev_scoring, "Translator", create_translator_and_signal)
    assert not train(make_settings(corpus, OVERRIDES), tmp_path).finished
    assert train(make_settings(corpus, OVERRIDES), tmp_path).finished
    assert_same_run(tmp_path, uninterrupted)


def limit_file_size(size):
    """Returns subprocess options under which writes beyond `size` fail, as on a full disk."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def test_full_disk_preserves_existing_files(corpus, tmp_path, uninterrupted):
    arguments = make_train_arguments(corpus, tmp_path, OVERRIDES)
    while_caching = run_cli(*arguments, **limit_file_size(5000))
    train(make_settings(corpus, OVERRIDES | {"training.max_minutes": 1e-9}), tmp_path)
    before = read_files(tmp_path / "checkpoints"), read_files(tmp_path / "model")
    while_saving = run_cli(*arguments, **limit_file_size(200_000))
    for result in (while_caching, while_saving):
        assert result.returncode == 1
        assert b"File too large" in result.stderr
        assert b"Traceback" not in result.stderr
    assert (read_files(tmp_path / "checkpoints"), read_files(tmp_path / "model")) == before
    train(make_settings(corpus, OVERRIDES), tmp_path)
    assert_same_run(tmp_path, uninterrupted)


def test_second_sigint_raises_keyboard_interrupt():
    stop = StopCondition(max_minutes=0)
    with stop.handle_signals():
        signal.raise_signal(signal.SIGINT)
        assert stop.is_met()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
