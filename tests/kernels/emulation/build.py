"""Compiles the CUDA kernel source for the host."""

import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11

EMULATION_DIRECTORY = Path(__file__).parent
CSRC_DIRECTORY = EMULATION_DIRECTORY.parents[2] / "csrc"


def compile_with_emulation(output_path, *arguments):
    compiler = os.environ.get("CXX", "c++")
    command = [
        compiler,
        "-std=c++20",
        "-pthread",
        f"-I{CSRC_DIRECTORY}",
        EMULATION_DIRECTORY / "launch.cpp",
        *arguments,
    ]
    subprocess.run([*command, "-o", output_path], check=True)
    return output_path


def build_emulated_module(output_directory):
    """Builds and imports csrc/cuda/bindings.cpp, linked against the emulated launch."""
    library = compile_with_emulation(
        output_directory / "_cuda.so",
        CSRC_DIRECTORY / "cuda" / "bindings.cpp",
        '-DTENSOR_DEVICE_FLAG="is_cpu"',
        f"-I{pybind11.get_include()}",
        f"-I{sysconfig.get_path('include')}",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
    )
    spec = importlib.util.spec_from_file_location("_cuda", library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
