"""From the command until training can begin, on the corpus and on ten distinct copies of it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from srcmtm.text.lines import read_file_blocks


def read_peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def read_cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def write_copies(path, copy_count, directory, name):
    with (directory / name).open("w") as file:
        for copy in range(copy_count):
            suffix = f" ({copy})\n"  # Or cleaning would drop nine copies as duplicates.
            file.writelines(suffix.join([*block, ""]) for block in read_file_blocks(path))
    return directory / name


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("copy_count", [1, 10])
@pytest.mark.parametrize("subcommand", ["train", "build"])
def test_preparation_time_and_memory(
    benchmark, record_metric, corpus, tmp_path, subcommand, copy_count
):
    """`build` also cleans the corpus. Both hold out a dev set, and train a tokenizer."""
    source, target = (
        write_copies(path, copy_count, tmp_path, name)
        for path, name in zip(corpus, "st", strict=True)
    )
    config = tmp_path / ("run/teacher" if subcommand == "build" else "run") / "config.toml"
    command = [sys.executable, "-m", "srcmtm", subcommand, "--preset=base", "--max-minutes=1e-9"]
    command += [f"--src={source}", f"--tgt={target}", f"--out={tmp_path / 'run'}"]

    def run():
        start_time = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            # The config is the last thing that preparation writes.
            while not config.exists():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            record_metric("seconds to prepare", time.perf_counter() - start_time)
            record_metric("CPU seconds", read_cpu_seconds(process))
            record_metric("peak MB while preparing", read_peak_megabytes(process))
            process.kill()

    benchmark.pedantic(run, rounds=1)
