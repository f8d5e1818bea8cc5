"""A small corpus, a small model, and helpers that train it in this process or in a subprocess."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from srcmtm import load_settings, train
from srcmtm.data.synthetic import write_corpus

MINIMAL_SETTINGS = {
    "model.width": 32,
    "model.feed_forward": 64,
    "model.heads": 2,
    "model.encoder_layers": 1,
    "model.decoder_layers": 1,
    "model.vocabulary": 500,
    "model.max_length": 48,
    "optimizer.warmup": 5,
    "training.batch_tokens": 256,
    "training.dropout": 0.1,
    "training.max_updates": 12,
    "training.device": "cpu",
    "training.threads": 1,
}
"""Settings for a model that trains in under a second."""
FIXED_SCHEDULE = {"optimizer.schedule": "inverse-sqrt", "training.precision": "fp32"}
"""A schedule that does not depend on the length of the run."""
COMMAND = [sys.executable, "-m", "srcmtm"]
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    write_corpus(directory, {"train": 400, "dev": 12, "test": 40, "large": 6000})
    return directory


@pytest.fixture(scope="session")
def cached_run(corpus, tmp_path_factory):
    """Workers share the runs. SRCMTM_TEST_MODELS names a directory that persists them."""
    worker_directory = tmp_path_factory.getbasetemp()
    base_directory = (
        worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    )
    cache = Path(os.environ.get("SRCMTM_TEST_MODELS", base_directory / "models"))
    cache.mkdir(parents=True, exist_ok=True)

    def get_run(name, *arguments):
        with (cache / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (cache / name).exists():
                partial_run = _train_reference_model(corpus, cache / f"{name}.partial", *arguments)
                partial_run.rename(cache / name)
        return shutil.copytree(cache / name, tmp_path_factory.mktemp(name) / "run")

    return get_run


@pytest.fixture(scope="session")
def trained(cached_run):
    """The directory of a self-review run that translates the corpus at over 40 BLEU."""
    return cached_run("trained", "self-review", 1200)


@pytest.fixture(scope="session")
def teacher(cached_run):
    return cached_run("teacher", "autoregressive", 600)


@pytest.fixture(scope="session")
def drafter(cached_run, teacher):
    return cached_run("drafter", "draft-review", 300, {"training.init_model": teacher})


def _train_reference_model(corpus, out, objective, updates, extra_changes=None):
    changes = {
        "objective.name": objective,
        "objective.planted_errors": 0.2,
        "data.src": corpus / "large.en",
        "data.tgt": corpus / "large.de",
        "model.width": 64,
        "model.decoder_layers": 2,
        "model.feed_forward": 128,
        "model.vocabulary": 1000,
        "optimizer.learning_rate": 8e-3,
        "optimizer.warmup": 60,
        "training.dropout": 0.0,
        "training.batch_tokens": 512,
        "training.micro_batches": 1,
        "training.max_updates": updates,
        "dev.every": updates // 2,
        **(extra_changes or {}),
    }
    train(make_settings(corpus, changes), out)
    return out


def make_overrides(corpus, changes=None):
    files = {"src": "train.en", "tgt": "train.de", "dev_src": "dev.en", "dev_tgt": "dev.de"}
    return (
        {f"data.{name}": corpus / file for name, file in files.items()}
        | MINIMAL_SETTINGS
        | (changes or {})
    )


def make_settings(corpus, changes=None):
    return load_settings("tiny", overrides=make_overrides(corpus, changes))


def make_train_arguments(corpus, out, changes=None):
    assignments = (
        f"--set={name}={value}" for name, value in make_overrides(corpus, changes).items()
    )
    return ["train", "--preset=tiny", f"--out={out}", *assignments]


def make_torchrun_command(world_size):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}"]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        "-m",
        "srcmtm",
    ]


def run_cli(*arguments, command=COMMAND, **options):
    options = {"capture_output": "stdout" not in options, "env": ENVIRONMENT, **options}
    return subprocess.run([*command, *map(str, arguments)], timeout=180, **options)


def start_cli(*arguments, command=COMMAND, **options):
    options = {"stderr": subprocess.PIPE, "env": ENVIRONMENT, **options}
    return subprocess.Popen([*command, *map(str, arguments)], **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None, process.stderr.read().decode()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def read_log_rows(out):
    log = Path(out, "log.jsonl")
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [json.loads(line) for line in lines]


def read_checkpoint(out):
    return load_file(Path(out, "checkpoints", "last.safetensors"))


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_same_run(first, second):
    """Compares the checkpoint, the model directory and the log exactly, except for `seconds`."""
    torch.testing.assert_close(read_checkpoint(first), read_checkpoint(second), atol=0, rtol=0)
    for name in ("model.safetensors", "config.json", "tokenizer.model"):
        assert (first / "model" / name).read_bytes() == (second / "model" / name).read_bytes()
    logs = [[row | {"seconds": 0} for row in read_log_rows(out)] for out in (first, second)]
    assert logs[0] == logs[1]
