"""topk_tokens in Triton. The logits stay in registers: a tile keeps only its best k and its sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.backend import AMPERE, get_compute_capability, is_fusion_disabled
from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs
from srcmtm_kernels.gpu_tiles import TileConfig, load_tile, multiply_tile, select_large_config
from srcmtm_kernels.topk_tokens.reference import compute_logits

_SMALL_CONFIGS = TileConfig(16, 128, 128, 4, 3, False), TileConfig(64, 128, 64, 4, 4, False)
_UNFUSED_CONFIG = TileConfig(16, 256, 16, 4, 1, False)


@triton.jit(do_not_specialize=["row_count"])
def topk_tiles_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scored_tokens: tl.tensor,
    scored_logits: tl.tensor,
    partials: tl.tuple,
    row_count: int,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    """Without `weight`, `hidden` holds the logits. Adjacent programs share their weights."""
    best_logits, best_ids, sums = partials
    wait_for_inputs()
    first_row, first_id = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    rows, ids = first_row + tl.arange(0, BLOCK_M), first_id + tl.arange(0, BLOCK_N)[None, :]
    if weight is None:
        logits = load_tile(
            hidden, first_row, first_id, row_count, VOCAB_SIZE, BLOCK_M, BLOCK_N, False
        )
    else:
        logits = multiply_tile(
            hidden,
            weight,
            first_row,
            first_id,
            row_count,
            VOCAB_SIZE,
            WIDTH,
            BLOCK_M,
            BLOCK_N,
            BLOCK_K,
            USE_TMA,
        )
    logits += tl.load(bias + ids, ids < VOCAB_SIZE, other=-float("inf"))
    is_row, index = rows < row_count, tl.program_id(1) * row_count + rows
    if scored_tokens is not None:
        scored = tl.load(scored_tokens + rows, is_row, other=-1)
        logit = tl.sum(tl.where(ids == scored[:, None], logits, 0.0), 1)
        tl.store(scored_logits + rows, logit, (scored >= first_id) & (scored < first_id + BLOCK_N))
    best = tl.max(logits, 1)
    # The finite shift avoids NaN in a tile of excluded tokens.
    tl.store(sums + index, tl.sum(tl.exp(logits - tl.maximum(best, -1e30)[:, None]), 1), is_row)
    for _ in range(K):
        best_id = tl.min(tl.where(logits == best[:, None], ids, VOCAB_SIZE - 1), 1)
        tl.store(best_logits + index, best, is_row)
        tl.store(best_ids + index, best_id, is_row)
        logits = tl.where(ids == best_id[:, None], -float("inf"), logits)
        best, index = tl.max(logits, 1), index + tl.num_programs(1) * row_count


@triton.jit(do_not_specialize=["row_count"])
def topk_merge_kernel(
    partials: tl.tuple,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    scored_log_probs: tl.tensor,
    row_count: int,
    TILE_COUNT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merges one row's sorted lists. `scored_log_probs` holds the scored logit at first."""
    best_logits, best_ids, sums = partials
    wait_for_inputs()
    row, tiles = tl.program_id(0), tl.arange(0, BLOCK)
    index, is_tile = tiles * row_count + row, tiles < TILE_COUNT
    logits = tl.load(best_logits + index, is_tile, other=-float("inf"))
    ids = tl.load(best_ids + index, is_tile, other=VOCAB_SIZE - 1)
    tile_sums, best = tl.load(sums + index, is_tile, other=0.0), tl.max(logits)
    scored_logit = 0.0 if scored_log_probs is None else tl.load(scored_log_probs + row)
    log_sum = tl.log(tl.sum(tile_sums * tl.exp(logits - best))) + best
    if scored_log_probs is not None:
        tl.debug_barrier()  # Every thread has read the logit.
        tl.store(scored_log_probs + row, scored_logit - log_sum)
    for rank in range(K):
        token = tl.min(tl.where(logits == best, ids, VOCAB_SIZE - 1))
        tl.store(tokens + row * K + rank, token)
        tl.store(log_probs + row * K + rank, best - log_sum)
        is_taken = is_tile & (ids == token) & (rank + 1 < K)
        index += tl.where(is_taken, TILE_COUNT * row_count, 0)
        logits = tl.where(is_taken, tl.load(best_logits + index, is_taken), logits)
        ids = tl.where(is_taken, tl.load(best_ids + index, is_taken), ids)
        best = tl.max(logits)


def select_config(hidden: Tensor, weight: Tensor) -> TileConfig:
    """Without tensor cores for Triton to use, cuBLAS computes the logits."""
    if (
        hidden.dtype == torch.float32
        or get_compute_capability(hidden) < AMPERE
        or is_fusion_disabled("head")
        # Tiles are copied in units of 16 bytes.
        or any(x.shape[1] % 8 or x.data_ptr() % 16 for x in (hidden, weight))
    ):
        return _UNFUSED_CONFIG
    fitting = (config for config in _SMALL_CONFIGS if len(hidden) <= config.block_m)
    return next(fitting, select_large_config(hidden))


def topk_tokens(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    scored_tokens: Tensor | None,
    tokens: Tensor,
    log_probs: Tensor,
    scored_log_probs: Tensor | None,
) -> None:
    config, (row_count, k) = select_config(hidden, weight), tokens.shape
    block_m, block_n, block_k, warps, *_ = config
    if config is _UNFUSED_CONFIG:
        operands: tuple[object, object] = compute_logits(hidden, weight), None
    else:
        operands = (
            config.wrap_operand(hidden, block_m, block_k),
            config.wrap_operand(weight, block_n, block_k),
        )
    tile_count = triton.cdiv(len(weight), block_n)
    shape = k, tile_count, row_count
    partials = log_probs.new_empty(shape), tokens.new_empty(shape), log_probs.new_empty(shape[1:])
    settings = config.get_settings() | get_overlap_options(warps, hidden)
    topk_tiles_kernel[triton.cdiv(row_count, block_m), tile_count](
        *operands,
        bias,
        scored_tokens,
        scored_log_probs,
        partials,
        row_count,
        *weight.shape,
        k,
        **settings,
    )
    block = triton.next_power_of_2(tile_count)
    sizes = row_count, tile_count, len(weight), k, block
    topk_merge_kernel[(row_count,)](
        partials,
        tokens,
        log_probs,
        scored_log_probs,
        *sizes,
        **get_overlap_options(-(-block // 256), hidden),
    )
