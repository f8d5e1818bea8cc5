"""The memory layout of a packed batch: which query rows attend to which key rows."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.offsets import compute_offsets

TILE_SIZE = 64
type _Indices = Tensor  # An alias, because a NamedTuple evaluates its annotations at import.


class Layout(NamedTuple):
    """Sentence i's queries attend to sentence i's keys. A query without keys outputs zeros."""

    sentences: _Indices
    """[sentences, 5]: query begin and end, key begin and end, and the causal flag.

    The flag is 0, or the count of keys that the first query sees: 1, or more with a KV cache.
    """
    tiles: _Indices
    """[tiles, 4]: the same bounds for consecutive sentences that fit a tile, or for a long one."""
    spans: _Indices
    """[query rows, 2]: the range of keys that each query sees, which is the mask within a tile."""
    key_count: int

    @classmethod
    def from_lengths(
        cls, query_lengths: ArrayLike, key_lengths: ArrayLike, causal: ArrayLike = False
    ) -> Self:
        queries, keys = compute_offsets(query_lengths), compute_offsets(key_lengths)
        flags = np.broadcast_to(causal, len(queries) - 1)
        sentence_ids = np.repeat(np.arange(len(flags)), np.diff(queries))
        begins, ends = keys[sentence_ids], keys[sentence_ids + 1]
        causal_ends = begins + np.arange(len(sentence_ids)) - queries[sentence_ids] + 1
        ends = np.where(flags[sentence_ids], np.minimum(causal_ends, ends), ends)
        splits = _find_tile_splits(queries, keys)
        tile_queries, tile_keys = queries[splits], keys[splits]
        return cls(
            _stack_columns(queries[:-1], queries[1:], keys[:-1], keys[1:], flags),
            _stack_columns(tile_queries[:-1], tile_queries[1:], tile_keys[:-1], tile_keys[1:]),
            _stack_columns(begins, ends),
            int(keys[-1]),
        )

    def pad_tiles(self, count: int) -> Self:
        """Appends empty tiles up to `count`, for a launch with a fixed grid."""
        padding = self.tiles.new_zeros((count - len(self.tiles), 4))
        return self._replace(tiles=torch.cat([self.tiles, padding]))

    def to(self, device: torch.device | str) -> Layout:
        sentences, tiles, spans = (tensor.to(device, non_blocking=True) for tensor in self[:3])
        return Layout(sentences, tiles, spans, self.key_count)


def split_qkv(query: Tensor, key_value: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, keys and values in the arguments of `attention`."""
    query, key, value = query.chunk(3, 1) if key_value is None else (query, *key_value.chunk(2, 1))
    return query, key, value


def _find_tile_splits(queries: NDArray[np.int64], keys: NDArray[np.int64]) -> NDArray[np.int64]:
    """The index of each tile's first sentence, followed by the sentence count."""
    overflows = [np.searchsorted(side, side + TILE_SIZE, side="right") for side in (queries, keys)]
    tile_ends = (np.minimum(*overflows) - 1).tolist()
    splits = [0]
    while splits[-1] < len(queries) - 1:
        splits.append(max(tile_ends[splits[-1]], splits[-1] + 1))
    return np.array(splits)


def _stack_columns(*columns: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(np.stack(columns, axis=1).astype(np.int32))
