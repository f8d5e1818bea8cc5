"""An exported model's weights: int8 matrices with a scale for each row, and float32 vectors."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Self

import numpy as np
lazy import torch

from srcmtm.common.serialization import StoredFile
from srcmtm.common.validation import MAX_WEIGHT, check_layout, check_range, require
from srcmtm_kernels.int8 import Int8Matrix

type _Tensor = torch.Tensor
type StateDict = Mapping[str, _Tensor]


class Int8Weights(Mapping[str, _Tensor]):
    """Maps stored keys to float32 tensors, which imports torch. `arrays` needs no torch."""

    def __init__(self, arrays: Mapping[str, Int8Matrix | np.ndarray]) -> None:
        self.arrays = arrays

    @classmethod
    def from_weights(cls, weights: StateDict) -> Self:
        arrays = ((key, weight.numpy(force=True)) for key, weight in weights.items())
        return cls({key: Int8Matrix.quantize(a) if a.ndim == 2 else a for key, a in arrays})

    @classmethod
    def read(cls, file: StoredFile, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        """Raises ValueError unless `file` holds exactly the weights in `shapes`."""
        stored = file.arrays
        matrices = {key: shape for key, shape in shapes.items() if len(shape) == 2}
        floats = {key: shape for key, shape in shapes.items() if len(shape) == 1}
        floats |= {f"{key}.scales": shape[:1] for key, shape in matrices.items()}
        check_layout(stored, matrices, np.int8)
        check_layout(stored, floats, np.float32)
        for key, array in stored.items():
            require(key in matrices or key in floats, f"{key} does not fit this model")
            if key in floats:
                check_range(key, array, -MAX_WEIGHT, MAX_WEIGHT)
        quantized = {key: Int8Matrix(stored[key], stored[f"{key}.scales"]) for key in matrices}
        return cls({key: quantized.get(key, stored[key]) for key in shapes})

    def to_stored_arrays(self) -> dict[str, np.ndarray]:
        stored: dict[str, np.ndarray] = {}
        for key, array in self.arrays.items():
            if isinstance(array, Int8Matrix):
                stored |= {key: array.values, f"{key}.scales": array.scales}
            else:
                stored[key] = array
        return stored

    def __getitem__(self, key: str) -> torch.Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    @cached_property
    def _tensors(self) -> StateDict:
        return {key: torch.from_numpy(np.asarray(array)) for key, array in self.arrays.items()}
