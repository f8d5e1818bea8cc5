"""Loads the C++ extension."""

import ctypes
import functools
import importlib
import os
from types import ModuleType

_OMP_PAUSE_SOFT = 1


class NotBuiltError(ImportError):
    """The compiled extension is missing, or does not load."""


@functools.cache
def load_cpu_module() -> ModuleType:
    """The build for the widest instruction set that this processor supports.

    SRCMTM_CPU_ISA=AVX2 disables AVX-512 and VNNI, to benchmark as on a processor without them.
    """
    try:
        portable = importlib.import_module("srcmtm_kernels._cpu_portable")
        name = portable.detect_instruction_set()
        if name == "avx512" and os.environ.get("SRCMTM_CPU_ISA") == "AVX2":
            name = "avx2"
        module = importlib.import_module(f"srcmtm_kernels._cpu_{name}")
    except ImportError as error:
        raise NotBuiltError(
            f"the compiled extension does not load ({error}): build it with `pip install .`"
        ) from None
    _stop_threads_before_fork(module)
    return module


def trim_heap() -> None:
    """Returns freed memory to the system, which glibc otherwise keeps for later allocations."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _stop_threads_before_fork(module: ModuleType) -> None:
    """A forked child inherits no OpenMP threads, and would deadlock waiting for them.

    So the thread pool stops before each fork, and both processes restart it on demand. torch
    shares this OpenMP library, so this also covers its threads.
    """
    # Symbol lookup includes the libraries that the module links to.
    pause = getattr(ctypes.CDLL(module.__file__), "omp_pause_resource_all", None)
    if pause:  # A build without OpenMP has no threads.
        os.register_at_fork(before=functools.partial(pause, _OMP_PAUSE_SOFT))
