"""Substitutes for an op's Triton or CUDA kernels. The interpreter is slow, so it comes last.

For a function of `srcmtm_kernels.<op>.gpu`, the first of these that exists replaces it:
1. the op's C++ function of that name, if it takes the same arguments and their sizes suit a CPU;
2. the function of that name in the op's `reference`, if its parameters have the same names.
Otherwise the function itself runs, and its Triton kernels are interpreted.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from contextlib import suppress
from importlib.util import find_spec

import torch
from torch import Tensor
lazy from triton.runtime.interpreter import InterpretedFunction

import srcmtm_kernels
from srcmtm_kernels import backend
from srcmtm_kernels.native import load_cpu_module
from tests.support.simulated_gpu.device import (
    HOST,
    collect_tensors,
    device_context,
    get_device_index,
    thread,
)
from tests.support.simulated_gpu.operations import launch_kernel


def install_patches(patch, interpreted):
    select_backend, run_interpreted = backend.select_backend, InterpretedFunction.run

    def select_substitutes(op, tensor, **constraints):
        name, kernels = select_backend(op, tensor, **constraints)
        if tensor.is_cuda and name == "gpu" and op not in interpreted and _has_kernels(kernels):
            return name, _KernelSubstitutes(op, kernels, constraints.get("fits_cpu", True))
        return name, kernels

    def run(kernel, *args, **kwargs):
        if backend._forced_backend == "gpu" and not any(
            tensor.is_cuda for tensor in collect_tensors(args)
        ):
            return run_interpreted(kernel, *args, **kwargs)
        # The interpreter's bf16 arithmetic is silently wrong.
        upcast_kernel = _wrap_in_float32(
            functools.partial(run_interpreted, kernel), [torch.bfloat16]
        )
        return _launch_on_current_device(upcast_kernel, args, kwargs)

    for op in pkgutil.iter_modules(srcmtm_kernels.__path__, "srcmtm_kernels."):
        if op.ispkg:
            importlib.import_module(op.name)
    importlib.import_module("srcmtm_kernels.linear.autograd")  # It is otherwise imported lazily.
    for name, module in list(sys.modules.items()):
        if name.startswith("srcmtm") and getattr(module, "select_backend", None) is select_backend:
            patch.setattr(module, "select_backend", select_substitutes)
    patch.setattr(InterpretedFunction, "run", run)


@functools.cache
def _has_kernels(module):
    """A module that only calls torch needs no substitute."""
    return not {"triton", "tl", "_cuda"}.isdisjoint(vars(module))


class _KernelSubstitutes:
    def __init__(self, op, module, fits_cpu):
        self._module = module
        self._compiled = getattr(load_cpu_module(), op, None) if fits_cpu else None
        reference = f"srcmtm_kernels.{op}.reference"
        self._reference = find_spec(reference) and importlib.import_module(reference)

    def __getattr__(self, name):
        function = getattr(self._module, name)
        return (
            functools.partial(self._call, name, function)
            if inspect.isfunction(function)
            else function
        )

    def _call(self, name, function, *args, **kwargs):
        launch_count = _count_launches(function)
        if compiled := getattr(self._compiled, name, None):
            # Of an attention layout, the C++ kernels take only `sentences`.
            native_args = [getattr(value, "sentences", value) for value in args]
            if name == "topk_tokens":
                compiled = functools.partial(_run_on_logits, compiled)
            upcast_kernel = _wrap_in_float32(compiled, [torch.bfloat16, torch.float16])
            with suppress(TypeError):  # pybind11 raises it if the signature differs.
                return _launch_on_current_device(upcast_kernel, native_args, kwargs, launch_count)
        reference = getattr(self._reference, name, None)
        if reference and _get_parameter_names(reference) == _get_parameter_names(function):
            return _launch_on_current_device(reference, args, kwargs, launch_count)
        return function(*args, **kwargs)


@functools.cache
def _count_launches(function):
    return inspect.getsource(function).count("_kernel[")


def _run_on_logits(kernel, hidden, weight, *args):
    kernel(hidden @ weight.T, *args)


def _get_parameter_names(function):
    return list(inspect.signature(function).parameters)


def _launch_on_current_device(kernel, args, kwargs, launch_count=1):
    """Unlike torch's operations, a kernel does not switch to its tensors' device."""
    tensors = collect_tensors([args, *kwargs.values()])
    for device_index in set(map(get_device_index, tensors)) - {thread.device}:
        location = "the host" if device_index == HOST else f"cuda:{device_index}"
        raise RuntimeError(f"a kernel on cuda:{thread.device} received a tensor on {location}")
    with device_context():
        result = launch_kernel(kernel, args, kwargs, tensors, thread.device)
        for _ in range(launch_count - 1):  # The substitute did the work of all launches.
            launch_kernel(lambda: None, (), {}, tensors, thread.device)
    return result


def _wrap_in_float32(kernel, narrow_dtypes):
    """Runs `kernel` on float32 copies of its arguments, and rounds the changed ones back."""

    def run(*args, **kwargs):
        narrow = [arg for arg in args if isinstance(arg, Tensor) and arg.dtype in narrow_dtypes]
        wide = {
            id(arg): torch.empty_strided(arg.shape, arg.stride(), dtype=torch.float32).copy_(arg)
            for arg in narrow
        }
        kernel(*(wide.get(id(arg), arg) for arg in args), **kwargs)
        for arg in [arg for arg in narrow if not torch.equal(arg.float(), wide[id(arg)])]:
            arg.data.copy_(wide[id(arg)])

    return run
