"""The counter-based random numbers of rng.py, in Triton."""

import triton
import triton.language as tl


@triton.jit
def derive_key(key: tl.tensor, value: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint32) + (value + 1).to(tl.uint32) * 0x9E3779B9
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def to_uniform(key: tl.tensor) -> tl.tensor:
    return (key.to(tl.uint32) >> 8).to(tl.float32) / 16777216.0


@triton.jit
def apply_dropout(
    values: tl.tensor, row_keys: tl.tensor, columns: tl.tensor, site: int, rate: float
) -> tl.tensor:
    site_keys = derive_key(row_keys, tl.zeros_like(row_keys) + site)
    threshold = (tl.cast(rate, tl.float32) * 16777216.0).to(tl.uint32) << 8
    is_kept = derive_key(site_keys[:, None], columns[None, :]) >= threshold
    return tl.where(is_kept, values * (1.0 / (1.0 - rate)), 0.0)
