"""The layout of a draft's slots, which must be identical in training and in decoding."""

import numpy as np

from srcmtm.model.packing import Ints, compute_positions
from srcmtm_kernels.offsets import compute_offsets

EXTRA_SLOTS = 2
_COVERAGE_QUANTILE = 0.995
_SLOTS_PER_TARGET_TOKEN = 1.25, 2.0
"""The minimum leaves slots for blanks. The maximum stops misaligned pairs from slowing drafts."""


def compute_slot_ratio(source_lengths: Ints, target_lengths: Ints) -> float:
    """The smallest multiple of 0.05 at which nearly all targets of a corpus fit their slots."""
    ratio = np.quantile((target_lengths - EXTRA_SLOTS) / source_lengths, _COVERAGE_QUANTILE)
    limits = np.multiply(_SLOTS_PER_TARGET_TOKEN, target_lengths.sum() / source_lengths.sum())
    return float(np.ceil(20 * np.clip(ratio, *limits)) / 20)


def count_slots(source_lengths: Ints, ratio: float, max_length: int) -> Ints:
    """`source_lengths` exclude <LEN>."""
    return np.minimum(np.ceil(ratio * source_lengths).astype(np.int64) + EXTRA_SLOTS, max_length)


def map_slots_to_source_rows(source_lengths: Ints, slot_counts: Ints) -> Ints:
    """For each slot, the encoder row at the proportional position. Sources begin with <LEN>."""
    first_rows = compute_offsets(source_lengths + 1)[:-1] + 1
    centers = (2 * compute_positions(slot_counts) + 1) * source_lengths.repeat(slot_counts)
    return first_rows.repeat(slot_counts) + centers // (2 * slot_counts).repeat(slot_counts)
