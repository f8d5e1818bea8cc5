"""Estimating how many micro-batches an update needs to fit in memory."""

import math
import os

import torch

from srcmtm.model.config import ModelConfig
from srcmtm.runtime.cuda.capture import free_unused_memory

_ACTIVATION_FRACTION = 0.6
"""The remaining memory is for logits, temporary gradients, dev decoding and fragmentation."""
_MAX_CPU_TOKENS = 2048
"""Larger micro-batches exceed the CPU cache, and are slower."""


def get_available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free_unused_memory()  # The driver counts the cache of torch's allocator as used.
        return torch.cuda.mem_get_info(device)[0]
    # Total memory, since free memory varies and a resumed run must split its updates identically.
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def estimate_token_bytes(config: ModelConfig, dtype: torch.dtype, source_ratio: float) -> float:
    """Returns the activation bytes that a mixed pass retains per target token."""
    inner = config.feed_forward * (1 if config.activation == "relu" else 2)
    encoder = config.encoder_layers * (8 * config.width + inner)
    memory = config.decoder_layers * 6 * config.width  # Keys and values: leaves, copies, gradients.
    decoder = config.decoder_layers * (12 * config.width + inner)
    # The activations of two micro-batches are live at once.
    return 2 * dtype.itemsize * (source_ratio * (encoder + memory) + decoder)


def count_micro_batches(token_count: float, token_bytes: float, device: torch.device) -> int:
    capacity = _ACTIVATION_FRACTION * get_available_bytes(device) / token_bytes
    if device.type == "cpu":
        capacity = min(capacity, _MAX_CPU_TOKENS)
    return math.ceil(token_count / max(capacity, 1))
