"""The end of every sublayer: bias, dropout, residual add and layer norm."""

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels import LAYER_NORM_EPSILON
from srcmtm_kernels.arguments import check_tensor, get_accumulation_dtype, make_contiguous
from srcmtm_kernels.backend import CPU_VECTOR_WIDTH, select_backend
from srcmtm_kernels.rng import Dropout
from srcmtm_kernels.small_linear import defer_add_norm, is_small_batch
from srcmtm_kernels.tracer import make_traceable
lazy from srcmtm_kernels.add_norm import reference
lazy from srcmtm_kernels.add_norm.autograd import AddNormFunction

_MAX_GPU_WIDTH = 4096


@make_traceable
def add_norm(
    branch: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    dropout: Dropout | None = None,
    epsilon: float = LAYER_NORM_EPSILON,
) -> tuple[Tensor, Tensor]:
    """Returns total = residual + dropout(branch + bias), and its layer norm.

    Without `norm_bias` the norm is an RMS norm, which does not subtract the mean.
    """
    row_count, width = branch.shape
    for name, vector in (("bias", bias), ("norm_weight", norm_weight), ("norm_bias", norm_bias)):
        check_tensor(name, vector, (width,), get_accumulation_dtype(branch), branch)
    check_tensor("residual", residual, branch.shape, branch.dtype, branch)
    if dropout:
        check_tensor("dropout.keys", dropout.keys, (row_count,), torch.int32, branch)
    fits_cpu = width % CPU_VECTOR_WIDTH == 0
    fits_gpu = width <= _MAX_GPU_WIDTH
    _, kernels = select_backend("add_norm", branch, fits_cpu=fits_cpu, fits_gpu=fits_gpu)
    inputs = branch, bias, residual, norm_weight, norm_bias
    if kernels is None:
        return reference.add_norm(*inputs, dropout, epsilon)
    if dropout is None and is_small_batch(branch):
        return defer_add_norm(kernels.forward, [*map(make_contiguous, inputs)], epsilon)
    return AddNormFunction.apply(*map(make_contiguous, inputs), dropout, epsilon, kernels)
