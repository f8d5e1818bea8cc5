"""Appending to the KV cache. On a GPU, the attention kernel does it."""

from typing import NamedTuple

from srcmtm_kernels.backend import is_gpu
from srcmtm_kernels.candidates import Array
from srcmtm_kernels.gather_rows import gather_rows


class CacheUpdate(NamedTuple):
    """`new` has the keys and values of the queries, which are the last keys of their sentences."""

    buffer: Array
    new_rows: Array
    key_rows: Array | None
    """The buffer row of each of the layout's keys. None if key i is at row i."""
    new: Array

    def write_and_gather(self) -> Array:
        self.buffer[self.new_rows] = self.new
        return self.buffer if self.key_rows is None else gather_rows(self.buffer, self.key_rows)


def update_kv_cache(buffer: Array, new_rows: Array, key_rows: Array | None, new: Array) -> Array:
    """Returns the `key_value` argument of `attention`, for all tokens so far."""
    update = CacheUpdate(buffer, new_rows, key_rows, new)
    return update if is_gpu(new) else update.write_and_gather()
