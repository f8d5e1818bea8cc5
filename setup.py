"""Builds the C++ and CUDA modules with CMake and Ninja. The metadata is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    """CMake decides which modules this machine can build, and installs them into the package."""

    def run(self) -> None:
        package_directory = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        build_directory = Path(self.build_temp).resolve() / "cmake"
        # A cache from an earlier build would reference tools in pip's deleted build environment.
        shutil.rmtree(build_directory, ignore_errors=True)
        definitions = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DSRCMTM_CUDA={os.environ.get('SRCMTM_CUDA', 'ON')}",
        ]
        for arguments in (
            ["-S", ".", "-B", build_directory, "-G", "Ninja", *definitions],
            ["--build", build_directory],
            ["--install", build_directory, "--prefix", package_directory],
        ):
            subprocess.run(["cmake", *arguments], check=True)


def read_dependencies() -> list[str]:
    """SRCMTM_TRAIN=OFF omits torch. An extra cannot do that, since it only adds packages."""
    groups = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["dependency-groups"]
    with_training = os.environ.get("SRCMTM_TRAIN") != "OFF"
    return groups["translate"] + (groups["train"] if with_training else [])


setup(
    install_requires=read_dependencies(),
    packages=find_packages(include=["srcmtm", "srcmtm.*"]) + find_packages("kernels"),
    package_dir={"srcmtm_kernels": "kernels/srcmtm_kernels"},
    ext_modules=[Extension("srcmtm_kernels._cpu_portable", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
