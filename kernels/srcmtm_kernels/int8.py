"""Weight matrices quantized to int8, in one format for every instruction set."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

_INT8_MAX = 127
_MIN_ABSMAX = np.float32(1e-30)


class Int8Matrix:
    """Row i represents scales[i] * values[i]. `np.asarray` dequantizes to float32."""

    def __init__(self, values: np.ndarray, scales: np.ndarray) -> None:
        self._storage: Any = values
        self.scales, self.shape = scales, values.shape

    @property
    def values(self) -> np.ndarray:
        if isinstance(storage := self._storage, np.ndarray):
            return storage
        storage.unpack(values := np.empty(self.shape, np.int8))
        return values

    def replace_storage(self, packed: Any) -> None:
        """Frees `values`, of which the kernels' `packed` is a copy. A later read unpacks it."""
        self._storage = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.values, self.scales)

    @classmethod
    def quantize(cls, matrix: ArrayLike) -> Self:
        """Idempotent: quantizing a dequantized matrix changes nothing."""
        if isinstance(matrix, cls):
            return matrix
        rows = np.ascontiguousarray(matrix, np.float32)
        scales = np.maximum(np.abs(rows).max(1), _MIN_ABSMAX) / _INT8_MAX
        return cls(np.rint(rows * (1 / scales)[:, None]).astype(np.int8), scales)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self[:]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.values[rows] * self.scales[rows, None]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> np.ndarray:
        return np.asarray(self).T
