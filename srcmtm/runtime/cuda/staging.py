"""A CUDA graph's inputs at static device addresses, which the host refills with a single copy."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srcmtm.common.trees import flatten_tree, unflatten_tree

_ALIGNMENT = 128  # In bytes. Kernels read aligned arrays with wider loads.


def compute_signature(tree: Any) -> Any:
    """The structure, shapes, dtypes and constants: all that a captured graph cannot change."""
    if isinstance(tree, np.ndarray):
        return tree.shape, tree.dtype
    if isinstance(tree, tuple):
        return type(tree), [compute_signature(child) for child in tree]
    return (tree.shape, tree.dtype, tree.is_cuda) if isinstance(tree, Tensor) else tree


class StagingBuffer:
    """`static_inputs` is the tree `inputs`, with a device tensor for each array or tensor."""

    def __init__(self, inputs: Any, device: torch.device) -> None:
        self.signature, leaves = compute_signature(inputs), flatten_tree((inputs,))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | Tensor)}
        on_host = {i: leaf for i, leaf in arrays.items() if not getattr(leaf, "is_cuda", False)}
        sizes = (-(-leaf.nbytes // _ALIGNMENT) * _ALIGNMENT for leaf in on_host.values())
        *starts, total = accumulate(sizes, initial=0)
        self._host_buffer = torch.zeros(total, dtype=torch.uint8, pin_memory=True)
        self._device_buffer = torch.empty(total, dtype=torch.uint8, device=device)
        self._copy_done = torch.cuda.Event()
        self._writers: dict[int, Callable[[Any], object]] = {}
        for (index, leaf), start in zip(on_host.items(), starts, strict=True):
            view, is_tensor = _view_like(leaf, self._host_buffer, start), isinstance(leaf, Tensor)
            self._writers[index] = view.copy_ if is_tensor else partial(np.copyto, view.numpy())
            leaves[index] = _view_like(leaf, self._device_buffer, start)
        self._device_copies: dict[int, Tensor] = {}
        for index in sorted(arrays.keys() - on_host.keys()):
            copy = leaves[index].new_empty(leaves[index].shape, device=device)
            leaves[index] = self._device_copies[index] = copy
        self.static_inputs = unflatten_tree(inputs, leaves)

    def fill(self, inputs: Any, stream: torch.cuda.Stream) -> None:
        """`inputs` must have the same signature. `stream` must be the device's current stream."""
        leaves = flatten_tree((inputs,))
        if self._writers:
            self._copy_done.synchronize()  # The last copy may still be reading the host buffer.
            for index, write in self._writers.items():
                write(leaves[index])
            self._device_buffer.copy_(self._host_buffer, non_blocking=True)
            self._copy_done.record(stream)
        for index, copy in self._device_copies.items():
            if leaves[index] is not copy:
                copy.copy_(leaves[index])


def _view_like(array: np.ndarray | Tensor, buffer: Tensor, start: int) -> Tensor:
    like = array if isinstance(array, Tensor) else torch.from_numpy(np.empty(0, array.dtype))
    view = buffer[start : start + array.nbytes].view(like.dtype).view(array.shape)
    # `data` has a separate version counter. Otherwise a write would invalidate all views.
    return view.data
