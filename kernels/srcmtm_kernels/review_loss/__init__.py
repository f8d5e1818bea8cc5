"""The review head W2 and its sigmoid cross-entropy, in one read of the hidden states."""

from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.arguments import allocate_partial_sums, check_tensor, get_accumulation_dtype
from srcmtm_kernels.backend import CPU_VECTOR_WIDTH, is_gpu, select_backend
from srcmtm_kernels.column_sums import sum_columns
from srcmtm_kernels.review_loss import reference

_MAX_GPU_WIDTH = 4096


def review_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, draft: Tensor, gold: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed loss of predicting `draft == gold`, and the count of correct predictions.

    The logits are hidden @ weight + bias. Rows whose `gold` is negative are ignored.
    """
    row_count, width = hidden.shape
    check_tensor("weight", weight, (width,), get_accumulation_dtype(hidden), hidden)
    check_tensor("bias", bias, (1,), get_accumulation_dtype(hidden), hidden)
    check_tensor("draft", draft, (row_count,), torch.int32, hidden)
    check_tensor("gold", gold, (row_count,), torch.int32, hidden)
    fits_cpu, fits_gpu = width % CPU_VECTOR_WIDTH == 0, width <= _MAX_GPU_WIDTH
    _, kernels = select_backend("review_loss", hidden, fits_cpu=fits_cpu, fits_gpu=fits_gpu)
    inputs = hidden, weight, bias, draft, gold
    if kernels is None:
        return reference.review_loss(*inputs)
    return _ReviewLossFunction.apply(*(tensor.contiguous() for tensor in inputs), kernels)


class _ReviewLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        draft: Tensor,
        gold: Tensor,
        kernels: Any,
    ) -> tuple[Tensor, Tensor]:
        row_count, width = hidden.shape
        d_logits = hidden.new_empty(row_count, dtype=torch.float32)
        # Columns: d_weight, d_bias, the loss and the correct count. 16 keeps the rows aligned.
        partials = allocate_partial_sums(hidden, width + 16)
        kernels.review_loss(hidden, weight, bias, draft, gold, d_logits, partials)
        d_head, loss, correct_count = sum_columns(partials, [width + 1, 1, 1])
        loss, correct_count = loss.squeeze_(), correct_count.squeeze_()
        ctx.save_for_backward(weight, d_logits, d_head)
        ctx.mark_non_differentiable(correct_count)
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.kernels = hidden.dtype, kernels if is_gpu(hidden) else reference
        return loss, correct_count

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: None) -> tuple[Tensor | None, ...]:
        # d_hidden is an outer product, deferred until now so that it is written once, scaled.
        d_hidden, d_head = ctx.kernels.scale_gradients(*ctx.saved_tensors, d_loss, ctx.dtype)
        return d_hidden, d_head[:-1], d_head[-1:], None, None, None
