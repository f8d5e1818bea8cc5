"""Packed sentences are concatenated without padding, and are addressed by offsets."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def compute_offsets(lengths: ArrayLike) -> NDArray[np.int64]:
    """Each packed sentence's first row, followed by the total row count."""
    lengths = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets
