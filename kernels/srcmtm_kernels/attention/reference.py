"""Attention in plain PyTorch: pad, attend, repack."""

import torch
from torch import Tensor

from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.small_linear import LinearArgs
from srcmtm_kernels.small_linear.reference import small_linear


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    head_count: int,
    position_bias: Tensor | None = None,
) -> Tensor:
    query_begin, query_end, key_begin, key_end, causal = layout.sentences.long().unbind(1)
    query_rows, is_valid_query = _pad_rows(query_begin, query_end)
    key_rows, is_valid_key = _pad_rows(key_begin, key_end)

    def split_heads(packed: Tensor, rows: Tensor) -> Tensor:  # [sentences, heads, length, head_dim]
        return packed[rows].unflatten(2, (head_count, -1)).transpose(1, 2)

    scores = split_heads(query, query_rows) @ split_heads(key, key_rows).mT
    scores = scores * (query.shape[1] // head_count) ** -0.5
    queries, keys = (torch.arange(size, device=query.device) for size in scores.shape[2:])
    if position_bias is not None:
        bias = position_bias.detach().view(head_count, -1).to(scores.dtype)
        limit, cached_counts = bias.shape[1] // 2, (causal - 1).clamp(min=0)
        distances = keys - queries[:, None] - cached_counts[:, None, None]
        scores = scores + bias[:, distances.clamp(-limit, limit) + limit].transpose(0, 1)
    is_future = (keys - queries[:, None] >= causal[:, None, None]) & (causal > 0)[:, None, None]
    is_masked = (~is_valid_key[:, None, :] | is_future)[:, None]
    weights = scores.masked_fill(is_masked, torch.finfo(scores.dtype).min).softmax(-1)
    out = weights.masked_fill(is_masked, 0) @ split_heads(value, key_rows)
    return out.transpose(1, 2).flatten(2)[is_valid_query]


def decode(
    query: Tensor,
    projection: LinearArgs | None,
    key: Tensor,
    value: Tensor,
    cache: Tensor | None,
    cache_rows: Tensor | None,
    layout: Layout,
    head_count: int,
    position_bias: Tensor | None,
    out: Tensor,
) -> None:
    """Attention that first computes `query` by `projection`, and appends its keys to `cache`."""
    if projection:
        small_linear(*projection)
    if cache is not None:
        query_begin, query_end, _, key_end, _ = layout.sentences.long().unbind(1)
        shifts = (key_end - query_end).repeat_interleave(query_end - query_begin)
        keys = torch.arange(len(shifts), device=shifts.device) + shifts
        rows = keys if cache_rows is None else cache_rows[keys]
        cache[rows] = torch.cat([key, value], 1)[: len(rows)]
        key, value = (cache if cache_rows is None else cache[cache_rows[: key_end.max()]]).chunk(
            2, 1
        )
    context = attention(query, key, value, layout, head_count, position_bias)
    out[: len(context)] = context


def _pad_rows(begin: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    rows = begin[:, None] + torch.arange(int((end - begin).max()), device=begin.device)
    is_valid = rows < end[:, None]
    return rows * is_valid, is_valid
