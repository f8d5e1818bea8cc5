"""small_linear in Triton. Each program normalizes its rows again, which saves a launch."""

import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.add_norm.gpu import compute_add_norm, load_norm_vectors, load_vector
from srcmtm_kernels.feed_forward.gpu import apply_activation
from srcmtm_kernels.gpu_overlap import get_overlap_options, prefetch_range, wait_for_inputs
from srcmtm_kernels.gpu_rows import index_rows
from srcmtm_kernels.small_linear import NormArgs


@triton.jit
def _load_slices(
    matrix: tl.tensor,
    rows: tl.tensor,
    row_end: int,
    first: int,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """The columns from `first`, as [rows, BLOCK_K] or [SPLIT_K, rows, BLOCK_K / SPLIT_K]."""
    if SPLIT_K == 1:
        rows, inner = rows[:, None], first + tl.arange(0, BLOCK_K)[None, :]
    else:
        SIZE: tl.constexpr = BLOCK_K // SPLIT_K
        starts = first + SIZE * tl.arange(0, SPLIT_K)[:, None, None]
        rows, inner = rows[None, :, None], starts + tl.arange(0, SIZE)[None, None, :]
    return tl.load(matrix + rows * K + inner, (rows < row_end) & (inner < K), other=0.0)


@triton.jit
def load_parameters(
    operands: tl.tuple,
    first_column: int,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tl.tuple:
    """What `project_rows` can load in advance. Weights of more than one block are only prefetched.

    Triton waits for each of these loads in turn, so the prefetches start all of them first.
    """
    end_column = tl.minimum(first_column + BLOCK_N, N)
    prefetch_range(operands[2], first_column * K, end_column * K)
    prefetch_range(operands[3], first_column, end_column)
    vectors, weights, columns = 0, 0, first_column + tl.arange(0, BLOCK_N)
    if operands[1][0] is not None:
        prefetch_range(operands[1][3], 0, K)
        prefetch_range(operands[1][4], 0, K)
        vectors = load_norm_vectors(operands[1], K, BLOCK_K)
    if K <= BLOCK_K:
        weights = tl.trans(_load_slices(operands[2], columns, N, 0, K, BLOCK_K, SPLIT_K))
    bias = load_vector(operands[3], columns, N)
    return columns, weights, bias, vectors


@triton.jit
def project_rows(
    operands: tl.tuple,
    parameters: tl.tuple,
    first_row: int,
    row_end: int,
    stores_norm: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> tl.tensor:
    """A tile of x @ weight.T + bias. With a norm, BLOCK_K must be at least K.

    Each warp sums one of SPLIT_K slices, since a chain of dependent matrix instructions is slow.
    """
    columns, weights, bias, vectors = parameters
    rows = first_row + tl.arange(0, BLOCK_M)
    if operands[1][0] is not None:
        x = compute_add_norm(
            operands[1], vectors, first_row, row_end, stores_norm, K, BLOCK_M, BLOCK_K
        )
        if SPLIT_K > 1:
            x = tl.permute(tl.reshape(x, [BLOCK_M, SPLIT_K, BLOCK_K // SPLIT_K]), 1, 0, 2)
        sums = tl.dot(x, weights)
    elif K <= BLOCK_K:
        sums = tl.dot(_load_slices(operands[0], rows, row_end, 0, K, BLOCK_K, SPLIT_K), weights)
    else:
        sums = tl.zeros([BLOCK_M, columns.shape[0]], tl.float32)
        if SPLIT_K > 1:
            sums = tl.zeros([SPLIT_K, BLOCK_M, columns.shape[0]], tl.float32)
        for first in range(0, K, BLOCK_K):
            left = _load_slices(operands[0], rows, row_end, first, K, BLOCK_K, SPLIT_K)
            right = _load_slices(operands[2], columns, N, first, K, BLOCK_K, SPLIT_K)
            sums = tl.dot(left, tl.trans(right), sums)
    return (sums if SPLIT_K == 1 else tl.sum(sums, 0)) + bias


@triton.jit(do_not_specialize=["row_count"])
def small_linear_kernel(
    operands: tl.tuple,
    out: tl.tensor,
    row_count: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
) -> None:
    first_column, first_row = tl.program_id(0) * BLOCK_N, tl.program_id(1) * BLOCK_M
    parameters = load_parameters(operands, first_column, N, K, BLOCK_N, BLOCK_K, SPLIT_K)
    wait_for_inputs()
    tile = project_rows(
        operands,
        parameters,
        first_row,
        row_count,
        first_column == 0,
        N,
        K,
        BLOCK_M,
        BLOCK_K,
        SPLIT_K,
    )
    _, offsets, mask = index_rows(first_row, row_count, parameters[0], N, BLOCK_M)
    tl.store(out + offsets, apply_activation(tile, ACTIVATION), mask)


def pack_operands(
    x: Tensor, norm: NormArgs | None, weight: Tensor, bias: Tensor | None
) -> tuple[object, ...]:
    """Triton 3.6 cannot compare a tuple with None, so a missing tuple is `(None,)`."""
    return x, tuple(norm or [None]), weight, bias


def get_block_k(width: int) -> int:
    return max(128, triton.next_power_of_2(width))


def get_settings(row_count: int, n: int, k: int, has_norm: bool) -> dict[str, int]:
    """Small tiles, so that about one program runs on each multiprocessor."""
    block_k = get_block_k(k) if has_norm else min(get_block_k(k), 512)
    block_n = 32 if row_count * n > 32768 and block_k <= 512 and has_norm else 16
    sizes = {"BLOCK_M": 16, "BLOCK_N": block_n, "BLOCK_K": block_k, "SPLIT_K": 8 if has_norm else 4}
    return sizes | {"num_warps": 8 if has_norm else 4, "num_stages": 3}


def small_linear(
    x: Tensor,
    norm: NormArgs | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    out: Tensor,
) -> None:
    settings = get_settings(len(x), len(weight), weight.shape[1], norm is not None)
    settings |= get_overlap_options(settings["num_warps"], x)
    grid = triton.cdiv(len(weight), settings["BLOCK_N"]), triton.cdiv(len(x), settings["BLOCK_M"])
    operands = pack_operands(x, norm, weight, bias)
    small_linear_kernel[grid](operands, out, len(x), *weight.shape, activation, **settings)
