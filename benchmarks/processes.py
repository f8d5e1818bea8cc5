"""Timing whole processes."""

import subprocess
import sys
import time
from typing import NamedTuple

COMMAND = [sys.executable, "-m", "srcmtm"]
# A child's peak memory starts at its parent's, so a small wrapper process starts it.
_WRAPPER_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


class ProcessUsage(NamedTuple):
    seconds: float
    megabytes: float


def measure_process(command, stdout=subprocess.DEVNULL, **options):
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, "-Sc", _WRAPPER_SCRIPT, *map(str, command)],
        stdout=stdout,
        stderr=subprocess.PIPE,
        **options,
    )
    assert result.returncode == 0, result.stderr.decode()
    return ProcessUsage(
        time.perf_counter() - start_time, int(result.stderr.split()[-1]) * 1024 / 1e6
    )
