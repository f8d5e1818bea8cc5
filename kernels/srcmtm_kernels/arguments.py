"""Validation and allocation for the op wrappers. Kernels assume that shapes were validated."""

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.backend import is_gpu
from srcmtm_kernels.tracer import make_traceable

_CPU_ROWS_PER_BLOCK, _GPU_ROWS_PER_BLOCK = 32, 8
MAX_GPU_PROGRAMS = 3 * 132
"""A GPU kernel launches one program per row block, and an H100 runs this many concurrently."""


def check_tensor(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
) -> None:
    """Raises ValueError unless `tensor` is None, or has `shape`, `dtype` and `like`'s device."""
    if tensor is None:
        return
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != like.device:
        raise ValueError(
            f"{name} must be {dtype} {tuple(shape)} on {like.device}, "
            f"not {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of the sums and vector parameters that accompany `tensor`: float32 or wider."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


@make_traceable
def upcast_tensor(tensor: Tensor) -> Tensor:
    return tensor.to(get_accumulation_dtype(tensor))


def make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def allocate_partial_sums(matrix: Tensor, column_count: int) -> Tensor:
    """An uninitialized float32 buffer with one row of sums per block of `matrix`'s rows."""
    if is_gpu(matrix):
        block_count = min(-(-len(matrix) // _GPU_ROWS_PER_BLOCK), MAX_GPU_PROGRAMS)
    else:
        block_count = -(-len(matrix) // _CPU_ROWS_PER_BLOCK)
    return matrix.new_empty((block_count, column_count), dtype=torch.float32)
