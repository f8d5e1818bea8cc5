"""Connects the feed-forward kernels to autograd. `up` and `down` are the two projections."""

from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.arguments import allocate_partial_sums
from srcmtm_kernels.column_sums import reduce_vector_gradients
from srcmtm_kernels.linear.autograd import compute_weight_gradient


def align_tensor(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it, that is contiguous and aligned to 16 bytes."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class FusedReluFunction(torch.autograd.Function):
    """The bias and the ReLU, and their backward, run in the epilogues of two matmuls."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, bias: Tensor, down: Tensor, needs_grad: bool, kernels: Any
    ) -> Tensor:
        activated, relu_mask = kernels.linear_relu_forward(x, up, bias, needs_grad)
        ctx.save_for_backward(x, up, bias, down, activated, relu_mask)
        ctx.kernels = kernels
        return activated @ down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, up, bias, down, activated, relu_mask = ctx.saved_tensors
        d_inner, partials = ctx.kernels.linear_relu_backward(align_tensor(d_out), down, relu_mask)
        d_down = compute_weight_gradient(down, d_out, activated)
        d_up = compute_weight_gradient(up, d_inner, x)
        (d_bias,) = reduce_vector_gradients(partials, [bias])
        return d_inner @ up, d_up, d_bias, d_down, None, None


class FeedForwardFunction(torch.autograd.Function):
    """Includes both matmuls, so that the kernels can modify the widest activations in place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, bias: Tensor, down: Tensor, activation: str, kernels: Any
    ) -> Tensor:
        inner = x @ up.T
        # ReLU's derivative follows from its output; the others need their input.
        activated = inner if activation == "relu" else torch.empty_like(inner)
        kernels.activation_forward(inner, bias, activation, activated)
        ctx.save_for_backward(x, up, bias, down, inner, activated)
        ctx.activation, ctx.kernels = activation, kernels
        return activated @ down.T

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, up, bias, down, inner, activated = ctx.saved_tensors
        d_down = compute_weight_gradient(down, d_out, activated)
        d_inner = d_out @ down
        partials = allocate_partial_sums(inner, inner.shape[1])
        ctx.kernels.activation_backward(inner, bias, ctx.activation, d_inner, partials)
        d_up = compute_weight_gradient(up, d_inner, x)
        (d_bias,) = reduce_vector_gradients(partials, [bias])
        return d_inner @ up, d_up, d_bias, d_down, None, None
