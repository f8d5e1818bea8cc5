"""Dual-mask attention in Triton. A program processes one head of one tile.

A tile holds several whole sentences under a block-diagonal mask, or one long sentence. Either
way no other program touches its rows, so the backward needs no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.attention.layout import TILE_SIZE, Layout
from srcmtm_kernels.gpu_launch import get_launch_options
from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs
from srcmtm_kernels.small_linear import LinearArgs
from srcmtm_kernels.small_linear.gpu import (
    get_block_k,
    load_parameters,
    pack_operands,
    project_rows,
)

_LOG2_E = tl.constexpr(1.4426950408889634)
_MAX_SPLIT_ROWS = 512


@triton.jit
def _load_block(
    base: tl.tensor, rows: tl.tensor, end: int, stride: int, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    pointers = base + rows.to(tl.int64)[:, None] * stride + tl.arange(0, HEAD_DIM)[None, :]
    return tl.load(pointers, (rows < end)[:, None], other=0.0)


@triton.jit
def _store_block(base: tl.tensor, rows: tl.tensor, end: int, stride: int, block: tl.tensor) -> None:
    pointers = base + rows.to(tl.int64)[:, None] * stride + tl.arange(0, block.shape[1])[None, :]
    tl.store(pointers, block.to(base.dtype.element_ty), (rows < end)[:, None])


@triton.jit
def _write_block(
    base: tl.tensor,
    rows: tl.tensor,
    end: int,
    stride: int,
    block: tl.tensor,
    ACCUMULATE: tl.constexpr,
) -> None:
    if ACCUMULATE:
        block += _load_block(base, rows, end, stride, block.shape[1])
    _store_block(base, rows, end, stride, block)


@triton.jit
def _matmul(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    # Triton's default would round float32 to tf32.
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _locate_tile(tiles: tl.tensor, NUM_HEADS: tl.constexpr) -> tuple[int, int, int, int, int]:
    """This program's head, and its tile's bounds.

    A tile's heads have adjacent program ids, as in memory. The last tiles start first: they hold
    the padding, which is slow, and the rows that the previous kernel left in the L2 cache.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = tiles + 4 * (program // NUM_HEADS)
    return (
        program % NUM_HEADS,
        tl.load(tile),
        tl.load(tile + 1),
        tl.load(tile + 2),
        tl.load(tile + 3),
    )


@triton.jit
def _compute_scores(
    q: tl.tensor, k: tl.tensor, mask_args: tl.tuple, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Base-2 logits with the position bias, and -inf outside each query's span."""
    spans, position_bias, max_distance, head, end, key_end = mask_args
    span_begin = tl.load(spans + 2 * rows, rows < end, other=0)
    span_end = tl.load(spans + 2 * rows + 1, rows < end, other=0)
    visible = (keys[None, :] >= span_begin[:, None]) & (keys[None, :] < span_end[:, None])
    scores = _matmul(q, tl.trans(k)) * (_LOG2_E * q.shape[1] ** -0.5)
    if position_bias is not None:  # In self-attention, the last query is the last key.
        distances = keys[None, :] - (rows + key_end - end)[:, None]
        distances = tl.minimum(tl.maximum(distances, -max_distance), max_distance)
        center = position_bias + head * (2 * max_distance + 1) + max_distance
        scores += _LOG2_E * tl.load(center + distances)
    return tl.where(visible, scores, -float("inf"))


@triton.jit
def _start_softmax(BLOCK_M: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """An online softmax's output, maximum and sum. A finite maximum avoids NaN without keys."""
    maximum, total = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    return tl.zeros([BLOCK_M, HEAD_DIM], tl.float32), maximum, total


@triton.jit
def _update_softmax(
    o: tl.tensor, maximum: tl.tensor, total: tl.tensor, scores: tl.tensor, v: tl.tensor
) -> tl.tuple:
    new_maximum = tl.maximum(maximum, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_maximum[:, None]), tl.exp2(maximum - new_maximum)
    o = o * rescale[:, None] + _matmul(weights, v)
    return o, new_maximum, total * rescale + tl.sum(weights, 1)


@triton.jit
def _compute_softmax(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Unscaled weights, and each row's scale. A query that sees no key gets zeros."""
    weights = tl.exp2(scores - tl.maximum(tl.max(scores, 1), -1e30)[:, None])
    return weights, (1.0 / tl.maximum(tl.sum(weights, 1), 1.0))[:, None]


@triton.jit
def attention_forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    position_bias: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    query_stride: int,
    key_stride: int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, query_begin, query_end, key_begin, key_end = _locate_tile(tiles, NUM_HEADS)
    if query_begin == query_end:
        return
    column = head * HEAD_DIM
    mask_args = spans, position_bias, MAX_DISTANCE, head, query_end, key_end
    if (query_end - query_begin <= BLOCK) & (key_end - key_begin <= BLOCK):
        # Fast path: all three loads are in flight at once.
        tile_rows, tile_keys = query_begin + tl.arange(0, BLOCK), key_begin + tl.arange(0, BLOCK)
        tile_q = _load_block(query + column, tile_rows, query_end, query_stride, HEAD_DIM)
        tile_k = _load_block(key + column, tile_keys, key_end, key_stride, HEAD_DIM)
        tile_v = _load_block(value + column, tile_keys, key_end, key_stride, HEAD_DIM)
        p, scale = _compute_softmax(
            _compute_scores(tile_q, tile_k, mask_args, tile_rows, tile_keys)
        )
        _store_block(
            out + column, tile_rows, query_end, NUM_HEADS * HEAD_DIM, _matmul(p, tile_v) * scale
        )
        return

    # A long sentence saves each row's log-sum-exp for its backward.
    for first_row in range(query_begin, query_end, BLOCK):
        rows = first_row + tl.arange(0, BLOCK)
        q = _load_block(query + column, rows, query_end, query_stride, HEAD_DIM)
        o, running_max, total = _start_softmax(BLOCK, HEAD_DIM)
        for first_key in range(key_begin, key_end, BLOCK):
            keys = first_key + tl.arange(0, BLOCK)
            k = _load_block(key + column, keys, key_end, key_stride, HEAD_DIM)
            v = _load_block(value + column, keys, key_end, key_stride, HEAD_DIM)
            scores = _compute_scores(q, k, mask_args, rows, keys)
            o, running_max, total = _update_softmax(o, running_max, total, scores, v)
        total = tl.where(total == 0, 1.0, total)
        _store_block(
            out + column, rows, query_end, NUM_HEADS * HEAD_DIM, o * (1.0 / total)[:, None]
        )
        tl.store(log_sums + rows * NUM_HEADS + head, running_max + tl.log2(total), rows < query_end)


@triton.jit
def attention_decode_kernel(
    query: tl.tensor,
    projection: tl.tuple,
    key: tl.tensor,
    value: tl.tensor,
    cache: tl.tensor,
    cache_rows: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    position_bias: tl.tensor,
    out: tl.tensor,
    query_stride: int,
    key_stride: int,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = NUM_HEADS * HEAD_DIM
    if projection[0] is None:
        wait_for_inputs()
    head, query_begin, query_end, key_begin, key_end = _locate_tile(tiles, NUM_HEADS)
    column, columns = head * HEAD_DIM, head * HEAD_DIM + tl.arange(0, HEAD_DIM)
    begin = query_begin + tl.program_id(1) * BLOCK_M
    if projection[0] is not None:
        # The previous kernel computes the projection's input, so `tiles` were written before it.
        if begin >= query_end:
            wait_for_inputs()
            return
        parameters = load_parameters(projection, column, WIDTH, WIDTH, HEAD_DIM, BLOCK_K, 1)
        wait_for_inputs()
    mask_args = spans, position_bias, MAX_DISTANCE, head, query_end, key_end
    for first_row in range(begin, query_end, tl.num_programs(1) * BLOCK_M):
        rows = first_row + tl.arange(0, BLOCK_M)
        if projection[0] is None:
            q = _load_block(query + column, rows, query_end, query_stride, HEAD_DIM)
        else:
            q = project_rows(
                projection,
                parameters,
                first_row,
                query_end,
                head == 0,
                WIDTH,
                WIDTH,
                BLOCK_M,
                BLOCK_K,
                1,
            ).to(query.dtype.element_ty)
            tl.store(
                query + rows[:, None] * WIDTH + columns[None, :], q, (rows < query_end)[:, None]
            )
        o, running_max, total = _start_softmax(BLOCK_M, HEAD_DIM)
        for first_key in range(key_begin, key_end, BLOCK_N):
            keys = first_key + tl.arange(0, BLOCK_N)
            if cache is None:
                k = _load_block(key + column, keys, key_end, key_stride, HEAD_DIM)
                v = _load_block(value + column, keys, key_end, key_stride, HEAD_DIM)
            else:
                # The last keys belong to the queries. They are read from `key` and `value`, and
                # written to the cache, so no program reads what another one writes.
                is_key, new_rows = (keys < key_end)[:, None], (keys + query_end - key_end)[:, None]
                slots = keys if cache_rows is None else tl.load(cache_rows + keys, keys < key_end)
                cached = cache + slots.to(tl.int64)[:, None] * (2 * WIDTH) + columns[None, :]
                is_new = new_rows >= query_begin
                offsets = new_rows.to(tl.int64) * key_stride + columns[None, :]
                k = tl.load(tl.where(is_new, key + offsets, cached), is_key, other=0.0)
                v = tl.load(tl.where(is_new, value + offsets, cached + WIDTH), is_key, other=0.0)
                is_written = is_key & (new_rows >= first_row) & (new_rows < first_row + BLOCK_M)
                tl.store(cached, k, is_written)
                tl.store(cached + WIDTH, v, is_written)
            scores = _compute_scores(q, k, mask_args, rows, keys)
            o, running_max, total = _update_softmax(o, running_max, total, scores, v)
        scale = 1.0 / tl.maximum(total, 1.0)
        _store_block(out + column, rows, query_end, WIDTH, o * scale[:, None])


@triton.jit
def _compute_score_gradients(
    scores: tl.tensor, log_sum: tl.tensor, d_o: tl.tensor, o: tl.tensor, v: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The attention weights, and the gradient of QK'."""
    weights = tl.exp2(scores - log_sum[:, None])
    mean = tl.sum(d_o.to(tl.float32) * o.to(tl.float32), 1)
    d_scores = weights * (_matmul(d_o, tl.trans(v)) - mean[:, None]) * (v.shape[1] ** -0.5)
    return weights.to(v.dtype), d_scores.to(v.dtype)


@triton.jit
def attention_backward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    position_bias: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    d_out: tl.tensor,
    d_query: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    query_stride: int,
    key_stride: int,
    d_query_stride: int,
    d_key_stride: int,
    ACCUMULATE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, query_begin, query_end, key_begin, key_end = _locate_tile(tiles, NUM_HEADS)
    column = head * HEAD_DIM
    mask_args = spans, position_bias, MAX_DISTANCE, head, query_end, key_end
    if (query_end - query_begin <= BLOCK) & (key_end - key_begin <= BLOCK):
        # Fast path: each row is read once, and no sum is carried through a loop.
        tile_rows, tile_keys = query_begin + tl.arange(0, BLOCK), key_begin + tl.arange(0, BLOCK)
        tile_q = _load_block(query + column, tile_rows, query_end, query_stride, HEAD_DIM)
        tile_k = _load_block(key + column, tile_keys, key_end, key_stride, HEAD_DIM)
        tile_v = _load_block(value + column, tile_keys, key_end, key_stride, HEAD_DIM)
        tile_d_o = _load_block(d_out + column, tile_rows, query_end, NUM_HEADS * HEAD_DIM, HEAD_DIM)
        p, scale = _compute_softmax(
            _compute_scores(tile_q, tile_k, mask_args, tile_rows, tile_keys)
        )
        p *= scale
        d_p = _matmul(tile_d_o, tl.trans(tile_v))
        d_s = (p * (d_p - tl.sum(p * d_p, 1)[:, None]) * HEAD_DIM**-0.5).to(tile_k.dtype)
        tile_d_v = _matmul(tl.trans(p.to(tile_k.dtype)), tile_d_o)
        _write_block(d_value + column, tile_keys, key_end, d_key_stride, tile_d_v, ACCUMULATE)
        _write_block(
            d_key + column,
            tile_keys,
            key_end,
            d_key_stride,
            _matmul(tl.trans(d_s), tile_q),
            ACCUMULATE,
        )
        _store_block(d_query + column, tile_rows, query_end, d_query_stride, _matmul(d_s, tile_k))
        return

    # A long sentence takes two passes, in smaller blocks that leave registers for the sums.
    LONG_BLOCK: tl.constexpr = min(BLOCK, 32)
    for first_key in range(key_begin, key_end, LONG_BLOCK):
        keys = first_key + tl.arange(0, LONG_BLOCK)
        k = _load_block(key + column, keys, key_end, key_stride, HEAD_DIM)
        v = _load_block(value + column, keys, key_end, key_stride, HEAD_DIM)
        d_k = tl.zeros([LONG_BLOCK, HEAD_DIM], tl.float32)
        d_v = tl.zeros([LONG_BLOCK, HEAD_DIM], tl.float32)
        for first_row in range(query_begin, query_end, LONG_BLOCK):
            rows = first_row + tl.arange(0, LONG_BLOCK)
            q = _load_block(query + column, rows, query_end, query_stride, HEAD_DIM)
            d_o = _load_block(d_out + column, rows, query_end, NUM_HEADS * HEAD_DIM, HEAD_DIM)
            weights, d_scores = _compute_score_gradients(
                _compute_scores(q, k, mask_args, rows, keys),
                tl.load(log_sums + rows * NUM_HEADS + head, rows < query_end, other=0.0),
                d_o,
                _load_block(out + column, rows, query_end, NUM_HEADS * HEAD_DIM, HEAD_DIM),
                v,
            )
            d_v += _matmul(tl.trans(weights), d_o)
            d_k += _matmul(tl.trans(d_scores), q)
        _write_block(d_key + column, keys, key_end, d_key_stride, d_k, ACCUMULATE)
        _write_block(d_value + column, keys, key_end, d_key_stride, d_v, ACCUMULATE)

    for first_row in range(query_begin, query_end, LONG_BLOCK):
        rows = first_row + tl.arange(0, LONG_BLOCK)
        q = _load_block(query + column, rows, query_end, query_stride, HEAD_DIM)
        d_o = _load_block(d_out + column, rows, query_end, NUM_HEADS * HEAD_DIM, HEAD_DIM)
        o = _load_block(out + column, rows, query_end, NUM_HEADS * HEAD_DIM, HEAD_DIM)
        row_log_sums = tl.load(log_sums + rows * NUM_HEADS + head, rows < query_end, other=0.0)
        d_q = tl.zeros([LONG_BLOCK, HEAD_DIM], tl.float32)
        for first_key in range(key_begin, key_end, LONG_BLOCK):
            keys = first_key + tl.arange(0, LONG_BLOCK)
            k = _load_block(key + column, keys, key_end, key_stride, HEAD_DIM)
            v = _load_block(value + column, keys, key_end, key_stride, HEAD_DIM)
            scores = _compute_scores(q, k, mask_args, rows, keys)
            d_q += _matmul(_compute_score_gradients(scores, row_log_sums, d_o, o, v)[1], k)
        _store_block(d_query + column, rows, query_end, d_query_stride, d_q)


def _get_head_sizes(out: Tensor, head_count: int, position_bias: Tensor | None) -> dict[str, int]:
    distance = 0 if position_bias is None else len(position_bias) // head_count // 2
    head_dim = out.shape[1] // head_count
    return {"NUM_HEADS": head_count, "HEAD_DIM": head_dim, "MAX_DISTANCE": distance}


def _get_settings(out: Tensor, head_count: int, position_bias: Tensor | None) -> dict[str, int]:
    """The largest blocks that do not spill. Loops that run once gain nothing from pipelining."""
    head_dim = out.shape[1] // head_count
    block = 16 if out.dtype == torch.float32 else TILE_SIZE if head_dim <= 64 else 32
    sizes = _get_head_sizes(out, head_count, position_bias) | {"BLOCK": block}
    # Without a register limit, ptxas spills a few bytes to fit one more block on an SM.
    return sizes | {"num_stages": 1, "maxnreg": 255} | get_launch_options(8 if head_dim > 64 else 4)


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    head_count: int,
    out: Tensor,
    position_bias: Tensor | None = None,
) -> Tensor:
    log_sums = out.new_empty((len(out), head_count), dtype=torch.float32)
    tensors = query, key, value, layout.tiles, layout.spans, position_bias, out, log_sums
    attention_forward_kernel[(len(layout.tiles) * head_count,)](
        *tensors, query.stride(0), key.stride(0), **_get_settings(out, head_count, position_bias)
    )
    return log_sums


def get_decode_settings(
    layout: Layout, out: Tensor, head_count: int, projects: bool
) -> dict[str, int]:
    """`splits` is the count of programs that share a tile's queries."""
    if out.dtype == torch.float32:
        sizes = 16, 16, 4, 1
    elif projects:
        sizes = 16, 32, 8, 4 if len(out) > len(layout.tiles) else 1
    elif len(out) <= len(layout.tiles):  # One query per tile.
        sizes = (16, 32, 2, 1) if len(out) > _MAX_SPLIT_ROWS else (16, 64, 4, 1)
    else:
        sizes = (32, 32, 2, 1) if len(out) > _MAX_SPLIT_ROWS else (16, 64, 4, 4)
    settings = dict(zip(("BLOCK_M", "BLOCK_N", "num_warps", "splits"), sizes, strict=True))
    settings["num_stages"] = 1
    return settings | ({"num_warps": 8} if out.shape[1] > 64 * head_count else {})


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
    settings = get_decode_settings(layout, out, head_count, projection is not None)
    settings |= get_overlap_options(settings["num_warps"], out) | {"maxnreg": 255}
    settings |= _get_head_sizes(out, head_count, position_bias)
    operands = pack_operands(*projection[:4]) if projection else (None,)
    tensors = key, value, cache, cache_rows, layout.tiles, layout.spans, position_bias, out
    grid = len(layout.tiles) * head_count, settings.pop("splits")
    attention_decode_kernel[grid](
        query,
        operands,
        *tensors,
        query.stride(0),
        key.stride(0),
        BLOCK_K=get_block_k(out.shape[1]),
        **settings,
    )


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    head_count: int,
    d_out: Tensor,
    d_query: Tensor,
    d_key: Tensor,
    d_value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    accumulate: bool,
    position_bias: Tensor | None = None,
) -> None:
    """With `accumulate`, d_key and d_value are added to, and not overwritten."""
    inputs = query, key, value, layout.tiles, layout.spans, position_bias, out, log_sums, d_out
    strides = (matrix.stride(0) for matrix in (query, key, d_query, d_key))
    attention_backward_kernel[(len(layout.tiles) * head_count,)](
        *inputs,
        d_query,
        d_key,
        d_value,
        *strides,
        accumulate,
        **_get_settings(out, head_count, position_bias),
    )
