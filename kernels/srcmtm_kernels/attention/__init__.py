"""Dual-mask attention over packed sentences, each bidirectional or causal."""

from typing import Any

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.arguments import check_tensor
from srcmtm_kernels.attention.kv_cache import CacheUpdate
from srcmtm_kernels.attention.layout import Layout, split_qkv
from srcmtm_kernels.backend import (
    AMPERE,
    CPU_VECTOR_WIDTH,
    get_compute_capability,
    is_fusion_disabled,
    select_backend,
)
from srcmtm_kernels.small_linear import take_linear
from srcmtm_kernels.tracer import make_traceable
lazy from srcmtm_kernels.attention import reference
lazy from srcmtm_kernels.attention.autograd import AttentionFunction
lazy from srcmtm_kernels.deferred import materialize_tensor

type KeyValues = Tensor | tuple[Tensor, ...]
type Layouts = Layout | tuple[Layout, ...]


@make_traceable
def attention(
    query: Tensor,
    key_value: KeyValues | None,
    layout: Layouts,
    head_count: int,
    position_bias: Tensor | None = None,
) -> Tensor:
    """softmax(QK'/sqrt(head_dim)) V for each sentence and head, as [query rows, width].

    In self-attention, `query` is [rows, 3 * width] with queries, keys and values, so that their
    gradients also share one matrix, and `key_value` is None. In cross-attention, `query` is
    [rows, width] and `key_value` is [key rows, 2 * width]. For several batches whose queries are
    concatenated, `key_value` and `layout` are tuples, so that the keys need no concatenation.

    `position_bias` is a constant, flattened [heads, 2 * D + 1]. Its column D + key position - query
    position, clamped, is added to the scaled score. Cached keys count in a query's position.
    """
    update = key_value if isinstance(key_value, CacheUpdate) else None
    key_value = update.new if update else key_value
    key_values = [*key_value] if isinstance(key_value, tuple) else [key_value]
    layouts = [layout] if isinstance(layout, Layout) else [*layout]
    fused_count = 3 if key_value is None else 1
    head_dim = query.shape[1] // fused_count // head_count
    width, row_counts = head_count * head_dim, [len(batch.spans) for batch in layouts]
    if key_value is None and row_counts[0] != layouts[0].key_count:
        raise ValueError("self-attention needs a layout with as many keys as queries")
    query_shape = sum(row_counts), fused_count * width
    check_tensor("query", query, query_shape, query.dtype, layouts[0].spans)
    for kv, batch in zip(key_values, layouts, strict=True):
        key_count = len(query) if update else batch.key_count
        check_tensor("key_value", kv, (key_count, 2 * width), query.dtype, query)
    backend, kernels = _select_backend(query, head_dim)
    if backend == "gpu" and len(layouts) == 1 and torch.is_inference_mode_enabled():
        return _decode(kernels, query, key_values[0], update, layouts[0], head_count, position_bias)
    if update:
        key_values = [update.write_and_gather()]
    if kernels is None:
        batches = zip(query.split(row_counts), key_values, layouts, strict=True)
        return torch.cat(
            [
                reference.attention(*split_qkv(q, kv), batch, head_count, position_bias)
                for q, kv, batch in batches
            ]
        )
    inputs = [None if x is None else _ensure_unit_stride(x) for x in (query, *key_values)]
    return AttentionFunction.apply(layouts, head_count, position_bias, backend, kernels, *inputs)


def _decode(
    kernels: Any,
    query: Tensor,
    key_value: Tensor | None,
    update: CacheUpdate | None,
    layout: Layout,
    head_count: int,
    position_bias: Tensor | None,
) -> Tensor:
    """One GPU kernel that can also compute the queries, or append to the KV cache."""
    projection, cache = None, (update.buffer, update.key_rows) if update else (None, None)
    if key_value is not None and _can_fuse_projection(query, layout, head_count):
        query, projection = take_linear(query)
    key_value = None if key_value is None else _ensure_unit_stride(key_value)
    query, key, value = split_qkv(_ensure_unit_stride(materialize_tensor(query)), key_value)
    out = query.new_empty(query.shape)
    operands = query, projection, key, value, *cache
    kernels.decode(*operands, layout, head_count, position_bias, out)
    return out


def _can_fuse_projection(query: Tensor, layout: Layout, head_count: int) -> bool:
    """Each tile reads a head's weights again, and they must fit in shared memory."""
    fits = len(layout.tiles) <= 16 and query.shape[1] <= min(512, 64 * head_count)
    return fits and not is_fusion_disabled("query")


def is_capturable(like: Tensor, head_dim: int) -> bool:
    """Whether a CUDA graph can capture this op. The reference reads lengths on the host."""
    return _select_backend(like, head_dim)[0] == "gpu"


def _select_backend(query: Tensor, head_dim: int) -> tuple[str, Any]:
    fits_cpu = head_dim % CPU_VECTOR_WIDTH == 0
    fits_gpu = head_dim in (16, 32, 64) or (
        head_dim == 128 and get_compute_capability(query) >= AMPERE
    )
    return select_backend("attention", query, fits_cpu=fits_cpu, fits_gpu=fits_gpu)


def _ensure_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
