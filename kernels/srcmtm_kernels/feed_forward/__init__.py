"""The feed-forward block, without its output bias, which add_norm adds."""

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.arguments import check_tensor, get_accumulation_dtype
from srcmtm_kernels.backend import (
    AMPERE,
    CPU_VECTOR_WIDTH,
    get_compute_capability,
    is_fusion_disabled,
    select_backend,
)
from srcmtm_kernels.small_linear import is_small_batch, small_linear
from srcmtm_kernels.tracer import make_traceable
lazy from srcmtm_kernels.feed_forward import autograd, reference


@make_traceable
def feed_forward(
    x: Tensor, up_projection: Tensor, bias: Tensor, down_projection: Tensor, activation: str
) -> Tensor:
    """activation(x @ up_projection.T + bias) @ down_projection.T, with relu, gelu or swish."""
    (inner_width, width), out_width = up_projection.shape, len(down_projection)
    check_tensor("x", x, (len(x), width), up_projection.dtype, up_projection)
    check_tensor("bias", bias, (inner_width,), get_accumulation_dtype(x), x)
    check_tensor("down_projection", down_projection, (out_width, inner_width), x.dtype, x)
    if is_small_batch(x):
        return small_linear(small_linear(x, up_projection, bias, activation), down_projection)
    inputs = x, up_projection, bias, down_projection
    fits_cpu = inner_width % CPU_VECTOR_WIDTH == 0
    backend, kernels = select_backend("feed_forward", x, fits_cpu=fits_cpu)
    if kernels is None:
        return reference.feed_forward(*inputs, activation)
    if (
        backend == "gpu"
        and activation == "relu"
        and not is_fusion_disabled("relu")
        and x.dtype in (torch.bfloat16, torch.float16)
        and len(x)
        # The fused matmuls copy their tiles in units of 16 bytes.
        and not any(size % 8 for size in (inner_width, width, out_width))
        and get_compute_capability(x) >= AMPERE
    ):
        needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        aligned = map(autograd.align_tensor, inputs)
        return autograd.FusedReluFunction.apply(*aligned, needs_grad, kernels)
    return autograd.FeedForwardFunction.apply(
        x, up_projection, bias.contiguous(), down_projection, activation, kernels
    )
