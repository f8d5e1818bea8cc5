import threading
from contextlib import closing

import pytest
import torch

from srcmtm import train
from srcmtm.training import loop, run_directory
from srcmtm.training.updater import Updater
from srcmtm.training.writer import CheckpointWriter, copy_to_host
from tests.support.runs import assert_same_run, make_settings

OVERRIDES = {"dev.every": 3, "dev.average": 2, "training.save_every": 2}


def test_training_continues_during_checkpoint_write(corpus, tmp_path, monkeypatch):
    train(make_settings(corpus, OVERRIDES), tmp_path / "synchronous")
    updates, third_update_done, saved = [], threading.Event(), []
    update, save = Updater.update, run_directory.save_checkpoint

    def count_update(*arguments):
        updates.append(update(*arguments))
        if len(updates) == 3:
            third_update_done.set()
        return updates[-1]

    def save_with_delay(path, state, progress):
        assert third_update_done.wait(60)
        saved.append((progress.update, int(state["steps"][0])))
        save(path, state, progress)

    monkeypatch.setattr(loop, "CheckpointWriter", lambda in_background: CheckpointWriter(True))
    monkeypatch.setattr(Updater, "update", count_update)
    monkeypatch.setattr(run_directory, "save_checkpoint", save_with_delay)
    train(make_settings(corpus, OVERRIDES), tmp_path / "background")
    assert saved == [(step, step) for step in (2, 3, 4, 6, 8, 9, 10, 12)]
    assert_same_run(tmp_path / "background", tmp_path / "synchronous")


def test_no_task_runs_after_failure():
    """A checkpoint must not name a snapshot that was never written."""
    done, all_submitted = [], threading.Event()

    def raise_os_error():
        all_submitted.wait(60)
        raise OSError("no space")

    with pytest.raises(OSError, match="no space"), closing(CheckpointWriter(True)) as writer:
        for task in (lambda: done.append(1), raise_os_error, lambda: done.append(2)):
            writer.submit(task)
        all_submitted.set()
    assert done == [1]


def test_copy_to_host_synchronizes_once(simulated_gpu):
    state = {name: torch.ones(4, device="cuda") for name in "abc"}
    with simulated_gpu.count_operations() as counts:
        copies = copy_to_host(state)
    state["a"].zero_()
    assert counts.waits == 1
    assert [copy.tolist() for copy in copies.values()] == [[1.0] * 4] * 3
