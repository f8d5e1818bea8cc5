"""Dispatches torch operations on device tensors: checks, counts and graph recording."""

import functools
from typing import override

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_gpu.device import (
    HOST,
    check_not_capturing,
    collect_tensors,
    get_device_index,
    is_pinned,
    override_thread_state,
    poison_tensor,
    queue,
    set_device_index,
    thread,
)

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class DeviceMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Or torch would import its compiler, for seconds.

    @override
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = collect_tensors([args, *kwargs.values()])
        device_index = thread.last_device = _get_result_device(inputs)
        if op is aten.copy_.default and get_device_index(args[0]) != get_device_index(args[1]):
            return _transfer(*args, **kwargs)
        if device_index == HOST:
            return op(*args, **kwargs)
        if _is_composite(op):
            with self, override_thread_state(factory_device=device_index):
                return op.decompose(*args, **kwargs)
        with override_thread_state(is_on_device=True):
            return _run(op, args, kwargs, inputs, device_index)


def launch_kernel(function, args, kwargs, written, device_index):
    """Runs one kernel, which may change the tensors in `written`, and return new ones."""
    inputs, capture = collect_tensors([args, *kwargs.values()]), thread.capture
    if capture:
        capture.save_storages(written, device_index)
    result = function(*args, **kwargs)
    storages = [tensor.untyped_storage() for tensor in inputs]
    is_new = [
        all(tensor.untyped_storage() is not storage for storage in storages)
        for tensor in collect_tensors(result)
    ]
    new = {index: tensor for index, tensor in enumerate(collect_tensors(result)) if is_new[index]}
    for tensor in new.values():
        set_device_index(tensor, device_index)
    if not (new or written):  # A view, or a scalar for the host.
        return result
    if capture:
        capture.record(function, args, kwargs, new)
    else:
        queue.enqueue(launches=1, kernels=1)
    return result


def _get_result_device(inputs):
    if thread.factory_device is not None:
        return thread.factory_device
    if not inputs and torch._C._current_graph_task_id() >= 0:
        return thread.last_device  # Autograd's zeros go on the current gradient's device.
    return max(map(get_device_index, inputs), default=HOST)


@functools.cache
def _is_composite(op):
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _run(op, args, kwargs, inputs, device_index):
    if op.overloadpacket in _EMPTY:
        result = op(*args, **kwargs)
        poison_tensor(result)
        set_device_index(result, device_index)
        return result
    if torch.Tag.inplace_view in op.tags:
        return op(*args, **kwargs)
    written = _get_written_tensors(op, args, kwargs)
    indices = collect_tensors(args[1]) if op.overloadpacket in _INDEXING else []
    for tensor in inputs:
        if get_device_index(tensor) == device_index or op.__name__.partition(".")[0].endswith(
            "_like"
        ):
            continue
        if get_device_index(tensor) == HOST and any(tensor is index for index in indices):
            queue.increment_counts(copies_to_device=1)
            queue.wait("an index on the host")
        elif get_device_index(tensor) != HOST or tensor.ndim or any(tensor is t for t in written):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if _needs_sync(op, args, kwargs, indices):
        queue.wait(str(op))
    return launch_kernel(_get_implementation(op), args, kwargs, written, device_index)


def _get_written_tensors(op, args, kwargs):
    if not op._schema.is_mutable:
        return []
    parameters = op._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return collect_tensors(
        [values.get(parameter.name) for parameter in parameters if parameter.is_write]
    )


def _needs_sync(op, args, kwargs, indices):
    """Whether the host needs a value, or a size that depends on values."""
    if not indices:
        return _SYNC_TAGS.intersection(op.tags) and kwargs.get("output_size") is None
    is_masked_fill = len(indices) == 1 and args[2:] and get_device_index(args[2]) == HOST
    return any(index.dtype == torch.bool for index in indices) and not is_masked_fill


def _transfer(target, source, non_blocking=False):
    if HOST not in (get_device_index(target), get_device_index(source)):
        return launch_kernel(
            aten.copy_.default, (target, source), {}, [target], get_device_index(target)
        )
    check_not_capturing("a copy between the host and the device")
    aten.copy_.default(target, source)
    if get_device_index(source) == HOST:
        queue.enqueue(
            _make_unchanged_check(source) if is_pinned(source) else None, copies_to_device=1
        )
    else:
        # Only a copy into pinned memory can return before it is done.
        non_blocking = non_blocking and is_pinned(target)
        queue.enqueue(_defer_arrival(target) if non_blocking else None, copies_to_host=1)
    if not non_blocking:
        queue.wait("a blocking copy")
    return target


def _make_unchanged_check(source):
    def read_bytes():
        return source.contiguous().view(-1).view(torch.uint8)

    def check_unchanged():
        if not torch.equal(read_bytes(), sent):
            raise RuntimeError("pinned memory was changed while a copy from it was in flight")

    sent = read_bytes().clone()
    return check_unchanged


def _defer_arrival(target):
    result = target.clone()
    poison_tensor(target)
    return lambda: target.copy_(result)


def _get_implementation(op):
    """The op itself, unless a CPU lacks it or computes something else."""
    if op._overloadname in ("dtype", "dtype_out") and op.overloadpacket.__name__.endswith("mm"):
        return functools.partial(_multiply_with_out_dtype, op.overloadpacket.default)
    return _run_addmm_activation if op.overloadpacket is aten._addmm_activation else op


def _multiply_with_out_dtype(product, *args, out=None, **scales):
    *operands, dtype = args
    if operands[-1].dtype != operands[-2].dtype or dtype not in (torch.float32, operands[-1].dtype):
        raise RuntimeError("the matrices need one dtype, and out_dtype must be that or float32")
    result = product(*(operand.float() for operand in operands), **scales).to(dtype)
    return result if out is None else out.copy_(result)


def _run_addmm_activation(*operands, use_gelu=False, out=None, **scales):
    if len({operand.dtype for operand in operands}) > 1:
        raise RuntimeError("the bias and the matrices need one dtype")
    inner = torch.addmm(*(operand.float() for operand in operands), **scales)
    # cuBLAS's epilogue has only the approximate GELU.
    result = functional.gelu(inner, approximate="tanh") if use_gelu else inner.relu()
    return result.to(operands[0].dtype) if out is None else out.copy_(result)
