"""Collapsing and editing in Triton: one warp per draft."""

import triton
import triton.language as tl

from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.edit import MAX_DELETION_LENGTH, CollapseParams, DraftState, EditParams
from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs

_BLOCK = tl.constexpr(64)
_MAX_DELETION_LENGTH = tl.constexpr(MAX_DELETION_LENGTH)


@triton.jit
def _copy_range(source: tl.tensor, target: tl.tensor, count: int) -> None:
    for block_start in range(0, count, _BLOCK):
        pos = block_start + tl.arange(0, _BLOCK)
        tl.store(target + pos, tl.load(source + pos, pos < count), pos < count)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["mask_id", "blank_id", "boundary_id"])
def collapse_slots_kernel(
    candidates: tl.tuple,
    state: tl.tuple,
    bounds: tl.tensor,
    best_tokens: tl.tensor,
    mask_id: int,
    blank_id: int,
    boundary_id: int,
    CAN_EXTEND: tl.constexpr,
) -> None:
    tokens, offsets, starts, ends = candidates
    constrained, max_lengths, reviews_left, _, scratch = state
    wait_for_inputs()
    pid = tl.program_id(0)
    offset = tl.load(offsets + pid)
    slot_count = tl.load(ends + pid)
    reviews = tl.load(reviews_left + pid)
    if slot_count <= tl.load(starts + pid):
        return
    best, slots = best_tokens + tl.load(bounds + 5 * pid), scratch + offset
    is_end_constrained = tl.load(constrained + offset + slot_count)
    _copy_range(tokens + offset, slots, slot_count)
    length = tl.zeros([], tl.int32)
    for block_start in range(0, slot_count, _BLOCK):
        pos = block_start + tl.arange(0, _BLOCK)
        slot = tl.load(slots + pos, pos < slot_count, other=mask_id)
        has_left = (pos > 0) & (pos < slot_count)
        predicted = tl.load(best + pos, pos < slot_count, other=blank_id)
        symbols = tl.where(slot != mask_id, slot, predicted)
        left = tl.load(slots + pos - 1, has_left, other=mask_id)
        left = tl.where(left != mask_id, left, tl.load(best + pos - 1, has_left, other=blank_id))
        right = tl.load(slots + pos + 1, pos + 1 < slot_count, other=mask_id)
        is_new = (symbols != blank_id) & (symbols != left) & (symbols != right)
        is_kept = (slot != mask_id) | is_new
        rows = offset + length + tl.cumsum(is_kept.to(tl.int32), 0)
        tl.store(tokens + rows, symbols, is_kept)
        tl.store(constrained + rows, (slot != mask_id).to(tl.int32), is_kept)
        length += tl.sum(is_kept.to(tl.int32))
    if CAN_EXTEND:
        reviews = tl.where(length == slot_count, tl.load(max_lengths + pid) + 1, reviews)
    tl.store(tokens + offset, boundary_id)
    tl.store(tokens + offset + length + 1, boundary_id)
    tl.store(constrained + offset + length + 1, is_end_constrained)
    tl.store(reviews_left + pid, reviews)
    tl.store(ends + pid, length + 1)
    tl.store(starts + pid, tl.where(reviews > 0, 0, length + 1))


