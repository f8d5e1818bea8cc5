"""Each benchmark times srcmtm and its peers alternately, and reports the ratio of their rates."""

import os
import statistics
import time
from collections import defaultdict
from pathlib import Path

import pytest
import torch
lazy import triton

from benchmarks.workload import DEVICE, DTYPE, write_random_corpus
from srcmtm_kernels import gpu_launch
from srcmtm_kernels.backend import keep_freed_memory

RESULTS = []


def pytest_addoption(parser):
    paths = {"type": lambda text: Path(text).resolve(), "metavar": "PATH"}
    parser.addoption("--src", help="source text (default: random words)", **paths)
    parser.addoption("--tgt", help="target text", **paths)
    parser.addoption("--model", help="a trained model to decode with", **paths)
    parser.addoption("--text", help="lines to decode (default: the start of --src)", **paths)
    parser.addoption("--ref", help="the translation of --text", **paths)
    parser.addoption("--teacher", help="a trained autoregressive model of --model's size", **paths)
    parser.addoption("--baseline", help="an autoregressive student with 1 decoder layer", **paths)
    parser.addoption("--weaker", help="a model whose errors --model reviews", **paths)
    parser.addoption("--foreign", nargs=2, help="pairs with a third target language", **paths)
    triples = {"action": "append", "nargs": 3, "default": []}
    parser.addoption("--aligned", help="source, target and gold links", **triples, **paths)
    parser.addoption("--runs", help="a directory that caches the tokenized corpus", **paths)
    parser.addoption("--compile", action="store_true", help="also time torch.compile")
    parser.addoption("--warps", type=int, help="for every Triton launch, to tune them")
    parser.addoption("--lines", type=int, help="of --text, for the pretrained models")
    parser.addoption("--avx2", action="store_true", help="srcmtm and its peers use only AVX2")
    parser.addoption("--rounds", type=int, default=0, help="timed rounds of each comparison")


def pytest_configure(config):
    if config.getoption("avx2"):  # Each library reads its variable when it first needs it.
        names = "SRCMTM_CPU_ISA CT2_FORCE_CPU_ISA ONEDNN_MAX_CPU_ISA MKL_ENABLE_INSTRUCTIONS"
        os.environ |= dict.fromkeys(names.split(), "AVX2")
    if warps := config.getoption("warps"):
        get_options = gpu_launch.get_launch_options  # Patched before any kernel imports it.
        gpu_launch.get_launch_options = lambda _: get_options(warps)
    keep_freed_memory()  # For the peers too, which it speeds up.


def pytest_benchmark_update_machine_info(machine_info):
    machine_info["srcmtm"] = {
        "device": torch.cuda.get_device_name() if DEVICE.type == "cuda" else "cpu",
        "dtype": str(DTYPE),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }


@pytest.fixture(scope="session")
def corpus(request, tmp_path_factory):
    paths = request.config.getoption("src"), request.config.getoption("tgt")
    return paths if all(paths) else write_random_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def runs_directory(request, tmp_path_factory):
    return request.config.getoption("runs") or tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="session")
def require_option(request):
    """Returns the value of a command-line option, or skips the benchmark if it is not set."""
    return lambda name: request.config.getoption(name) or pytest.skip(f"needs --{name}")


@pytest.fixture
def use_compile(request):
    return request.config.getoption("compile")


@pytest.fixture
def record_metric(benchmark, request):
    """Records a metric in the JSON output and in the terminal summary."""

    def record(name, value):
        benchmark.extra_info[name] = value
        formatted = f"{value:14,.{0 if value >= 1000 else 2}f}"
        RESULTS.append(f"{request.node.name.removeprefix('test_'):48}{name:64}{formatted}")
        print(f"\nresult: {RESULTS[-1]}")  # scripts/gpu_check.py reads it, even after a timeout.

    return record


@pytest.fixture
def compare_rates(benchmark, record_metric, request):
    """Times functions that each return their count of `unit`. Returns the median rates by name.

    A peer whose name starts with an underscore is timed, but not reported.
    """

    def run(unit, workload, peers, rounds=15, warmup=2, read_clock=time.perf_counter):
        rates = defaultdict(list)

        def time_once(name, function):
            start_time = read_clock()
            amount = function()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            rates[name].append(amount / (read_clock() - start_time))

        def time_peers():
            for name, function in peers.items():
                time_once(name, function)

        rounds = request.config.getoption("rounds") or rounds
        benchmark.pedantic(
            time_once, ("srcmtm", workload), setup=time_peers, rounds=rounds, warmup_rounds=warmup
        )
        medians = {name: statistics.median(values[warmup:]) for name, values in rates.items()}
        record_metric(f"srcmtm, {unit}/s", medians["srcmtm"])
        for name in peers:
            if not name.startswith("_"):
                record_metric(f"{name}, {unit}/s", medians[name])
                record_metric(f"times as fast as {name}", medians["srcmtm"] / medians[name])
        return medians

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section(f"srcmtm against its peers: {DEVICE}, {DTYPE}")
    for line in RESULTS:
        terminalreporter.line(line)
