"""The sparse backward of a row lookup.

Where gradients.py allows it, rows are added directly to the matrix's `.grad`. That avoids a dense
gradient, and sums a frequent token's rows in the precision of `.grad`.
"""

from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.gradients import get_grad_buffer


class _GatherSource:
    """What the backward needs of a gathered matrix. It does not keep an activation alive."""

    def __init__(self, matrix: Tensor, kernels: Any) -> None:
        self._leaf = matrix if matrix.is_leaf else None
        self._shape, self._kernels = matrix.shape, kernels

    def compute_gradient(self, index: Tensor, d_rows: Tensor, *scale: float) -> Tensor | None:
        grad = None if self._leaf is None else get_grad_buffer(self._leaf)
        d_matrix = d_rows.new_zeros(self._shape) if grad is None else grad
        self._kernels.scatter_add_rows(d_matrix, index, d_rows.contiguous(), *scale)
        return d_matrix if grad is None else None


class GatherRowsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, index: Tensor, kernels: Any) -> Tensor:
        ctx.save_for_backward(index)
        ctx.source = _GatherSource(matrix, kernels)
        return matrix.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.source.compute_gradient(*ctx.saved_tensors, d_rows), None, None


class EmbedTokensFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        token_embedding: Tensor,
        tokens: Tensor,
        position_embedding: Tensor,
        positions: Tensor,
        scale: float,
        kernels: Any,
    ) -> Tensor:
        ctx.save_for_backward(tokens, positions)
        ctx.token_source, ctx.scale = _GatherSource(token_embedding, kernels), scale
        ctx.position_source = _GatherSource(position_embedding, kernels)
        return kernels.embed_tokens(token_embedding, tokens, position_embedding, positions, scale)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        tokens, positions = ctx.saved_tensors
        d_token_embedding = ctx.token_source.compute_gradient(tokens, d_rows, ctx.scale)
        d_position_embedding = ctx.position_source.compute_gradient(positions, d_rows)
        return d_token_embedding, None, d_position_embedding, None, None, None
