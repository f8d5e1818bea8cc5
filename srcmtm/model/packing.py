"""Concatenated sentences of token ids on the host, and their padding to a CUDA graph's shapes."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import torch

from srcmtm_kernels.offsets import compute_offsets

Ints = NDArray[np.int64]


def compute_positions(lengths: Ints) -> Ints:
    """0, 1, 2, ... within each sentence."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)


def to_int32_tensor(values: ArrayLike, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.from_numpy(np.asarray(values).astype(np.int32)).to(device, non_blocking=True)


def pad_to_tensor(values: Ints, size: int, fill_value: int) -> torch.Tensor:
    padded = np.full(size, fill_value)
    padded[: len(values)] = values
    return to_int32_tensor(padded)


class Packed(NamedTuple):
    tokens: Ints
    lengths: Ints

    @classmethod
    def from_sequences(cls, sentences: Sequence[Sequence[int]]) -> Self:
        tokens = np.fromiter(chain.from_iterable(sentences), np.int64)
        return cls(tokens, np.fromiter(map(len, sentences), np.int64))

    @classmethod
    def from_ranges(cls, buffer: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> Self:
        """Gathers buffer[start : start + length] for each start and length."""
        if len(starts) == 1:  # A slice saves 10 µs of a sentence's latency.
            return cls(buffer[starts.item() :][: lengths.item()], lengths)
        shifts = (starts + lengths - lengths.cumsum()).repeat(lengths)
        return cls(buffer[shifts + np.arange(len(shifts))], lengths)

    def prepend_token(self, token: int) -> Packed:
        starts = compute_offsets(self.lengths)[:-1]
        return Packed(np.insert(self.tokens, starts, token), self.lengths + 1)

    def append_token(self, token: int) -> Packed:
        ends = compute_offsets(self.lengths)[1:]
        return Packed(np.insert(self.tokens, ends, token), self.lengths + 1)


class PaddedLengths(NamedTuple):
    """The padding rows form two more sentences: queries without keys, and keys without queries."""

    queries: Ints
    keys: Ints

    @classmethod
    def from_lengths(cls, lengths: Ints, sentence_count: int, row_count: int) -> Self:
        padded = np.pad(lengths, (0, sentence_count - len(lengths)))
        padding_rows = row_count - lengths.sum()
        return cls(np.append(padded, [padding_rows, 0]), np.append(padded, [0, padding_rows]))
