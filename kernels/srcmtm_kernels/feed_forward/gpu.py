"""The bias and activation of a feed-forward block, in Triton.

In 16 bits, a ReLU and its backward are matmul epilogues, and the ReLU mask is stored as one bit
per element. Other cases use a separate elementwise kernel after cuBLAS's matmul.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.gpu_launch import get_launch_options
from srcmtm_kernels.gpu_rows import index_rows, load_fp32
from srcmtm_kernels.gpu_tiles import TileConfig, load_tile, multiply_tile, select_large_config

_BLOCK_M, _BLOCK_N = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _compute_normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def apply_activation(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "gelu":
        x *= _compute_normal_cdf(x)
    elif ACTIVATION == "swish":
        x *= tl.sigmoid(x)
    return x


@triton.jit(do_not_specialize=["row_count"])
def activation_forward_kernel(
    inner: tl.tensor,
    bias: tl.tensor,
    activated: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * _BLOCK_N + tl.arange(0, _BLOCK_N)
    _, offsets, mask = index_rows(tl.program_id(0) * _BLOCK_M, row_count, columns, WIDTH, _BLOCK_M)
    x = load_fp32(inner + offsets, mask) + load_fp32(bias + columns, columns < WIDTH)[None, :]
    tl.store(activated + offsets, apply_activation(x, ACTIVATION), mask)


@triton.jit(do_not_specialize=["row_count"])
def activation_backward_kernel(
    inner: tl.tensor,
    bias: tl.tensor,
    gradient: tl.tensor,
    partials: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * _BLOCK_N + tl.arange(0, _BLOCK_N)
    d_bias = tl.zeros([_BLOCK_M, _BLOCK_N], tl.float32)
    for first_row in range(tl.program_id(0) * _BLOCK_M, row_count, tl.num_programs(0) * _BLOCK_M):
        _, offsets, mask = index_rows(first_row, row_count, columns, WIDTH, _BLOCK_M)
        x, upstream = load_fp32(inner + offsets, mask), load_fp32(gradient + offsets, mask)
        if ACTIVATION == "relu":
            d_inner = tl.where(x > 0, upstream, 0.0)
        else:
            x += load_fp32(bias + columns, columns < WIDTH)[None, :]
            if ACTIVATION == "gelu":
                slope = _compute_normal_cdf(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
            else:
                slope = tl.sigmoid(x) * (1 + x * tl.sigmoid(-x))
            d_inner = upstream * slope
        tl.store(gradient + offsets, d_inner, mask)
        d_bias += d_inner
    tl.store(partials + tl.program_id(0) * WIDTH + columns, tl.sum(d_bias, 0), columns < WIDTH)


def activation_forward(inner: Tensor, bias: Tensor, activation: str, activated: Tensor) -> None:
    grid = triton.cdiv(len(inner), _BLOCK_M.value), triton.cdiv(inner.shape[1], _BLOCK_N.value)
    activation_forward_kernel[grid](
        inner, bias, activated, *inner.shape, activation, **get_launch_options(8)
    )


def activation_backward(
    inner: Tensor, bias: Tensor, activation: str, gradient: Tensor, partials: Tensor
) -> None:
    activation_backward_kernel[len(partials), triton.cdiv(inner.shape[1], _BLOCK_N.value)](
        inner, bias, gradient, partials, *inner.shape, activation, **get_launch_options(8)
    )


@triton.jit
def _store_tile(
    matrix: tl.tensor,
    first_row: int,
    first_column: int,
    row_count: int,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
    USE_TMA: tl.constexpr,
) -> None:
    if USE_TMA:
        matrix.store([first_row, first_column], tile.to(matrix.dtype))
    else:
        columns = first_column + tl.arange(0, tile.shape[1])
        _, offsets, mask = index_rows(first_row, row_count, columns, WIDTH, tile.shape[0])
        tl.store(matrix + offsets, tile, mask)


@triton.jit
def _locate_tile(
    WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[int, int]:
    """The origin of this program's tile. Adjacent programs share rows, for L2 cache hits."""
    GRID_N: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    return tl.program_id(0) // GRID_N * BLOCK_M, tl.program_id(0) % GRID_N * BLOCK_N


