"""Fixtures that run a test on each backend, and the accuracy check for every kernel."""

import importlib
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from srcmtm_kernels import backend as backends
from srcmtm_kernels.native import load_cpu_module

GPU_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_WIDEST_FIRST = ["avx512", "avx2", "portable"]
INSTRUCTION_SETS = _WIDEST_FIRST[_WIDEST_FIRST.index(load_cpu_module().detect_instruction_set()) :]


class KernelTarget(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype


CPU_TARGETS = [
    pytest.param((instructions, dtype), id=f"{instructions}-{dtype}")
    for instructions in INSTRUCTION_SETS
    for dtype in ("float32", "bfloat16")
]
GPU_TARGETS = [
    pytest.param(("gpu", dtype), id=f"gpu-{dtype}", marks=[pytest.mark.kernels, *marks])
    # The interpreter's bf16 arithmetic is silently wrong.
    for dtype, marks in (("float32", []), ("float16", []), ("bfloat16", [pytest.mark.real_gpu]))
]


@pytest.fixture(scope="session")
def gpu_device():
    """The device of the GPU kernels. Without a GPU, Triton interprets them."""
    return GPU_DEVICE


@pytest.fixture
def no_fallback(monkeypatch):
    def fail(op, *_):
        pytest.fail(f"{op} fell back to its reference")

    monkeypatch.setattr(backends, "_warn_fallback", fail)


@pytest.fixture(params=CPU_TARGETS + GPU_TARGETS)
def target(request, monkeypatch, no_fallback):
    name, dtype = request.param
    if name == "gpu":
        selected = KernelTarget("gpu", request.getfixturevalue("gpu_device"), getattr(torch, dtype))
    else:
        module = importlib.import_module(f"srcmtm_kernels._cpu_{name}")
        monkeypatch.setattr(backends, "_load_kernels", lambda op, _: getattr(module, op))
        selected = KernelTarget("cpu", "cpu", getattr(torch, dtype))
    with backends.force_backend(selected.backend):
        yield selected


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def randint(high, count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(high, (count,), generator=generator).to(torch.int32)


def to_target(target, *matrices):
    return [matrix.to(target.device, target.dtype) for matrix in matrices]


def _compute_outputs_and_gradients(op, inputs, target, exact):
    needs_grad = torch.is_grad_enabled()

    def to_leaf(tensor):
        if tensor is None:
            return None
        rounded = tensor.to(target.device, target.dtype if tensor.ndim == 2 else torch.float32)
        return (rounded.double() if exact else rounded.clone()).requires_grad_(needs_grad)

    leaves = [to_leaf(tensor) for tensor in inputs]
    outputs = op(*leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if not needs_grad:
        return [tensor.double() for tensor in outputs]
    # A backward must be correct for any upstream gradient, not only ones.
    upstream = [
        randn(out.numel(), seed=7 + index).view(out.shape).to(target.dtype).to(out)
        for index, out in enumerate(outputs)
    ]
    gradients = torch.autograd.grad(outputs, [x for x in leaves if x is not None], upstream)
    return [tensor.detach().double() for tensor in (*outputs, *gradients)]


def assert_accurate(op, inputs, target, is_inference=False):
    """The error of each output and gradient against float64 is at most twice plain PyTorch's.

    Matrices have the target's dtype, and vectors float32. A minimum tolerance of a few roundings
    covers results that PyTorch happens to compute exactly.
    """
    with torch.inference_mode(is_inference):
        actual = _compute_outputs_and_gradients(op, inputs, target, exact=False)
        with backends.force_backend("reference"):
            baselines = _compute_outputs_and_gradients(op, inputs, target, exact=False)
            exact = _compute_outputs_and_gradients(op, inputs, target, exact=True)
    floor = 4 * 2.0**-23 if target.dtype == torch.float32 else torch.finfo(target.dtype).eps / 2
    for index, (result, baseline, expected) in enumerate(
        zip(actual, baselines, exact, strict=True)
    ):
        tolerance = 2 * (baseline - expected).norm() + floor * expected.norm()
        assert (result - expected).norm() <= tolerance, f"result {index}"


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result
