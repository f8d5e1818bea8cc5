"""Packs the active rows of the candidates for a decoder pass, with their attention layouts."""

from typing import NamedTuple

lazy import torch

from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.candidates import Array, Candidates
from srcmtm_kernels.search_op import run_search_op
from srcmtm_kernels.tracer import Proxy, TracedLayout, Tracer


class SelectParams(NamedTuple):
    causal: bool = False
    cached: bool = False
    """Whether keys and values are in the KV cache. If not, they come from the selected rows."""
    single_row: bool = False
    """The caller guarantees that no candidate has more than one active row.

    Then only the active candidates have attention tiles.
    """
    mask_id: int = -1
    padding_row: int = -1
    """A scratch row that padding may write to. If negative, nothing is padded."""


class RowSelection(NamedTuple):
    """The active rows of the candidates, packed."""

    tokens: Array
    next_tokens: Array
    positions: Array
    buffer_rows: Array
    cache_rows: Array
    """With `Candidates.parent_rows`: the cache row of each of the layout's keys."""
    masked_rows: Array
    """With `Candidates.masked_counts`: the selected rows that hold a mask."""
    masked_buffer_rows: Array
    layout: Layout
    source_layout: Layout
    masked_source_layout: Layout


def select_rows(
    candidates: Candidates, params: SelectParams, source_row_count: int, max_rows: int = 0
) -> RowSelection:
    """With a `padding_row`, no shape depends on a value, and the host does not synchronize.

    Otherwise the result has only the active rows, and the host synchronizes to read their count.
    A positive `max_rows` is the caller's bound on that count, which reduces the padding.
    """
    if is_traced := isinstance(candidates.tokens, Proxy):
        selection = _create_proxies(candidates.tokens.tracer, params)
    else:
        selection = _allocate_selection(candidates, params, source_row_count, max_rows)
    run_search_op("select_rows", "select_rows", candidates, params, selection)
    if is_traced or params.padding_row >= 0:
        return selection
    return _trim_selection(selection, candidates, params)


def _allocate_selection(
    candidates: Candidates, params: SelectParams, source_row_count: int, max_rows: int = 0
) -> RowSelection:
    tokens, count = candidates.tokens, len(candidates.offsets)
    row_count = max_rows or (count if params.single_row else len(tokens))
    shapes = (count, 5), (row_count if params.single_row else count, 4), (row_count, 2)
    sizes = *[row_count] * 4, len(tokens), row_count, row_count
    key_counts = len(tokens) if params.cached else row_count, source_row_count, source_row_count
    layouts = [Layout._make([*map(tokens.new_empty, shapes), keys]) for keys in key_counts]
    return RowSelection._make([*map(tokens.new_empty, sizes), *layouts])


def _trim_selection(
    selection: RowSelection, candidates: Candidates, params: SelectParams
) -> RowSelection:
    layout, source_layout, masked_layout = selection[-3:]
    last_bounds = torch.stack([layout.sentences[-1], masked_layout.sentences[-1]])
    (_, row_count, _, key_count, _), (_, masked_count, *_) = last_bounds.tolist()
    if params.cached and candidates.parent_rows is None:
        key_count = layout.key_count
    sizes = *[row_count] * 4, key_count, masked_count, masked_count

    def trim_layout(layout: Layout, query_count: int) -> Layout:
        tiles = layout.tiles[:row_count] if params.single_row else layout.tiles
        return layout._replace(tiles=tiles, spans=layout.spans[:query_count])

    return RowSelection._make(
        [
            *(column[:size] for column, size in zip(selection, sizes, strict=False)),
            trim_layout(layout, row_count)._replace(key_count=key_count),
            trim_layout(source_layout, row_count),
            trim_layout(masked_layout, masked_count),
        ]
    )


def _create_proxies(tracer: Tracer, params: SelectParams) -> RowSelection:
    row_kind = "candidates" if params.single_row else "buffer_rows"
    layout, _, masked_layout = layouts = [tracer.create_layout() for _ in range(3)]
    columns = [
        *(tracer.create_index(row_kind, layout) for _ in range(4)),
        tracer.create_index("buffer_rows", layout, is_keys=True),
        *(tracer.create_index(row_kind, masked_layout) for _ in range(2)),
    ]
    return RowSelection._make([*columns, *map(TracedLayout, layouts)])