@triton.jit
def _locate_mask_words(
    relu_mask: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a tile's mask words, [BLOCK_M, 8], and each column's bit in its word.

    A word holds every eighth column, because one thread has all of those after a matmul.
    """
    words = tl.arange(0, BLOCK_M)[:, None] * 8 + tl.arange(0, 8)[None, :]
    bits = 1 << tl.arange(0, BLOCK_N // 8)
    return relu_mask + tl.program_id(0).to(tl.int64) * (BLOCK_M * 8) + words, bits[None, :, None]


@triton.jit(do_not_specialize=["row_count"])
def linear_relu_forward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    activated: tl.tensor,
    relu_mask: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    first_row, first_column = _locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    tile = multiply_tile(
        x, weight, first_row, first_column, row_count, WIDTH, K, BLOCK_M, BLOCK_N, BLOCK_K, USE_TMA
    )
    columns = first_column + tl.arange(0, BLOCK_N)
    tile += load_fp32(bias + columns, columns < WIDTH)[None, :]
    _store_tile(
        activated, first_row, first_column, row_count, WIDTH, tl.where(tile < 0, 0.0, tile), USE_TMA
    )
    if relu_mask is not None:
        words, bits = _locate_mask_words(relu_mask, BLOCK_M, BLOCK_N)
        tl.store(
            words, tl.sum(tl.where(tl.reshape(tile, [BLOCK_M, BLOCK_N // 8, 8]) > 0, bits, 0), 1)
        )


@triton.jit(do_not_specialize=["row_count"])
def linear_relu_backward_kernel(
    d_out: tl.tensor,
    down_projection: tl.tensor,
    relu_mask: tl.tensor,
    d_inner: tl.tensor,
    partials: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> None:
    words, bits = _locate_mask_words(relu_mask, BLOCK_M, BLOCK_N)
    packed = tl.load(words).to(tl.int32)
    first_row, first_column = _locate_tile(WIDTH, BLOCK_M, BLOCK_N)
    tile = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, BLOCK_K):
        left = load_tile(d_out, first_row, k, row_count, K, BLOCK_M, BLOCK_K, USE_TMA)
        right = load_tile(down_projection, k, first_column, K, WIDTH, BLOCK_K, BLOCK_N, USE_TMA)
        tile = tl.dot(left, right, tile)
    tile = tl.where(tl.reshape((packed[:, None, :] & bits) != 0, [BLOCK_M, BLOCK_N]), tile, 0.0)
    _store_tile(d_inner, first_row, first_column, row_count, WIDTH, tile, USE_TMA)
    columns = first_column + tl.arange(0, BLOCK_N)
    tl.store(partials + first_row // BLOCK_M * WIDTH + columns, tl.sum(tile, 0), columns < WIDTH)


_SMALL_CONFIG, _MAX_SMALL_ROWS = TileConfig(64, 32, 128, 4, 4, False), 512
"""With so few rows, large tiles would leave most of the GPU idle."""


def linear_relu_forward(
    x: Tensor, weight: Tensor, bias: Tensor, saves_mask: bool
) -> tuple[Tensor, Tensor | None]:
    config = select_large_config(x) if saves_mask or len(x) > _MAX_SMALL_ROWS else _SMALL_CONFIG
    block_m, block_n, block_k, *_ = config
    activated, relu_mask = x.new_empty((len(x), len(weight))), None
    if saves_mask:
        mask_dtype = torch.int16 if block_n <= 128 else torch.int32
        relu_mask = x.new_empty((config.count_tiles(activated), block_m, 8), dtype=mask_dtype)
    operands = (
        config.wrap_operand(x, block_m, block_k),
        config.wrap_operand(weight, block_n, block_k),
    )
    outputs = config.wrap_operand(activated, block_m, block_n), relu_mask
    linear_relu_forward_kernel[(config.count_tiles(activated),)](
        *operands, bias, *outputs, len(x), *weight.shape, **config.get_settings()
    )
    return activated, relu_mask


def linear_relu_backward(
    d_out: Tensor, down_projection: Tensor, relu_mask: Tensor
) -> tuple[Tensor, Tensor]:
    config, (k, width) = select_large_config(d_out), down_projection.shape
    block_m, block_n, block_k, *_ = config
    d_inner = d_out.new_empty((len(d_out), width))
    partials = d_out.new_empty((triton.cdiv(len(d_out), block_m), width), dtype=torch.float32)
    operands = (
        config.wrap_operand(d_out, block_m, block_k),
        config.wrap_operand(down_projection, block_k, block_n),
    )
    outputs = config.wrap_operand(d_inner, block_m, block_n), partials
    linear_relu_backward_kernel[(config.count_tiles(d_inner),)](
        *operands, relu_mask, *outputs, len(d_out), width, k, **config.get_settings()
    )
    return d_inner, partials
