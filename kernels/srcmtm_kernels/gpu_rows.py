"""Helpers for the Triton kernels that process whole rows."""

import triton
import triton.language as tl

from srcmtm_kernels.gpu_launch import get_launch_options


def get_row_settings(width: int) -> dict[str, int]:
    """Blocks of 16 elements per thread: two 16-byte loads in flight, and no register spills."""
    block_n = max(64, triton.next_power_of_2(width))
    sizes = {"WIDTH": width, "BLOCK_N": block_n, "BLOCK_M": max(1, 2048 // block_n)}
    return sizes | get_launch_options(max(4, block_n // 512))


def get_vocab_settings(vocab_size: int, elements_per_warp: int = 512) -> dict[str, int]:
    """For kernels that launch one program per row of logits."""
    block = min(4096, triton.next_power_of_2(vocab_size))
    sizes = {"VOCAB_SIZE": vocab_size, "BLOCK": block}
    return sizes | get_launch_options(max(1, block // elements_per_warp))


@triton.jit
def index_rows(
    first_row: int, row_count: int, columns: tl.tensor, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's row indices, its 64-bit offsets in a contiguous matrix, and its bounds mask."""
    rows = first_row + tl.arange(0, BLOCK_M)
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return rows, offsets, (rows < row_count)[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)
