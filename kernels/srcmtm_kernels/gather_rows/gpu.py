"""Row lookups in Triton. Gradients are added by atomics, so their order of summation varies."""

import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.gpu_launch import get_launch_options
from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs

_BLOCK_M, _BLOCK_N = tl.constexpr(8), tl.constexpr(256)


@triton.jit
def _index_block(row_count: int, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    columns = tl.program_id(1) * _BLOCK_N + tl.arange(0, _BLOCK_N)[None, :]
    return rows, columns, (rows < row_count) & (columns < WIDTH)


@triton.jit
def _load_indices(
    index: tl.tensor, rows: tl.tensor, row_count: int, matrix_row_count: int
) -> tuple[tl.tensor, tl.tensor]:
    """index[rows], and whether each is below `matrix_row_count` and not negative."""
    indices = tl.load(index + rows, rows < row_count, other=0).to(tl.int64)
    return indices, (indices >= 0) & (indices < matrix_row_count)


@triton.jit(do_not_specialize=["row_count", "vocab_size", "position_count"])
def embed_tokens_kernel(
    token_embedding: tl.tensor,
    tokens: tl.tensor,
    position_embedding: tl.tensor,
    positions: tl.tensor,
    token_scale: float,
    out: tl.tensor,
    row_count: int,
    vocab_size: int,
    position_count: int,
    WIDTH: tl.constexpr,
) -> None:
    wait_for_inputs()
    rows, columns, mask = _index_block(row_count, WIDTH)
    token, is_valid_token = _load_indices(tokens, rows, row_count, vocab_size)
    position, is_valid_position = _load_indices(positions, rows, row_count, position_count)
    token_vector = tl.load(
        token_embedding + token * WIDTH + columns, mask & is_valid_token, other=0.0
    )
    position_vector = tl.load(
        position_embedding + position * WIDTH + columns, mask & is_valid_position, other=0.0
    )
    embedded = position_vector.to(tl.float32) + token_scale * token_vector.to(tl.float32)
    # A kernel cannot raise an error, so an index that is out of range gives NaN.
    embedded = tl.where(is_valid_token & is_valid_position, embedded, float("nan"))
    tl.store(out + rows * WIDTH + columns, embedded, mask)


@triton.jit(do_not_specialize=["row_count", "matrix_row_count"])
def scatter_add_rows_kernel(
    matrix: tl.tensor,
    index: tl.tensor,
    addends: tl.tensor,
    scale: float,
    row_count: int,
    matrix_row_count: int,
    WIDTH: tl.constexpr,
) -> None:
    rows, columns, mask = _index_block(row_count, WIDTH)
    indices, is_valid = _load_indices(index, rows, row_count, matrix_row_count)
    values = scale * tl.load(addends + rows * WIDTH + columns, mask).to(tl.float32)
    values = values.to(matrix.dtype.element_ty)
    tl.atomic_add(matrix + indices * WIDTH + columns, values, mask & is_valid, sem="relaxed")


def _compute_grid(matrix: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(matrix), _BLOCK_M.value), triton.cdiv(matrix.shape[1], _BLOCK_N.value)


def embed_tokens(
    token_embedding: Tensor,
    tokens: Tensor,
    position_embedding: Tensor,
    positions: Tensor,
    token_scale: float,
) -> Tensor:
    out = token_embedding.new_empty((len(tokens), token_embedding.shape[1]))
    sizes = len(out), len(token_embedding), len(position_embedding), token_embedding.shape[1]
    embed_tokens_kernel[_compute_grid(out)](
        token_embedding,
        tokens,
        position_embedding,
        positions,
        token_scale,
        out,
        *sizes,
        **get_overlap_options(4, out),
    )
    return out


def scatter_add_rows(matrix: Tensor, index: Tensor, rows: Tensor, scale: float = 1.0) -> None:
    scatter_add_rows_kernel[_compute_grid(rows)](
        matrix, index, rows, scale, len(rows), *matrix.shape, **get_launch_options(4)
    )
