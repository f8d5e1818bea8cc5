"""A linear layer whose backward can accumulate directly into a float32 gradient."""

from collections.abc import Sequence

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.backend import is_gpu
from srcmtm_kernels.small_linear import is_small_batch, small_linear
from srcmtm_kernels.tracer import make_traceable
lazy from srcmtm_kernels.linear.autograd import LinearFunction, select_gradient_kernel


@make_traceable
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, which is also its own reference."""
    if is_small_batch(x):
        return small_linear(x, weight, bias)
    has_kernel = torch.is_grad_enabled() and select_gradient_kernel(weight)
    out = LinearFunction.apply(x, weight)[0] if has_kernel else x @ weight.T
    return out if bias is None else out + bias.to(out.dtype)


@make_traceable
def apply_linears(x: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """`linear(x, weight)` for each weight. On a GPU the results are slices of a single matmul."""
    if is_gpu(x):
        return list(LinearFunction.apply(x, *weights))
    return [linear(x, weight) for weight in weights]
