"""select_rows in plain PyTorch."""

import torch
from torch import Tensor

from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.candidates import Candidates
from srcmtm_kernels.select_rows import RowSelection, SelectParams


def select_rows(candidates: Candidates, params: SelectParams, out: RowSelection) -> None:
    tokens, offsets, starts, ends, sources, source_offsets, parent_rows, masked_counts = candidates
    counts = (ends - starts).clamp(min=0)
    key_counts = ends * (counts > 0)
    candidate_ids = torch.repeat_interleave(counts)
    packed_rows = torch.arange(len(candidate_ids), device=candidate_ids.device)
    positions = starts[candidate_ids] + packed_rows - _compute_begins(counts)[candidate_ids]
    buffer_rows = offsets[candidate_ids] + positions
    is_masked = (tokens[buffer_rows] == params.mask_id) & (masked_counts is not None)
    _write_padded(out.tokens, tokens[buffer_rows])
    _write_padded(out.next_tokens, tokens[(buffer_rows + 1).clamp(max=len(tokens) - 1)])
    _write_padded(out.positions, positions)
    _write_padded(out.buffer_rows, buffer_rows, params.padding_row)
    _write_padded(out.masked_rows, is_masked.nonzero()[:, 0])
    _write_padded(out.masked_buffer_rows, buffer_rows[is_masked], params.padding_row)

    key_begins = offsets if params.cached and parent_rows is None else _compute_begins(key_counts)
    has_tile = counts > 0 if params.single_row else slice(None)
    _write_layout(out.layout, has_tile, counts, key_begins, key_counts, params.causal)
    source_begins = source_offsets[sources]
    source_counts = (source_offsets[sources + 1] - source_begins) * (counts > 0)
    _write_layout(out.source_layout, has_tile, counts, source_begins, source_counts, False)
    mask_counts = torch.bincount(candidate_ids[is_masked], minlength=len(counts))
    _write_layout(
        out.masked_source_layout, has_tile, mask_counts, source_begins, source_counts, False
    )

    out.cache_rows.zero_()
    if parent_rows is not None:
        rows = offsets + key_counts - 1
        for distance in range(1, int(key_counts.max()) + 1):
            has_key = key_counts >= distance
            out.cache_rows[(key_begins + key_counts - distance)[has_key]] = rows[has_key]
            rows = parent_rows[rows]


def _compute_begins(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _write_padded(column: Tensor, values: Tensor, padding: int = 0) -> None:
    column.fill_(padding)[: len(values)] = values


def _write_layout(
    layout: Layout,
    has_tile: Tensor | slice,
    counts: Tensor,
    key_begins: Tensor,
    key_counts: Tensor,
    causal: bool,
) -> None:
    """A tile is one candidate. Under the causal mask, its last query sees its last key."""
    ends, key_ends = counts.cumsum(0), key_begins + key_counts
    layout.sentences[:, :4] = torch.stack([ends - counts, ends, key_begins, key_ends], 1)
    _write_padded(layout.tiles, layout.sentences[has_tile, :4])
    layout.sentences[:, 4] = causal * (key_counts - counts + 1)
    candidate_ids = torch.repeat_interleave(counts)
    rows_after = ends[candidate_ids] - 1 - torch.arange(len(candidate_ids), device=ends.device)
    span_ends = key_ends[candidate_ids] - rows_after * causal
    _write_padded(layout.spans, torch.stack([key_begins[candidate_ids], span_ends], 1))
