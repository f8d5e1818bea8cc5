"""select_rows in Triton: one program per candidate, and one more for the padding."""

import triton
import triton.language as tl

from srcmtm_kernels.candidates import Candidates
from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs
from srcmtm_kernels.select_rows import RowSelection, SelectParams

_BLOCK, _FILL_BLOCK = tl.constexpr(128), tl.constexpr(512)
_CANDIDATE_BLOCK = tl.constexpr(512)


@triton.jit
def _sum_preceding(
    candidate: int, starts: tl.tensor, ends: tl.tensor, masked_counts: tl.tensor
) -> tuple[int, ...]:
    """The total row, key and mask counts of the candidates before `candidate`."""
    rows = tl.zeros([_CANDIDATE_BLOCK], tl.int32)
    keys = tl.zeros([_CANDIDATE_BLOCK], tl.int32)
    masked = tl.zeros([_CANDIDATE_BLOCK], tl.int32)
    for block_start in range(0, candidate, _CANDIDATE_BLOCK):
        indices = block_start + tl.arange(0, _CANDIDATE_BLOCK)
        end = tl.load(ends + indices, indices < candidate, other=0)
        count = tl.maximum(end - tl.load(starts + indices, indices < candidate, other=0), 0)
        rows += count
        keys += tl.where(count > 0, end, 0)
        if masked_counts is not None:
            masked += tl.where(
                count > 0, tl.load(masked_counts + indices, indices < candidate, other=0), 0
            )
    return tl.sum(rows), tl.sum(keys), tl.sum(masked)


@triton.jit
def _store_bounds(
    layout: tl.tuple, tile: int, begin: int, end: int, key_begin: int, key_end: int, causal: int
) -> None:
    """A negative `tile` stores no tile."""
    field, candidate = tl.arange(0, 8), tl.program_id(0)
    keys = tl.where(field == 2, key_begin, tl.where(field == 3, key_end, causal))
    bounds = tl.where(field == 0, begin, tl.where(field == 1, end, keys))
    tl.store(layout[0] + 5 * candidate + field, bounds, field < 5)
    tl.store(layout[1] + 4 * tile + field, bounds, field < tl.where(tile < 0, 0, 4))


@triton.jit
def _store_spans(
    spans: tl.tensor, rows: tl.tensor, begin: int, end: int, is_valid: tl.tensor
) -> None:
    tl.store(spans + 2 * rows, begin + 0 * rows, is_valid)
    tl.store(spans + 2 * rows + 1, end + 0 * rows, is_valid)


@triton.jit
def _fill_range(column: tl.tensor, begin: int, end: int, value: int) -> None:
    for block_start in range(begin, end, _FILL_BLOCK):
        rows = block_start + tl.arange(0, _FILL_BLOCK)
        tl.store(column + rows, value + 0 * rows, rows < end)


@triton.jit(do_not_specialize=["count", "buffer_size", "capacity", "mask_id", "padding_row"])
def select_rows_kernel(
    tokens: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    sources: tl.tensor,
    source_offsets: tl.tensor,
    parent_rows: tl.tensor,
    masked_counts: tl.tensor,
    out_tokens: tl.tensor,
    next_tokens: tl.tensor,
    positions: tl.tensor,
    buffer_rows: tl.tensor,
    cache_rows: tl.tensor,
    masked_rows: tl.tensor,
    masked_buffer_rows: tl.tensor,
    self_layout: tl.tuple,
    source_layout: tl.tuple,
    masked_layout: tl.tuple,
    count: int,
    buffer_size: int,
    capacity: int,
    mask_id: int,
    padding_row: int,
    CAUSAL: tl.constexpr,
    KEYS_IN_CACHE: tl.constexpr,
    SINGLE_ROW: tl.constexpr,
) -> None:
    wait_for_inputs()
    candidate = tl.program_id(0)
    row, key, masked = _sum_preceding(candidate, starts, ends, masked_counts)
    if candidate == count:
        _fill_range(out_tokens, row, capacity, 0)
        _fill_range(next_tokens, row, capacity, 0)
        _fill_range(positions, row, capacity, 0)
        _fill_range(buffer_rows, row, capacity, padding_row)
        if masked_counts is not None:
            _fill_range(masked_rows, masked, capacity, 0)
            _fill_range(masked_buffer_rows, masked, capacity, padding_row)
        if SINGLE_ROW:
            _fill_range(self_layout[1], 4 * row, 4 * capacity, 0)
            _fill_range(source_layout[1], 4 * row, 4 * capacity, 0)
            _fill_range(masked_layout[1], 4 * row, 4 * capacity, 0)
        return

    offset = tl.load(offsets + candidate)
    start = tl.load(starts + candidate)
    end = tl.load(ends + candidate)
    active_count = tl.maximum(end - start, 0)
    end = tl.where(active_count > 0, end, 0)
    if KEYS_IN_CACHE:
        key = offset
    source_bounds = source_offsets + tl.load(sources + candidate)
    source_begin = tl.load(source_bounds)
    source_end = tl.where(active_count > 0, tl.load(source_bounds + 1), source_begin)
    masked_end = masked
    for block_start in range(start, end, _BLOCK):
        pos = block_start + tl.arange(0, _BLOCK)
        rows, is_valid = row + pos - start, pos < end
        token_ids = tl.load(tokens + offset + pos, is_valid, other=0)
        next_rows = tl.minimum(offset + pos + 1, buffer_size - 1)
        next_ids = tl.load(tokens + next_rows, is_valid, other=0)
        tl.store(out_tokens + rows, token_ids, is_valid)
        tl.store(next_tokens + rows, next_ids, is_valid)
        tl.store(positions + rows, pos, is_valid)
        tl.store(buffer_rows + rows, offset + pos, is_valid)
        _store_spans(self_layout[2], rows, key, key + (pos + 1 if CAUSAL else end), is_valid)
        _store_spans(source_layout[2], rows, source_begin, source_end, is_valid)
        if masked_counts is not None:
            is_mask = is_valid & (token_ids == mask_id)
            mask_indices = masked_end + tl.cumsum(is_mask.to(tl.int32), 0) - 1
            tl.store(masked_rows + mask_indices, rows, is_mask)
            tl.store(masked_buffer_rows + mask_indices, offset + pos, is_mask)
            _store_spans(masked_layout[2], mask_indices, source_begin, source_end, is_mask)
            masked_end += tl.sum(is_mask.to(tl.int32))
    causal_flag = end - active_count + 1 if CAUSAL else 0
    tile = tl.where(active_count > 0, row, -1) if SINGLE_ROW else candidate
    _store_bounds(self_layout, tile, row, row + active_count, key, key + end, causal_flag)
    _store_bounds(source_layout, tile, row, row + active_count, source_begin, source_end, 0)
    _store_bounds(masked_layout, tile, masked, masked_end, source_begin, source_end, 0)
    if parent_rows is not None:
        ancestor = offset + end - 1
        for distance in range(end):
            tl.store(cache_rows + key + end - 1 - distance, ancestor)
            ancestor = tl.load(parent_rows + ancestor)


def select_rows(candidates: Candidates, params: SelectParams, out: RowSelection) -> None:
    count = len(candidates.offsets)
    select_rows_kernel[(count + (params.padding_row >= 0),)](
        *candidates,
        *out[:-3],
        *(layout[:3] for layout in (out.layout, out.source_layout, out.masked_source_layout)),
        count,
        len(candidates.tokens),
        len(out.tokens),
        params.mask_id,
        params.padding_row,
        params.causal,
        params.cached and candidates.parent_rows is None,
        params.single_row,
        **get_overlap_options(4, candidates.tokens),
    )
