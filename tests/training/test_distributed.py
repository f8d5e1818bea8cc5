"""Multi-process training under torchrun, over gloo on the loopback interface."""

import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from srcmtm import SrcmtmError, train
from srcmtm.training import distributed
from srcmtm.training.distributed import ProcessGroup, join_process_group
from tests.support.runs import (
    ENVIRONMENT,
    make_settings,
    make_torchrun_command,
    make_train_arguments,
    read_checkpoint,
    read_log_rows,
    run_cli,
    start_cli,
    wait_until,
)

ROOT = Path(__file__).parents[2]
# With a small epsilon, Adam would amplify rounding errors in near-zero gradients.
DETERMINISTIC = {"training.precision": "fp32", "optimizer.epsilon": 1e-4, "dev.every": 5}
LONG_RUN = DETERMINISTIC | {"training.max_updates": 100_000, "dev.every": 100_000}


def assert_same_updates(first, second):
    torch.testing.assert_close(
        read_checkpoint(first), read_checkpoint(second), atol=2e-6, rtol=1e-4
    )
    for actual, expected in zip(read_log_rows(first), read_log_rows(second), strict=True):
        assert actual | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-4)


@pytest.mark.parametrize("batch_tokens", [256, 16], ids=["unequal shards", "empty shards"])
def test_two_processes_compute_same_updates_as_one(corpus, tmp_path, batch_tokens):
    changes = DETERMINISTIC | {"training.batch_tokens": batch_tokens}
    train(make_settings(corpus, changes | {"training.micro_batches": 1}), tmp_path / "one")
    result = run_cli(
        *make_train_arguments(corpus, tmp_path / "two", changes), command=make_torchrun_command(2)
    )
    assert result.returncode == 0, result.stderr.decode()
    assert result.stderr.count(b"on 2 \xc3\x97 cpu") == 1
    assert_same_updates(tmp_path / "one", tmp_path / "two")


def test_sharded_dev_set_gives_same_bleu(trained, corpus, tmp_path):
    changes = DETERMINISTIC | {"training.init_model": trained, "optimizer.learning_rate": 0}
    train(make_settings(corpus, changes), tmp_path / "one")
    run_cli(
        *make_train_arguments(corpus, tmp_path / "two", changes),
        command=make_torchrun_command(2),
        check=True,
    )
    assert (
        read_log_rows(tmp_path / "two")[-1]["dev_bleu"]
        == read_log_rows(tmp_path / "one")[-1]["dev_bleu"]
        > 20
    )


def test_single_process_update_has_one_all_reduce(corpus, tmp_path, monkeypatch):
    reductions = []
    monkeypatch.setattr(ProcessGroup, "all_reduce", lambda _, tensor: reductions.append(tensor))
    train(make_settings(corpus, {"training.micro_batches": 3}), tmp_path)
    assert len(reductions) == 12


def test_sigterm_to_torchrun_saves_and_the_run_resumes_on_one_process(corpus, tmp_path):
    run, overrides = tmp_path / "run", LONG_RUN | {"optimizer.schedule": "inverse-sqrt"}
    with start_cli(
        *make_train_arguments(corpus, run, overrides), command=make_torchrun_command(2)
    ) as launcher:
        wait_until(lambda: read_log_rows(run), launcher)
        launcher.terminate()
        assert launcher.wait(30) == 1
        assert b"torchrun will report this stop as a failure" in launcher.stderr.read()
    last_update = int(read_checkpoint(run)["steps"][0])
    assert last_update >= 10
    for out in (run, tmp_path / "uninterrupted"):
        train(make_settings(corpus, overrides | {"training.max_updates": last_update + 3}), out)
    runs = read_checkpoint(run), read_checkpoint(tmp_path / "uninterrupted")
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-3)


@pytest.fixture
def two_ranks(corpus, tmp_path):
    """Without torchrun, which would terminate the remaining rank when one exits."""
    processes = []

    def start_ranks(changes):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        for rank in "01":
            environment = ENVIRONMENT | address | {"RANK": rank, "WORLD_SIZE": "2"}
            processes.append(
                start_cli(*make_train_arguments(corpus, tmp_path, changes), env=environment)
            )
        return processes

    yield start_ranks
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    ("signum", "codes"),
    [(signal.SIGKILL, [1, -9]), (signal.SIGTERM, [75, 75]), (signal.SIGUSR1, [75, 75])],
)
def test_all_ranks_exit_non_zero_when_one_is_signalled(two_ranks, tmp_path, signum, codes):
    rank_zero, rank_one = two_ranks(LONG_RUN)
    wait_until(lambda: read_log_rows(tmp_path), rank_zero)
    os.kill(rank_one.pid, signum)
    assert [rank_zero.wait(30), rank_one.wait(30)] == codes
    messages = rank_zero.stderr.read()
    assert b"Traceback" not in messages
    assert (b"lost contact with another rank" in messages) == (signum == signal.SIGKILL)
    assert Path(tmp_path, "checkpoints").exists() == (signum != signal.SIGKILL)


