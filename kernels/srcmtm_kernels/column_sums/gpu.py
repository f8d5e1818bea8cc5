"""Column sums in Triton. One program sums each column, so the result is deterministic."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.gpu_launch import get_launch_options

_BLOCK_M, _BLOCK_N = tl.constexpr(512), tl.constexpr(16)


@triton.jit
def _write_vector(
    out: tl.tensor,
    indices: tl.tensor,
    sums: tl.tensor,
    SIZE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    if out is not None:
        mask = (indices >= 0) & (indices < SIZE)
        if ACCUMULATE:
            sums += tl.load(out + indices, mask, other=0.0)
        tl.store(out + indices, sums, mask)


@triton.jit(do_not_specialize=["row_count"])
def column_sums_kernel(
    partials: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    row_count: int,
    WIDTH: tl.constexpr,
    FIRST_SIZE: tl.constexpr,
    SECOND_SIZE: tl.constexpr,
    THIRD_SIZE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * _BLOCK_N + tl.arange(0, _BLOCK_N)
    block = tl.zeros([_BLOCK_M, _BLOCK_N], tl.float32)
    for first_row in range(0, row_count, _BLOCK_M):
        rows = first_row + tl.arange(0, _BLOCK_M)
        mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
        block += tl.load(partials + rows[:, None] * WIDTH + columns[None, :], mask, other=0.0)
    sums = tl.sum(block, 0)
    _write_vector(first, columns, sums, FIRST_SIZE, ACCUMULATE)
    _write_vector(second, columns - FIRST_SIZE, sums, SECOND_SIZE, ACCUMULATE)
    _write_vector(third, columns - FIRST_SIZE - SECOND_SIZE, sums, THIRD_SIZE, ACCUMULATE)


def write_sums(
    partials: Tensor, sizes: Sequence[int], outputs: Sequence[Tensor | None], accumulate: bool
) -> None:
    padded_outputs, padded_sizes = [*outputs, None, None][:3], [*sizes, 0, 0][:3]
    column_sums_kernel[(triton.cdiv(sum(sizes), _BLOCK_N.value),)](
        partials,
        *padded_outputs,
        *partials.shape,
        *padded_sizes,
        accumulate,
        **get_launch_options(8),
    )
