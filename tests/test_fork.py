"""OpenMP's threads do not survive a fork. Each program is a subprocess, since a failure hangs."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

ALIGN = """
from srcmtm import Aligner
from tests.support.aligned import make_aligned_corpus
sides = make_aligned_corpus(300)[:2]
model = Aligner.train(*sides, threads=2)
def run_model(pickled_model=None):
    return (pickled_model or model).align(*sides)
"""
TRANSLATE = """
import torch
from srcmtm import Translator
torch.set_num_threads(2)
model = Translator.load("tests/stored/v1/run", device="cpu")
lines = open("tests/stored/v1/train.en").read().splitlines() * 4
def run_model(pickled_model=None):
    return torch.ones(1 << 20).exp().sum().item(), (pickled_model or model).translate(lines)
"""
IN_A_POOL = """
import multiprocessing
expected = run_model()
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(run_model, {arguments}) == [expected] * 2
assert run_model() == expected
"""


@pytest.mark.parametrize(
    ("program", "arguments"),
    [(ALIGN, "[None, model]"), (TRANSLATE, "[None, model]")],
    ids=["align", "translate"],
)
def test_forked_pool_matches_multithreaded_parent(program, arguments):
    command = [sys.executable, "-c", program + IN_A_POOL.format(arguments=arguments)]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[1], start_new_session=True
    ) as process:
        try:
            assert process.wait(timeout=120) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
