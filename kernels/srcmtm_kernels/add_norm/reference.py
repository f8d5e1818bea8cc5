"""add_norm in plain PyTorch."""

from torch import Tensor
from torch.nn import functional

from srcmtm_kernels import LAYER_NORM_EPSILON
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.rng import Dropout


def add_norm(
    branch: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    dropout: Dropout | None = None,
    epsilon: float = LAYER_NORM_EPSILON,
) -> tuple[Tensor, Tensor]:
    total = upcast_tensor(branch)
    if bias is not None:
        total = total + bias
    if dropout is not None:
        total = total * dropout.compute_keep_mask(total.shape[1]) / (1 - dropout.rate)
    if residual is not None:
        total = total + residual
    total = total.to(branch.dtype)
    inputs = upcast_tensor(total), norm_weight.shape, norm_weight
    if norm_bias is None:
        normed = functional.rms_norm(*inputs, epsilon)
    else:
        normed = functional.layer_norm(*inputs, norm_bias, epsilon)
    return total, normed.to(branch.dtype)