def test_custom_parameters_are_reduced_over_ranks(corpus, tmp_path):
    changes = DETERMINISTIC | {"objective.subclass": "tests.support.extensions:BagOfWords"}
    train(make_settings(corpus, changes), tmp_path / "one")
    arguments = "train", "--config", tmp_path / "one/config.toml", "--out", tmp_path / "two"
    result = run_cli(*arguments, command=make_torchrun_command(2), cwd=ROOT)
    assert result.returncode == 0, result.stderr.decode()
    assert_same_updates(tmp_path / "one", tmp_path / "two")


def test_ranks_change_padded_shapes_together(corpus, tmp_path):
    command = [*make_torchrun_command(2)[:-1], "tests.support.fixed_shapes"]
    arguments = make_train_arguments(corpus, tmp_path, {"training.max_updates": 30})
    result = run_cli(*arguments, command=command, cwd=ROOT)
    assert result.returncode == 0, result.stderr.decode()
    first, second = (Path(tmp_path, f"shapes-{rank}").read_text().splitlines() for rank in "01")
    assert first == second and 1 < len({*first}) < len(first) == 30


def test_objects_have_a_long_timeout_and_gradients_a_short_one(monkeypatch):
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in (variables | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)
    with join_process_group("cpu") as group:
        gradients, objects = (
            member._get_backend(group.device).options._timeout
            for member in (torch.distributed.group.WORLD, group.object_group)
        )
        monkeypatch.setattr(distributed.distributed, "all_gather_object", gather := Mock())
        group.run_on_rank_zero(bool)
    assert gradients <= timedelta(minutes=10) and objects >= timedelta(hours=2)
    assert gather.call_args.args[2] is group.object_group


MOCK_COMMANDS = {
    "python": f'exec {sys.executable} "$@"',
    "scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" > "$MOCK/requeued"; fi',
    "srun": """for rank in 0 1; do
        SLURM_PROCID=$rank SLURM_LOCALID=$rank SLURM_NTASKS=2 "$@" & echo $! >> "$MOCK/pids"
    done
    wait $(cat "$MOCK/pids")""",
}


def test_slurm_recipe_saves_and_requeues_on_sigusr1(corpus, tmp_path):
    for name, script in MOCK_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        variables = {"MASTER_PORT": str(probe.getsockname()[1]), "SLURM_JOB_ID": "7"}
    variables |= {"MOCK": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    _, *arguments = make_train_arguments(corpus, run := tmp_path / "run", LONG_RUN)
    command = ["bash", ROOT / "recipes/slurm.sh"]
    with start_cli(*arguments, command=command, env=ENVIRONMENT | variables) as job:
        try:
            wait_until(lambda: read_log_rows(run), job)
        finally:
            for pid in (tmp_path / "pids").read_text().split():
                os.kill(int(pid), signal.SIGUSR1)
        assert job.wait(60) == 75
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert read_checkpoint(run)["steps"][0] >= 10


def test_error_on_rank_zero_is_raised_on_all_ranks(two_ranks):
    for process in two_ranks({"data.src": "absent.en"}):
        assert process.wait(120) == 1
        assert b"cannot read absent.en" in process.stderr.read()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"MASTER_ADDR": ""}, "MASTER_ADDR is not"),
        ({"MASTER_PORT": ""}, "MASTER_PORT is not"),
        ({"MASTER_PORT": "99999"}, "cannot join the job at 127.0.0.1:99999"),
        ({"RANK": "first"}, "RANK must be a non-negative integer"),
        ({"LOCAL_RANK": "-1"}, "LOCAL_RANK must be a non-negative integer"),
        ({"RANK": "1"}, "RANK must be below WORLD_SIZE"),
        ({}, "cannot join the job .* in use"),
    ],
)
def test_invalid_environment_gives_one_line_error(monkeypatch, changes, message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        for name, value in (address | {"RANK": "0", "WORLD_SIZE": "1"} | changes).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SrcmtmError, match=message) as error, join_process_group("cpu"):
            pass
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), torch.OutOfMemoryError),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), RuntimeError),
        (torch.distributed.DistBackendError("NCCL error: remote process exited"), SrcmtmError),
    ],
)
def test_only_connection_errors_are_reported_as_lost_contact(monkeypatch, error, expected_type):
    monkeypatch.setattr(torch.distributed, "all_reduce", Mock(side_effect=error))
    with pytest.raises(expected_type):
        ProcessGroup(torch.device("cpu"), is_distributed=True).all_reduce(torch.ones(1))


def test_current_gpu_is_restored_on_exit(simulated_gpu):
    with join_process_group("cuda:1"):
        assert torch.cuda.current_device() == 1
    assert torch.cuda.current_device() == 0


@pytest.mark.real_gpu
def test_nccl_run_matches_single_process(corpus, tmp_path):
    changes = DETERMINISTIC | {"training.device": "cuda"}
    train(make_settings(corpus, changes), tmp_path / "single")
    command = make_torchrun_command(min(2, torch.cuda.device_count()))
    result = run_cli(*make_train_arguments(corpus, tmp_path / "nccl", changes), command=command)
    assert result.returncode == 0, result.stderr.decode()
    runs = read_checkpoint(tmp_path / "single"), read_checkpoint(tmp_path / "nccl")
    torch.testing.assert_close(*runs, atol=1e-4, rtol=1e-3)
