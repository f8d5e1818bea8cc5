"""Selects the implementation of an op: the C++ kernels, the GPU kernels or the reference."""

import functools
import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.native import load_cpu_module

BACKENDS = ("auto", "reference", "cpu", "gpu")
CPU_VECTOR_WIDTH = 16
"""The C++ kernels require row lengths that are a multiple of this."""
AMPERE, HOPPER = 8, 9
"""Before Ampere, a GPU has 64 KB of shared memory, and Triton does not use its tensor cores."""
simulated_capability = HOPPER
"""Determines the launch settings when kernels are only interpreted, compiled or counted."""

_SUPPORTED_DTYPES = {
    "cpu": ("torch.float32", "torch.bfloat16"),
    "gpu": ("torch.float32", "torch.bfloat16", "torch.float16"),
}
_forced_backend = os.environ.get("SRCMTM_BACKEND", "auto")
_log = logging.getLogger("srcmtm.kernels")


@contextmanager
def force_backend(backend: str) -> Iterator[None]:
    """Runs every op on `backend`, as SRCMTM_BACKEND does for a whole process.

    `gpu` also accepts CPU tensors, in a process that was started with TRITON_INTERPRET=1.
    """
    global _forced_backend
    previous, _forced_backend = _forced_backend, backend
    try:
        yield
    finally:
        _forced_backend = previous


def select_backend(
    op: str, tensor: Tensor, *, fits_cpu: bool = True, fits_gpu: bool = True
) -> tuple[str, Any]:
    """Returns the backend for `tensor`, and the module of `op`'s kernels (None for `reference`)."""
    if _forced_backend not in BACKENDS:
        raise ValueError(
            f"SRCMTM_BACKEND is {_forced_backend!r}; choose from {', '.join(BACKENDS)}"
        )
    if _forced_backend == "reference":
        return "reference", None
    backend = "gpu" if _forced_backend == "gpu" or tensor.is_cuda else "cpu"
    fits = fits_gpu if backend == "gpu" else fits_cpu and tensor.is_cpu
    is_supported = fits and str(tensor.dtype) in _SUPPORTED_DTYPES[backend]
    kernels = _load_kernels(op, backend) if is_supported else None
    if kernels is None:
        _warn_fallback(op, str(tensor.dtype), tensor.device.type)
        return "reference", None
    if tensor.is_cuda and tensor.device.index != torch.cuda.current_device():
        return backend, _DeviceGuardedKernels(kernels, tensor.device)
    return backend, kernels


def is_gpu(value: Any) -> bool:
    """Whether `value` is a tensor for the GPU kernels, which fuse more steps than the CPU's."""
    # Checks the type, because a Proxy raises UnsupportedOpError for an unknown attribute.
    if not hasattr(type(value), "is_cuda") or _forced_backend == "reference":
        return False
    return value.is_cuda or _forced_backend == "gpu"


def get_compute_capability(tensor: Tensor) -> int:
    """The major compute capability of `tensor`'s GPU."""
    return _query_capability(tensor.device) if tensor.is_cuda else simulated_capability


@functools.cache
def _query_capability(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0]


def is_fusion_disabled(fusion: str) -> bool:
    """SRCMTM_PLAIN lists the fusions to disable, so that both variants can be benchmarked."""
    return fusion in os.environ.get("SRCMTM_PLAIN", "").split(",")


class _DeviceGuardedKernels:
    """Makes `device` current for each launch. Triton ignores the device of its arguments."""

    def __init__(self, kernels: ModuleType, device: torch.device) -> None:
        self._kernels, self._device = kernels, device

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self._kernels, name)

        def launch(*args: Any, **kwargs: Any) -> Any:
            with torch.cuda.device(self._device):
                return kernel(*args, **kwargs)

        return launch if callable(kernel) else kernel


def load_program_kernels(device: torch.device, *sizes: int) -> Any:
    """The kernels of traced programs; None if `device`, `sizes` or the forced backend bar them."""
    fits = device.type == "cpu" and not any(size % CPU_VECTOR_WIDTH for size in sizes)
    return _load_kernels("program", "cpu") if fits and _forced_backend in ("auto", "cpu") else None


def keep_freed_memory() -> None:
    """Stops glibc from returning large blocks to the system, which causes repeated page faults."""
    load_cpu_module().keep_freed_memory()


@functools.cache
def _load_kernels(op: str, backend: str) -> ModuleType | None:
    if backend == "cpu":
        return getattr(load_cpu_module(), op)
    try:
        return importlib.import_module(f"srcmtm_kernels.{op}.gpu")
    except ModuleNotFoundError as error:
        if error.name not in ("triton", "srcmtm_kernels._cuda"):
            raise
        return None


@functools.cache
def _warn_fallback(op: str, dtype: str, device: str) -> None:
    _log.warning(f"{op} has no compiled kernel for this {dtype} input on {device}: using PyTorch")
