"""Connects the add_norm kernels to autograd."""

from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.arguments import allocate_partial_sums, make_contiguous
from srcmtm_kernels.column_sums import reduce_vector_gradients
from srcmtm_kernels.rng import Dropout


class AddNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        branch: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        norm_weight: Tensor,
        norm_bias: Tensor | None,
        dropout: Dropout | None,
        epsilon: float,
        kernels: Any,
    ) -> tuple[Tensor, Tensor]:
        rng = (dropout.keys.contiguous(), dropout.site, dropout.rate) if dropout else (None, 0, 0.0)
        total, normed = torch.empty_like(branch), torch.empty_like(branch)
        inputs = branch, bias, residual, norm_weight, norm_bias
        kernels.forward(*inputs, *rng, epsilon, total, normed)
        ctx.save_for_backward(total, bias, norm_weight, norm_bias)
        ctx.set_materialize_grads(False)
        ctx.rng, ctx.epsilon, ctx.kernels = rng, epsilon, kernels
        return total, normed

    @staticmethod
    def backward(
        ctx: Any, d_total: Tensor | None, d_normed: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        total, *vectors = ctx.saved_tensors
        needs_residual, has_dropout = ctx.needs_input_grad[2], ctx.rng[0] is not None
        d_branch = torch.empty_like(total)
        d_residual = torch.empty_like(total) if needs_residual and has_dropout else None
        d_normed = torch.zeros_like(total) if d_normed is None else d_normed.contiguous()
        partials = allocate_partial_sums(total, 3 * total.shape[1])
        inputs = total, vectors[1], make_contiguous(d_total), d_normed
        options = {"is_rms": True} if vectors[2] is None else {}
        outputs = d_branch, d_residual, partials
        ctx.kernels.backward(*inputs, *ctx.rng, ctx.epsilon, *outputs, **options)
        if needs_residual and not has_dropout:
            d_residual = d_branch
        d_bias, d_norm_weight, d_norm_bias = reduce_vector_gradients(partials, vectors)
        return d_branch, d_bias, d_residual, d_norm_weight, d_norm_bias, None, None, None