@triton.jit(do_not_specialize=["boundary_id"])
def edit_drafts_kernel(
    candidates: tl.tuple,
    state: tl.tuple,
    predictions: tl.tuple,
    boundary_id: int,
    margin: float,
    later_log_prob: float,
    replace_below: float,
    CAN_EXTEND: tl.constexpr,
) -> None:
    tokens, offsets, starts, ends = candidates
    constrained, max_lengths, reviews_left, reviews_done, scratch = state
    bounds, _, best_tokens, log_probs, next_log_probs, keep_logits = predictions
    wait_for_inputs()
    pid = tl.program_id(0)
    offset = tl.load(offsets + pid)
    start = tl.load(starts + pid)
    end = tl.load(ends + pid)
    if end <= start:
        return
    max_length, base_row = tl.load(max_lengths + pid), tl.load(bounds + 5 * pid) - start
    reviews, done = tl.load(reviews_left + pid), tl.load(reviews_done + pid)

    # The old draft, as 2 * token + constrained, because the new one overwrites it.
    old, last_constrained = scratch + offset, tl.zeros([], tl.int32)
    for block_start in range(start + 1, end + 1, _BLOCK):
        pos = block_start + tl.arange(0, _BLOCK)
        flags = tl.load(constrained + offset + pos, pos <= end, other=0)
        tl.store(old + pos, 2 * tl.load(tokens + offset + pos, pos <= end) + flags, pos <= end)
        positions = tl.where((flags > 0) & (pos < end), pos, 0)
        last_constrained = tl.maximum(last_constrained, tl.max(positions))
    tl.debug_barrier()

    length, first_edit, last_edit, resume_index = start, 0 * start, 0 * start - 1, 0 * start
    for i in range(start + 1, end + 1):
        current, review_row = tl.load(old + i), base_row + i - 1
        best, best_log_prob = tl.load(best_tokens + review_row), tl.load(log_probs + review_row)
        is_rejected = tl.load(next_log_probs + review_row) < best_log_prob - margin
        is_kept = (tl.load(keep_logits + review_row + 1, i < end, other=0.0) < replace_below) == 0
        match, can_delete = 0 * start, current % 2 == 0
        for distance in tl.static_range(1, _MAX_DELETION_LENGTH + 1):
            lookahead = tl.load(old + i + distance, i + distance <= end, other=2 * best + 3)
            is_match = can_delete & (match == 0) & (lookahead // 2 == best)
            match = tl.where(is_match, i + distance, match)
            can_delete = can_delete & (lookahead % 2 == 0)
        predicts_end = best == boundary_id
        match = tl.where(predicts_end & (first_edit == 0) & (last_constrained < i), end, match)
        can_insert, is_live = length + end - i < max_length, i >= resume_index
        is_possible = tl.where(predicts_end, (match > 0) & (length > 0), can_insert | (i < end))
        is_trusted = (first_edit == 0) | ((best_log_prob > later_log_prob) & (last_edit != i - 1))
        is_rejected = is_rejected & (current % 2 == 0) & (current // 2 != best)
        is_edited = is_live & is_rejected & is_trusted & is_possible
        is_deletion = is_edited & (match > 0)
        is_insertion = is_edited & (match == 0) & ((i == end) | (can_insert & is_kept))
        token = tl.where(is_edited, tl.load(old + match, is_deletion, other=2 * best), current)
        tl.store(tokens + offset + length + 1, token // 2, is_live)
        tl.store(constrained + offset + length + 1, token % 2, is_live)
        tl.store(tokens + offset + length + 2, current // 2, is_insertion)
        tl.store(constrained + offset + length + 2, 0, is_insertion)
        first_edit = tl.where(is_edited & (first_edit == 0), length + 1, first_edit)
        last_edit = tl.where(is_edited, tl.maximum(match, i), last_edit)
        resume_index = tl.where(is_deletion, match + 1, resume_index)
        length += is_live.to(tl.int32) + is_insertion.to(tl.int32)
        if CAN_EXTEND:
            reviews += (is_insertion & (i == end)).to(tl.int32)
    tl.store(reviews_done + pid, done + 1)
    tl.store(reviews_left + pid, reviews - 1)
    tl.store(ends + pid, length)
    tl.store(starts + pid, tl.where((first_edit > 0) & (reviews > 1), first_edit, length))


def collapse_slots(
    candidates: Candidates, state: DraftState, predictions: Predictions, params: CollapseParams
) -> None:
    collapse_slots_kernel[(len(candidates.offsets),)](
        candidates[:4],
        tuple(state),
        predictions.bounds,
        predictions.tokens,
        *params,
        **get_overlap_options(1, candidates.tokens),
    )


def edit_drafts(
    candidates: Candidates, state: DraftState, predictions: Predictions, params: EditParams
) -> None:
    thresholds = map(float, (params.margin, params.later_log_prob, params.replace_below))
    edit_drafts_kernel[(len(candidates.offsets),)](
        candidates[:4],
        tuple(state),
        tuple(predictions),
        params.boundary_id,
        *thresholds,
        params.can_extend,
        **get_overlap_options(1, candidates.tokens),
    )
