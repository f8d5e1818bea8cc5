"""The vocabulary head W1 in training, in chunks, so that no full logit matrix is allocated."""

from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.arguments import check_tensor, make_contiguous
from srcmtm_kernels.backend import CPU_VECTOR_WIDTH, select_backend
from srcmtm_kernels.head_chunks import (
    TRAINING_CHUNK_ROWS,
    compute_head_gradients,
    scale_head_gradients,
)
from srcmtm_kernels.vocabulary_head import reference


def token_loss(
    hidden: Tensor,
    weight: Tensor,
    gold: Tensor,
    smoothing: float,
    keys: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The summed, label-smoothed cross-entropy of hidden @ weight.T, and a draft token per row.

    Rows whose `gold` is negative are ignored. The draft is the argmax; or a sample, if `keys` has
    one random key per row. `bias` is a constant that is added to the logits.
    """
    check_tensor("gold", gold, hidden.shape[:1], torch.int32, hidden)
    check_tensor("keys", keys, hidden.shape[:1], torch.int32, hidden)
    fits_cpu = len(weight) % CPU_VECTOR_WIDTH == 0
    backend, kernels = select_backend("vocabulary_head", hidden, fits_cpu=fits_cpu)
    if kernels is None:
        return reference.token_loss(hidden, weight, gold, smoothing, keys, bias)
    inputs = hidden, weight, gold.contiguous(), smoothing, make_contiguous(keys), bias
    return _TokenLossFunction.apply(*inputs, TRAINING_CHUNK_ROWS[backend], kernels)


class _TokenLossFunction(torch.autograd.Function):
    """The forward pass computes the gradients, while each chunk of logits is in memory."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        gold: Tensor,
        smoothing: float,
        keys: Tensor | None,
        bias: Tensor | None,
        chunk_rows: int,
        kernels: Any,
    ) -> tuple[Tensor, Tensor]:
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        draft = hidden.new_empty(len(hidden), dtype=torch.int32)

        def differentiate(logits: Tensor, rows: slice) -> None:
            if bias is not None:
                logits += bias
            row_keys = None if keys is None else keys[rows]
            kernels.cross_entropy(
                logits, gold[rows], row_keys, smoothing, losses[rows], draft[rows]
            )

        gradients = compute_head_gradients(hidden, weight, chunk_rows, differentiate)
        ctx.save_for_backward(*gradients, weight)
        ctx.mark_non_differentiable(draft)
        ctx.set_materialize_grads(False)
        return losses.sum(), draft

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor, _: None) -> tuple[Tensor | None, ...]:
        return *scale_head_gradients(ctx.saved_tensors, d_loss), *[None] * 6
