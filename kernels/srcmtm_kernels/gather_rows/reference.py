"""Row lookup in plain PyTorch."""

from torch import Tensor

from srcmtm_kernels.arguments import upcast_tensor


def gather_rows(matrix: Tensor, index: Tensor) -> Tensor:
    # Upcast, so that a frequent row's gradient is not summed in 16 bits.
    return upcast_tensor(matrix).index_select(0, index).to(matrix.dtype)


def embed_tokens(
    token_embedding: Tensor,
    tokens: Tensor,
    position_embedding: Tensor,
    positions: Tensor,
    token_scale: float,
) -> Tensor:
    embedded = gather_rows(position_embedding, positions)
    return embedded.add(gather_rows(token_embedding, tokens), alpha=token_scale)


def scatter_add_rows(matrix: Tensor, index: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    matrix.index_add_(0, index, rows.to(matrix.dtype), alpha=scale)
