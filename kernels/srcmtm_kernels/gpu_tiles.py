"""The tiles of the Triton matmuls that have a fused epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from srcmtm_kernels.backend import HOPPER, get_compute_capability
from srcmtm_kernels.gpu_launch import get_launch_options
from srcmtm_kernels.gpu_rows import index_rows


@triton.jit
def load_tile(
    matrix: tl.tensor,
    first_row: int,
    first_column: int,
    row_count: int,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:
    """Zero-padded. `matrix` is a tensor descriptor with USE_TMA, and otherwise a pointer."""
    if USE_TMA:
        tile = matrix.load([first_row, first_column])
    else:
        _, offsets, mask = index_rows(
            first_row, row_count, first_column + tl.arange(0, BLOCK_N), WIDTH, BLOCK_M
        )
        tile = tl.load(matrix + offsets, mask, other=0.0)
    return tile


@triton.jit
def multiply_tile(
    x: tl.tensor,
    weight: tl.tensor,
    first_row: int,
    first_column: int,
    row_count: int,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:
    """A tile of x @ weight.T, in float32."""
    tile = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, BLOCK_K):
        left = load_tile(x, first_row, k, row_count, K, BLOCK_M, BLOCK_K, USE_TMA)
        right = load_tile(weight, first_column, k, WIDTH, K, BLOCK_N, BLOCK_K, USE_TMA)
        tile = tl.dot(left, tl.trans(right), tile)
    return tile


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    uses_tma: bool
    """Hopper's Tensor Memory Accelerator. Triton's emulation of it on earlier GPUs is slow."""

    def count_tiles(self, out: Tensor) -> int:
        return triton.cdiv(len(out), self.block_m) * triton.cdiv(out.shape[1], self.block_n)

    def wrap_operand(self, matrix: Tensor, *tile: int) -> Tensor | TensorDescriptor:
        if not self.uses_tma:
            return matrix
        return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], list(tile))

    def get_settings(self) -> dict[str, int]:
        sizes = {"BLOCK_M": self.block_m, "BLOCK_N": self.block_n, "BLOCK_K": self.block_k}
        options = {"USE_TMA": self.uses_tma, "num_stages": self.stages}
        return sizes | options | get_launch_options(self.warps)


_HOPPER_CONFIG = TileConfig(128, 128, 64, 8, 3, True)
_AMPERE_CONFIG = TileConfig(128, 128, 32, 8, 4, False)


def select_large_config(like: Tensor) -> TileConfig:
    return _HOPPER_CONFIG if get_compute_capability(like) >= HOPPER else _AMPERE_CONFIG
