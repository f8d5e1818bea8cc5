"""Row lookup with a sparse backward, for embeddings and for selecting masked rows."""

from typing import Any

lazy import torch
lazy from torch import Tensor

from srcmtm_kernels.arguments import check_tensor, make_contiguous
from srcmtm_kernels.backend import CPU_VECTOR_WIDTH, is_fusion_disabled, is_gpu, select_backend
from srcmtm_kernels.tracer import make_traceable
lazy from srcmtm_kernels.gather_rows import reference
lazy from srcmtm_kernels.gather_rows.autograd import EmbedTokensFunction, GatherRowsFunction


@make_traceable
def gather_rows(matrix: Tensor, index: Tensor) -> Tensor:
    """matrix[index]."""
    check_tensor("index", index, index.shape[:1], torch.int32, matrix)
    kernels = _select_kernels(matrix)
    if kernels is None:
        return reference.gather_rows(matrix, index)
    return GatherRowsFunction.apply(matrix, index.contiguous(), kernels)


@make_traceable
def embed_tokens(
    token_embedding: Tensor,
    tokens: Tensor,
    position_embedding: Tensor,
    positions: Tensor,
    token_scale: float,
) -> Tensor:
    """position_embedding[positions] + token_scale * token_embedding[tokens]: one GPU kernel."""
    is_fused = is_gpu(tokens) and not is_fusion_disabled("embed")
    kernels = _select_kernels(token_embedding) if is_fused else None
    if kernels is None:
        embedded = gather_rows(position_embedding, positions)
        return embedded.add(gather_rows(token_embedding, tokens), alpha=token_scale)
    for name, index in (("tokens", tokens), ("positions", positions)):
        check_tensor(name, index, tokens.shape[:1], torch.int32, token_embedding)
    shape = len(position_embedding), token_embedding.shape[1]
    check_tensor("position_embedding", position_embedding, shape, token_embedding.dtype, tokens)
    inputs = map(make_contiguous, (token_embedding, tokens, position_embedding, positions))
    return EmbedTokensFunction.apply(*inputs, token_scale, kernels)


def _select_kernels(matrix: Tensor) -> Any:
    fits_cpu = matrix.shape[1] % CPU_VECTOR_WIDTH == 0
    return select_backend("gather_rows", matrix, fits_cpu=fits_cpu)[1]
