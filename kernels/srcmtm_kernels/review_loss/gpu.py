"""The review head, the label, the sigmoid cross-entropy and their gradients, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.gpu_rows import get_row_settings, index_rows, load_fp32


@triton.jit(do_not_specialize=["row_count"])
def review_loss_forward_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    draft: tl.tensor,
    gold: tl.tensor,
    d_logits: tl.tensor,
    partials: tl.tensor,
    partials_stride: int,
    row_count: int,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_N)
    weights, bias_value = load_fp32(weight + columns, columns < WIDTH)[None, :], tl.load(bias)
    d_weight = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    d_bias = tl.zeros([BLOCK_M], tl.float32)
    losses = tl.zeros([BLOCK_M], tl.float32)
    correct_counts = tl.zeros([BLOCK_M], tl.float32)
    step = tl.num_programs(0) * BLOCK_M
    for first_row in tl.range(tl.program_id(0) * BLOCK_M, row_count, step, num_stages=4):
        rows, offsets, mask = index_rows(first_row, row_count, columns, WIDTH, BLOCK_M)
        states = load_fp32(hidden + offsets, mask)
        gold_tokens = tl.load(gold + rows, rows < row_count, other=-1)
        is_valid = gold_tokens >= 0
        keep = tl.load(draft + rows, rows < row_count, other=0) == gold_tokens
        logits = tl.sum(states * weights, 1) + bias_value
        signed_logits = tl.where(keep, -logits, logits)
        exp_term = tl.exp(-tl.abs(signed_logits))
        losses += tl.where(is_valid, tl.maximum(signed_logits, 0.0) + tl.log(1.0 + exp_term), 0.0)
        correct_counts += tl.where(is_valid & ((logits > 0) == keep), 1.0, 0.0)
        sigmoid = tl.where(signed_logits > 0, 1.0, exp_term) / (1.0 + exp_term)
        gradient = tl.where(is_valid, tl.where(keep, -sigmoid, sigmoid), 0.0)
        tl.store(d_logits + rows, gradient, rows < row_count)
        d_bias += gradient
        d_weight += states * gradient[:, None]
    sums = partials + tl.program_id(0).to(tl.int64) * partials_stride
    tl.store(sums + columns, tl.sum(d_weight, 0), columns < WIDTH)
    tl.store(sums + WIDTH, tl.sum(d_bias))
    tl.store(sums + WIDTH + 1, tl.sum(losses))
    tl.store(sums + WIDTH + 2, tl.sum(correct_counts))


@triton.jit(do_not_specialize=["row_count"])
def review_loss_backward_kernel(
    d_hidden: tl.tensor,
    weight: tl.tensor,
    d_logits: tl.tensor,
    d_head: tl.tensor,
    d_loss: tl.tensor,
    scaled_d_head: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    columns, scale = tl.arange(0, BLOCK_N), tl.load(d_loss)
    rows, offsets, mask = index_rows(tl.program_id(0) * BLOCK_M, row_count, columns, WIDTH, BLOCK_M)
    scaled_d_logits = load_fp32(d_logits + rows, rows < row_count) * scale
    weights = load_fp32(weight + columns, columns < WIDTH)
    tl.store(d_hidden + offsets, scaled_d_logits[:, None] * weights[None, :], mask)
    if tl.program_id(0) == 0:
        d_weight = load_fp32(d_head + columns, columns < WIDTH)
        tl.store(scaled_d_head + columns, d_weight * scale, columns < WIDTH)
        tl.store(scaled_d_head + WIDTH, tl.load(d_head + WIDTH) * scale)


def review_loss(hidden: Tensor, *args: Tensor) -> None:
    partials, (row_count, width) = args[-1], hidden.shape
    review_loss_forward_kernel[(len(partials),)](
        hidden, *args, partials.stride(0), row_count, **get_row_settings(width)
    )


def scale_gradients(
    weight: Tensor, d_logits: Tensor, d_head: Tensor, d_loss: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    row_count, settings = len(d_logits), get_row_settings(len(weight))
    settings["BLOCK_M"] *= 4  # The backward kernel has no accumulators.
    d_hidden = weight.new_empty((row_count, len(weight)), dtype=dtype)
    scaled = torch.empty_like(d_head)
    review_loss_backward_kernel[(row_count // settings["BLOCK_M"] + 1,)](
        d_hidden, weight, d_logits, d_head, d_loss, scaled, row_count, **settings
    )
    return d_hidden, scaled
