"""Checks of data. `FileFormat` reports a ValueError from stored data with the file name."""

from collections.abc import Mapping

import numpy as np

from srcmtm.common.errors import SrcmtmError

type Arrays = Mapping[str, np.ndarray]
MAX_WEIGHT = 1e6


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_layout(arrays: Arrays, shapes: Mapping[str, tuple[int, ...]], dtype: type) -> None:
    for name, shape in shapes.items():
        array = arrays[name]
        require(array.dtype == dtype, f"{name} has dtype {array.dtype}, expected {np.dtype(dtype)}")
        require(array.shape == shape, f"{name} has shape {[*array.shape]}, expected {[*shape]}")


def check_range(name: str, array: np.ndarray, minimum: float, maximum: float) -> None:
    is_in_range = not array.size or minimum <= array.min() <= array.max() <= maximum
    require(is_in_range, f"{name} has a value outside {minimum:g} to {maximum:g}")


def check_no_zero_run(name: str, array: np.ndarray) -> None:
    """Rejects 8 consecutive zeros, as left by a crash or an interrupted download."""
    indices = np.flatnonzero(array == 0)
    require(not (indices[7:] - indices[:-7] == 7).any(), f"{name} has a long run of zeros")


def check_finite(arrays: Arrays) -> None:
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            require(np.isfinite(array).all(), f"{name} has a value that is not finite")


def check_depth(depth: int, max_depth: int) -> None:
    if depth > max_depth:
        raise SrcmtmError(f"the document is nested more than {max_depth} levels deep")
