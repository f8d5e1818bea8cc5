"""The tensor methods and factory functions that name a device."""

import functools
import threading

import torch
from torch import Tensor

from tests.support.simulated_gpu.device import (
    HOST,
    collect_tensors,
    device_context,
    get_device_index,
    is_pinned,
    mark_pinned,
    override_thread_state,
    parse_device_index,
    queue,
    thread,
)
from tests.support.simulated_gpu.operations import DeviceMode

_TensorBase = torch._C.TensorBase
_FACTORIES = ["empty", "zeros", "ones", "full", "rand", "randn", "randint"]
_OTHER_FACTORIES = ["arange", "linspace", "eye", "randperm", "empty_strided", "scalar_tensor"]


def install_patches(patch):
    for name in [*_FACTORIES, *_OTHER_FACTORIES, *(f"{name}_like" for name in _FACTORIES)]:
        patch.setattr(torch, name, _wrap_factory(getattr(torch, name)))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full"):
        patch.setattr(Tensor, name, _wrap_factory(getattr(Tensor, name)))
    for name in ("tensor", "as_tensor"):
        patch.setattr(torch, name, _wrap_data_factory(getattr(torch, name)))
    for name, method in _METHODS.items():
        patch.setattr(Tensor, name, method)
    group = torch._C._group_tensors_by_device_and_dtype
    patch.setattr(torch._C, group.__name__, functools.partial(_regroup_by_device, group))
    patch.setattr(threading.Thread, "start", _wrap_thread_start(threading.Thread.start))


def _get_visible_index(tensor):
    return HOST if thread.is_on_device else get_device_index(tensor)


def _get_device(tensor):
    device_index = _get_visible_index(tensor)
    return (
        _TensorBase.device.__get__(tensor)
        if device_index == HOST
        else torch.device("cuda", device_index)
    )


def _wrap_factory(factory):
    @functools.wraps(factory)
    def create_tensor(*args, device=None, pin_memory=False, **kwargs):
        if device is None:
            device_index = max(
                map(_get_visible_index, collect_tensors([args, kwargs.get("out")])), default=HOST
            )
        elif (device_index := parse_device_index(device)) != HOST:
            device = "cpu"
        with override_thread_state(factory_device=device_index):
            tensor = factory(*args, device=device, **kwargs)
        return mark_pinned(tensor) if pin_memory else tensor

    return create_tensor


def _wrap_data_factory(factory):
    @functools.wraps(factory)
    def create_tensor(data, dtype=None, device=None, requires_grad=False, pin_memory=False):
        tensor = factory(data, dtype=dtype).to(device)
        tensor = mark_pinned(tensor) if pin_memory else tensor
        return tensor.requires_grad_() if requires_grad else tensor

    return create_tensor


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = args[0].device, args[0].dtype, *args[1:]
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    source = _get_visible_index(tensor)
    target = source if device is None else parse_device_index(device)
    if target == source:
        device = device if target == HOST else None
        return _TensorBase.to(tensor, device, dtype, copy=copy, memory_format=layout)
    pinned = target == HOST and non_blocking
    moved = torch.empty_like(tensor, dtype=dtype, device=device, pin_memory=pinned)
    return moved.copy_(tensor, non_blocking)


def _to_numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    tensor = tensor.detach().cpu() if force else tensor
    with device_context():
        return _TensorBase.numpy(tensor)


def _to_list(tensor):
    if tensor.is_cuda:
        queue.increment_counts(copies_to_host=1)
        queue.wait("tolist")
    with device_context():
        return _TensorBase.tolist(tensor)


def _create_tensor(tensor, data, dtype=None, device=None):
    return torch.tensor(data, dtype or tensor.dtype, device or tensor.device)


_METHODS = {
    "device": property(_get_device),
    "is_cuda": property(lambda tensor: _get_visible_index(tensor) != HOST),
    "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
    "get_device": _get_visible_index,
    "to": _to,
    "cpu": lambda tensor: tensor.to("cpu"),
    "cuda": lambda tensor, device="cuda", **options: tensor.to(device, **options),
    "numpy": _to_numpy,
    "tolist": _to_list,
    "new_tensor": _create_tensor,
    "is_pinned": is_pinned,
    "pin_memory": lambda tensor: tensor if is_pinned(tensor) else mark_pinned(tensor.clone()),
    "record_stream": lambda tensor, stream: None,
}


def _regroup_by_device(group, *args):
    """torch's optimizers sort tensors by device in C++, which sees only the CPU."""
    groups = group(*args).items()
    return {(lists[0][0].device, dtype): (lists, order) for (_, dtype), (lists, order) in groups}


def _wrap_thread_start(start):
    """A dispatch mode holds for one thread only."""

    def start_in_mode(new_thread):
        run = new_thread.run

        def run_in_mode():
            del new_thread.run
            # Not `with`, which also sets global flags that threads would restore out of order.
            torch._C._push_on_torch_dispatch_stack(DeviceMode())
            try:
                run()
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        new_thread.run = run_in_mode
        start(new_thread)

    return start_in_mode
