"""Losses on the vocabulary logits in chunks of rows, so that no full logit matrix is allocated."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from srcmtm_kernels.backend import is_gpu
from srcmtm_kernels.gradients import get_grad_buffer
from srcmtm_kernels.linear.autograd import accumulate_weight_gradient

TRAINING_CHUNK_ROWS = {"cpu": 2048, "gpu": 16384}
"""Large, because each chunk costs a pass over the weight gradient."""
DECODING_CHUNK_ROWS = {"cpu": 512, "gpu": 8192}


def iter_row_chunks(row_count: int, max_rows: int) -> Iterator[slice]:
    """Nearly equal chunks, which start at multiples of 16 rows to keep their pointers aligned."""
    chunk_count = max(1, -(-row_count // max_rows))
    size = max(16, -(-row_count // (16 * chunk_count)) * 16)
    return (slice(start, start + size) for start in range(0, max(row_count, 1), size))


def compute_head_gradients(
    hidden: Tensor, weight: Tensor, max_rows: int, differentiate: Callable[[Tensor, slice], None]
) -> tuple[Tensor, Tensor]:
    """The gradients of `hidden` and `weight`, computed while each chunk of logits is in memory.

    differentiate(logits, rows) must overwrite the logits of `rows` with their gradient.
    """
    d_hidden, d_weight = hidden.new_empty(hidden.shape), None
    for rows in iter_row_chunks(len(hidden), max_rows):
        logits = hidden[rows] @ weight.T
        differentiate(logits, rows)
        torch.mm(logits, weight, out=d_hidden[rows])
        d_weight = accumulate_weight_gradient(d_weight, logits, hidden[rows])
        del logits  # Freed before the next chunk is allocated.
    assert d_weight is not None  # There is always one chunk.
    return d_hidden, d_weight


def scale_head_gradients(
    saved: tuple[Tensor, Tensor, Tensor], scale: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Both gradients times `scale`. The second is None if it was added to `weight.grad`."""
    d_hidden, d_weight, weight = saved
    grad = get_grad_buffer(weight, torch.float32 if is_gpu(weight) else d_weight.dtype)
    if grad is None:
        return d_hidden * scale, d_weight * scale
    grad.addcmul_(d_weight, scale)
    return d_hidden * scale, None
