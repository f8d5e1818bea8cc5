"""The backward of a linear layer, and the weight gradients that other ops share."""

import functools
from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.backend import is_fusion_disabled, is_gpu, select_backend
from srcmtm_kernels.gradients import get_grad_buffer

_CPU_TILE_SIZE = 32


def compute_weight_gradient(weight: Tensor, d_out: Tensor, x: Tensor) -> Tensor | None:
    """d_out.T @ x; or None, if a kernel added it to `weight.grad`."""
    if kernel := select_gradient_kernel(weight):
        kernel(d_out.contiguous(), x.contiguous(), weight.grad)
    elif weight.is_cpu and (grad := get_grad_buffer(weight, x.dtype)) is not None:
        grad.addmm_(d_out.T, x)
    else:
        return d_out.T @ x
    return None


def accumulate_weight_gradient(total: Tensor | None, d_out: Tensor, x: Tensor) -> Tensor:
    """total + d_out.T @ x, for a weight gradient that is computed in chunks of rows."""
    is_fused = is_gpu(x) and not is_fusion_disabled("weights")
    kernels = select_backend("linear", x)[1] if is_fused else None
    if kernels is None:
        return d_out.T @ x if total is None else total.float().add_(d_out.T @ x)
    if total is None:
        return kernels.compute_fp32_weight_gradient(d_out, x)
    kernels.add_weight_gradient(d_out, x, total)
    return total


def select_gradient_kernel(weight: Tensor) -> Any:
    """The kernel that accumulates into `weight.grad`, or None if autograd must do it."""
    if get_grad_buffer(weight, torch.float32) is None or is_fusion_disabled("weights"):
        return None
    fits_cpu = weight.dtype == torch.bfloat16 and not any(n % _CPU_TILE_SIZE for n in weight.shape)
    if is_gpu(weight) or (weight.is_cpu and fits_cpu and _is_faster_than_onednn()):
        return getattr(select_backend("linear", weight)[1], "add_weight_gradient", None)
    return None


@functools.cache
def _is_faster_than_onednn() -> bool:
    """With AMX, oneDNN has much faster instructions than the C++ kernel."""
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") and not features.get("amx_bf16"))


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        if len(weights) == 1:
            return (x @ weights[0].T,)
        return (x @ torch.cat(weights).T).split([len(weight) for weight in weights], 1)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        pairs = list(zip(weights, d_outs, strict=True))
        d_weights = [compute_weight_gradient(weight, d_out, x) for weight, d_out in pairs]
        d_x = d_outs[0] @ weights[0]
        for weight, d_out in pairs[1:]:
            d_x.addmm_(d_out, weight)
        return d_x, *d_weights
