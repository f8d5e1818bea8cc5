"""Reduces the rows of partial sums that another kernel has written."""

from collections.abc import Sequence

import torch
from torch import Tensor

from srcmtm_kernels.backend import is_gpu, select_backend
from srcmtm_kernels.gradients import get_grad_buffer


def sum_columns(partials: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The sums of the first sum(sizes) columns, split into at most three vectors."""
    if not is_gpu(partials):
        return [sums.clone() for sums in partials[:, : sum(sizes)].sum(0).split(list(sizes))]
    outputs = [partials.new_empty(size) for size in sizes]
    select_backend("column_sums", partials)[1].write_sums(partials, sizes, outputs, False)
    return outputs


def reduce_vector_gradients(
    partials: Tensor, vectors: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Each vector's gradient, from an equal range of columns; None if it was added to `.grad`."""
    grads = [None if x is None else get_grad_buffer(x, torch.float32) for x in vectors]
    can_accumulate = all(x is None or g is not None for x, g in zip(vectors, grads, strict=True))
    if can_accumulate and is_gpu(partials):
        sizes = [partials.shape[1] // len(vectors)] * len(vectors)
        select_backend("column_sums", partials)[1].write_sums(partials, sizes, grads, True)
        return [None] * len(vectors)
    pairs = zip(vectors, partials.sum(0).chunk(len(vectors)), strict=True)
    return [None if vector is None else sums for vector, sums in pairs]
