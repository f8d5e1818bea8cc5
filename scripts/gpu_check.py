"""Builds srcmtm without a network, and runs the GPU's tests and benchmarks within a time limit.

    python scripts/gpu_check.py [STEP ...] [--out DIRECTORY] [--seconds 600] [-- BENCHMARK OPTIONS]

Each step is a separate process, so a crash or a hang affects only that step. After the build, the
tests and the warm-ups run concurrently. The benchmarks then run sequentially, in the order given,
and by default the most important come first. DIRECTORY gets log.txt and figures.txt.
Without a GPU the same steps run on the CPU.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
PRINT_VERSIONS = """
import platform, torch, triton
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", end=", ")
print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}")
"""
LARGEST_TEST = "2_to_the_31"
"""It needs most of the GPU's memory, so it runs alone."""
TESTS = {
    "kernel-tests": ["tests/kernels", "-k", f"not {LARGEST_TEST}", "-n8", "--dist=worksteal"],
    "training-tests": ["tests/model", "tests/training", "-n3", "--dist=worksteal"],
    "decoding-tests": ["tests/runtime", "-n2"],
}
"""Compiling takes most of their time, so they have many workers."""
TEST_OPTIONS = "-m", "gpu or kernels", "--durations=5", "--continue-on-collection-errors"
WARM_UPS = "self-review", "draft-review", "small", "decoding"
RESULT_PREFIX = "result: "


class Step(NamedTuple):
    command: list[str]
    environment: dict[str, str] = {}  # noqa: RUF012


def make_benchmark_step(module: str, selection: str = "", **environment: str) -> Step:
    options = ["--capture=no", "--benchmark-quiet", "-k", selection]
    return Step([*PYTEST, f"benchmarks/{module}.py", *options], environment)


def make_sanitizer_step(tool: str, *tests: str) -> Step:
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    # An out-of-bounds access inside a large block of torch's allocator would go undetected.
    environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Step([*sanitizer, *PYTEST, "-m=kernels", *tests], environment)


BENCHMARKS = {
    "training": make_benchmark_step("test_training", "throughput and base"),
    "decoding": make_benchmark_step("test_base_decoding", "latency or throughput"),
    "launch-settings": make_benchmark_step("test_launch_settings"),
    "training-peers": make_benchmark_step("test_training", "against and base"),
    "decoding-peers": make_benchmark_step("test_base_decoding", "against"),
    "training-small": make_benchmark_step("test_training", "small and not one_pass"),
    "training-plain": make_benchmark_step(
        "test_training", "throughput and base and self", SRCMTM_PLAIN="relu,weights,embed"
    ),
    "attention": make_benchmark_step("test_attention"),
    "kernels": make_benchmark_step("test_kernels"),
    "lattice": make_benchmark_step("test_ctc"),
    "schedule": make_benchmark_step("test_training", "one_pass"),
}
CHECKS = {
    "largest-test": Step([*PYTEST, "tests/kernels/test_stress.py", "-k", LARGEST_TEST]),
    "memcheck": make_sanitizer_step("memcheck", "tests/kernels", "-k", "not stress and not -float"),
    "racecheck": make_sanitizer_step("racecheck", "tests/kernels/test_remask.py"),
}


