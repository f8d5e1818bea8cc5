"""Counter-based random numbers: each is a pure function of a key, with no generator state.

So a token gets the same number in the backward pass, in any split into micro-batches, on any rank
and in a resumed run. This file is the specification for csrc/cpu/random.h and gpu_rng.py.
"""

from typing import Any, NamedTuple

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.candidates import Array

RESOLUTION = 1 << 24
_LOW_32_BITS = 0xFFFFFFFF


def derive_key(key: Any, value: Any) -> Any:
    """A new 32-bit key, by MurmurHash3's finalizer. Accepts ints, and int64 arrays or tensors."""
    bits = (key + (value + 1) * 0x9E3779B9) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return bits ^ (bits >> 16)


def to_uniform(key: Tensor) -> Tensor:
    """Maps each key to a float in [0, 1)."""
    return ((key.long() & _LOW_32_BITS) >> 8).float() / RESOLUTION


class Dropout(NamedTuple):
    rate: float
    keys: Array
    """One int32 per row."""
    site: int
    """Distinguishes the dropout layers of a model, which all receive the same `keys`."""

    def compute_keep_mask(self, width: int) -> Tensor:
        columns = torch.arange(width, device=self.keys.device)
        samples = derive_key(derive_key(self.keys.long(), self.site)[:, None], columns) >> 8
        # The kernels receive the rate as a float32.
        return samples >= int(torch.tensor(self.rate, dtype=torch.float32) * RESOLUTION)
