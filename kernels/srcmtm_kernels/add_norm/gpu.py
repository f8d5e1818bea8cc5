"""add_norm in Triton. The backward recomputes the dropout mask, so no mask is stored."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs
from srcmtm_kernels.gpu_rng import apply_dropout
from srcmtm_kernels.gpu_rows import get_row_settings, index_rows, load_fp32


@triton.jit
def _standardize(
    values: tl.tensor, mask: tl.tensor, epsilon: float, WIDTH: tl.constexpr, IS_RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    mean = 0.0 if IS_RMS else (tl.sum(values, 1) / WIDTH)[:, None]
    centered = tl.where(mask, values - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centered * centered, 1) / WIDTH + epsilon)[:, None]
    return centered * rstd, rstd


@triton.jit
def load_vector(vector: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """As a matrix of one row. A missing vector is 0."""
    return 0.0 if vector is None else load_fp32(vector + columns, columns < WIDTH)[None, :]


@triton.jit
def load_norm_vectors(args: tl.tuple, WIDTH: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    columns = tl.arange(0, BLOCK_N)
    bias, weights = load_vector(args[1], columns, WIDTH), load_vector(args[3], columns, WIDTH)
    biases = load_vector(args[4], columns, WIDTH)
    return bias, weights, biases


@triton.jit
def compute_add_norm(
    args: tl.tuple,
    vectors: tl.tuple,
    first_row: int,
    row_count: int,
    stores_outputs: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns a block of normed rows. `args` are the forward kernel's first arguments."""
    branch, bias, residual, _, norm_bias, keys, site, rate, epsilon, total, normed = args
    columns = tl.arange(0, BLOCK_N)
    rows, offsets, mask = index_rows(first_row, row_count, columns, WIDTH, BLOCK_M)
    values = load_fp32(branch + offsets, mask)
    if bias is not None:
        values += vectors[0]
    if keys is not None:
        values = apply_dropout(
            values, tl.load(keys + rows, rows < row_count, other=0), columns, site, rate
        )
    if residual is not None:
        values += load_fp32(residual + offsets, mask)
    values = values.to(total.dtype.element_ty)  # Rounded, as the backward will read it.
    x_hat, _ = _standardize(values.to(tl.float32), mask, epsilon, WIDTH, norm_bias is None)
    result = (x_hat * vectors[1] + vectors[2]).to(normed.dtype.element_ty)
    is_stored = mask & (rows < tl.where(stores_outputs, row_count, 0))[:, None]
    tl.store(total + offsets, values, is_stored)
    tl.store(normed + offsets, result, is_stored)
    return result


@triton.jit(do_not_specialize=["row_count", "site"])
def add_norm_forward_kernel(
    branch: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    keys: tl.tensor,
    site: int,
    rate: float,
    epsilon: float,
    total: tl.tensor,
    normed: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    wait_for_inputs()
    args = branch, bias, residual, norm_weight, norm_bias, keys, site, rate, epsilon, total, normed
    vectors = load_norm_vectors(args, WIDTH, BLOCK_N)
    compute_add_norm(
        args, vectors, tl.program_id(0) * BLOCK_M, row_count, True, WIDTH, BLOCK_M, BLOCK_N
    )


@triton.jit(do_not_specialize=["row_count", "site"])
def add_norm_backward_kernel(
    total: tl.tensor,
    norm_weight: tl.tensor,
    d_total: tl.tensor,
    d_normed: tl.tensor,
    keys: tl.tensor,
    site: int,
    rate: float,
    epsilon: float,
    d_branch: tl.tensor,
    d_residual: tl.tensor,
    partials: tl.tensor,
    row_count: int,
    IS_RMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_N)
    weights = load_fp32(norm_weight + columns, columns < WIDTH)[None, :]
    d_bias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    d_norm_weight = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    d_norm_bias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    step = tl.num_programs(0) * BLOCK_M
    for first_row in tl.range(tl.program_id(0) * BLOCK_M, row_count, step, num_stages=3):
        rows, offsets, mask = index_rows(first_row, row_count, columns, WIDTH, BLOCK_M)
        x_hat, rstd = _standardize(load_fp32(total + offsets, mask), mask, epsilon, WIDTH, IS_RMS)
        upstream = load_fp32(d_normed + offsets, mask)
        d_norm_weight += upstream * x_hat
        d_norm_bias += upstream
        d_x_hat = upstream * weights
        d_mean = 0.0 if IS_RMS else (tl.sum(d_x_hat, 1) / WIDTH)[:, None]
        d_projection = tl.sum(d_x_hat * x_hat, 1) / WIDTH
        gradient = (d_x_hat - d_mean - x_hat * d_projection[:, None]) * rstd
        if d_total is not None:
            gradient += load_fp32(d_total + offsets, mask)
        if d_residual is not None:
            tl.store(d_residual + offsets, gradient, mask)
        if keys is not None:
            row_keys = tl.load(keys + rows, rows < row_count, other=0)
            gradient = apply_dropout(gradient, row_keys, columns, site, rate)
        tl.store(d_branch + offsets, gradient, mask)
        d_bias += gradient
    sums = partials + tl.program_id(0).to(tl.int64) * (3 * WIDTH) + columns
    tl.store(sums, tl.sum(d_bias, 0), columns < WIDTH)
    tl.store(sums + WIDTH, tl.sum(d_norm_weight, 0), columns < WIDTH)
    tl.store(sums + 2 * WIDTH, tl.sum(d_norm_bias, 0), columns < WIDTH)


def forward(branch: Tensor, *args: Tensor | float | None) -> None:
    row_count, width = branch.shape
    settings = get_row_settings(width)
    settings |= get_overlap_options(settings["num_warps"], branch)
    add_norm_forward_kernel[(triton.cdiv(row_count, settings["BLOCK_M"]),)](
        branch, *args, row_count, **settings
    )


def backward(total: Tensor, *args: Any, is_rms: bool = False) -> None:
    (row_count, width), partials = total.shape, args[-1]
    # In float32, ptxas would spill a few bytes to fit one more block on an SM.
    limit = {"maxnreg": 255} if total.element_size() == 4 else {}
    add_norm_backward_kernel[(len(partials),)](
        total, *args, row_count, is_rms, **get_row_settings(width), **limit
    )