class StepRunner:
    def __init__(
        self, output_directory: Path, work_directory: Path, seconds: float, options: list[str]
    ) -> None:
        self.log_path = output_directory / "log.txt"
        self.results_path = output_directory / "figures.txt"
        self.site_directory = work_directory / "site"
        self.deadline = time.monotonic() + seconds
        self.options = [f"--runs={work_directory}", *options]
        self.has_failed = False
        # CMake and Ninja may be installed as packages of this interpreter.
        paths = {"PATH": Path(sys.executable).parent, "PYTHONPATH": self.site_directory}
        self.environment = os.environ | {"PYTHONUNBUFFERED": "1", "OMP_WAIT_POLICY": "PASSIVE"}
        for name, path in paths.items():
            self.environment[name] = f"{path}{os.pathsep}{os.environ.get(name, '')}"

    def compute_deadline(self, fraction: float) -> float:
        """The time at which `fraction` of the remaining time has elapsed."""
        return self.deadline - (1 - fraction) * (self.deadline - time.monotonic())

    def run_step(self, name: str, step: Step, deadline: float) -> None:
        start_time, environment = time.monotonic(), self.environment | step.environment
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            status = _run_command(step.command, environment, output, deadline)
            output.seek(0)
            text = output.read()
        self.has_failed |= status != "passed"
        last_line = text.strip().rpartition("\n")[2][:100]
        heading = f"== {name}: {status} after {time.monotonic() - start_time:.0f} s. {last_line}\n"
        lines = [line for line in text.splitlines() if line.startswith(RESULT_PREFIX)]
        results = "".join(line.removeprefix(RESULT_PREFIX) + "\n" for line in lines)
        for path, content in ((self.log_path, text), (self.results_path, results)):
            with path.open("a") as file:
                file.write(heading + content)
        print(heading + results, end="", flush=True)

    def build_and_test(self, names: list[str]) -> None:
        deadline = self.compute_deadline(0.6 if set(names) & {*BENCHMARKS, *CHECKS} else 1)
        if "build" in names:  # First, since the warm-ups and the tests import the built modules.
            self.build_package()
        steps = {"machine": Step([sys.executable, "-c", PRINT_VERSIONS])}
        for kind in WARM_UPS if "warm-up" in names else ():
            command = [sys.executable, "-m", "benchmarks.warm_up", kind, *self.options]
            steps[f"warm-up {kind}"] = Step(command)
        for name in TESTS.keys() & names:
            steps[name] = Step([*PYTEST, *TEST_OPTIONS, *TESTS[name]])
        with ThreadPoolExecutor(len(steps)) as pool:
            list(pool.map(lambda name: self.run_step(name, steps[name], deadline), steps))

    def build_package(self) -> None:
        for stale_directory in (ROOT / "build", self.site_directory):
            shutil.rmtree(stale_directory, ignore_errors=True)
        flags = ["--no-index", "--no-deps", "--no-build-isolation", "--target", self.site_directory]
        command = [sys.executable, "-m", "pip", "install", "-v", *map(str, flags), "."]
        self.run_step("build", Step(command), self.deadline)

    def run_sequentially(self, names: list[str]) -> None:
        for position, name in enumerate(names, 1):
            step = CHECKS.get(name) or BENCHMARKS[name]
            if name in BENCHMARKS:
                step = step._replace(command=[*step.command, *self.options])
            # A step that hangs must leave time for the later steps.
            self.run_step(name, step, self.compute_deadline(1 if position == len(names) else 0.7))


def _run_command(
    command: list[str], environment: dict[str, str], output: IO[str], deadline: float
) -> str:
    if deadline - time.monotonic() < 5:
        return "not started"
    if not shutil.which(command[0], path=environment["PATH"]):
        return f"{command[0]} not found"
    process = subprocess.Popen(
        command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
    )
    try:
        return "failed" if process.wait(deadline - time.monotonic()) else "passed"
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)  # After SIGINT, pytest still prints its failures.
    try:
        process.wait(4)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
    return "timed out"


def main() -> int:
    all_steps = ["build", "warm-up", *TESTS, *BENCHMARKS, *CHECKS]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(all_steps))
    parser.add_argument("--out", type=Path, default=ROOT / "results")
    parser.add_argument("--seconds", type=float, default=600, help="timeout for all steps together")
    parser.add_argument("--work", type=Path, help="keeps the build and the token caches for reuse")
    separator = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = parser.parse_args(sys.argv[1:separator]), sys.argv[separator + 1 :]
    names = arguments.steps or all_steps
    if unknown := set(names) - set(all_steps):
        parser.error(f"there is no step {unknown.pop()}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = arguments.out.resolve()
        work_directory = (arguments.work or Path(temporary_directory)).resolve()
        for directory in (output_directory, work_directory):
            directory.mkdir(parents=True, exist_ok=True)
        runner = StepRunner(output_directory, work_directory, arguments.seconds, options)
        runner.build_and_test(names)
        runner.run_sequentially([name for name in names if name in BENCHMARKS or name in CHECKS])
    return int(runner.has_failed)


if __name__ == "__main__":
    sys.exit(main())
