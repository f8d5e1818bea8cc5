"""On a GPU, a linear layer runs entirely in cuBLAS."""

import torch
from torch import Tensor


def compute_fp32_weight_gradient(d_out: Tensor, x: Tensor) -> Tensor:
    """d_out.T @ x in float32, with no intermediate rounding to 16 bits."""
    if _needs_fp32_operands(x):
        return d_out.T.float() @ x.float()
    return torch.mm(d_out.T, x, out_dtype=torch.float32)


def add_weight_gradient(d_out: Tensor, x: Tensor, total: Tensor) -> None:
    if _needs_fp32_operands(x):
        total.addmm_(d_out.T.float(), x.float())
    else:
        torch.addmm(total, d_out.T, x, out_dtype=torch.float32, out=total)


def _needs_fp32_operands(x: Tensor) -> bool:
    # Triton's interpreter uses CPU tensors, for which torch has no `out_dtype`.
    return x.dtype == torch.float32 or x.is_cpu
