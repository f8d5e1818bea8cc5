"""A search's state on the host: int32 and float32 numpy arrays in nested named tuples."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy import torch

from srcmtm.common.trees import flatten_tree, map_tree
from srcmtm.model.packing import Ints
from srcmtm_kernels.candidates import Candidates
from srcmtm_kernels.offsets import compute_offsets

_ALIGNMENT = 4  # In elements. Triton recompiles a kernel for a pointer of another alignment.


def to_int32(values: Any) -> np.ndarray:
    return np.array(values, np.int32)


def compute_bounds(lengths: Ints) -> np.ndarray:
    return compute_offsets(lengths).astype(np.int32)


def build_candidates(
    tokens: np.ndarray, lengths: Ints, sources: Ints, source_offsets: np.ndarray
) -> Candidates:
    """Concatenated candidates, with all rows open."""
    offsets, starts = compute_bounds(lengths)[:-1], np.zeros(len(lengths), np.int32)
    return Candidates(
        to_int32(tokens), offsets, starts, to_int32(lengths), to_int32(sources), source_offsets
    )


class FlatState:
    """A state in one zero-padded array, which takes one copy to a GPU and one back."""

    def __init__(self, state: Any, get_padded_size: Callable[[int], int] = int) -> None:
        self._state = state
        self._leaves = [leaf for leaf in flatten_tree(state) if leaf is not None]
        self.shapes = tuple([(get_padded_size(len(a)), *a.shape[1:]) for a in self._leaves])
        self._spans, end = [], 0
        for shape in self.shapes:
            size = shape[0] * shape[1] if len(shape) == 2 else shape[0]
            self._spans.append((end, size))
            end += size + -size % _ALIGNMENT
        self.array = np.zeros(end, np.int32)
        for leaf, (start, _) in zip(self._leaves, self._spans, strict=True):
            self.array[start : start + leaf.size] = leaf.ravel().view(np.int32)

    def create_views(self, buffer: torch.Tensor) -> Any:
        """The state as views of `buffer`, which is a device's copy of `array`."""
        layouts = zip(self._spans, self.shapes, strict=True)

        def create_view(leaf: np.ndarray) -> torch.Tensor:
            (start, size), shape = next(layouts)
            typed = buffer.view(torch.float32) if leaf.dtype.kind == "f" else buffer
            return typed[start : start + size].view(shape)

        return map_tree(create_view, self._state, np.ndarray)

    def read_back(self, array: np.ndarray) -> None:
        for leaf, (start, _) in zip(self._leaves, self._spans, strict=True):
            leaf.ravel().view(np.int32)[:] = array[start : start + leaf.size]
