"""Programmatic dependent launch: on Hopper, a kernel starts while the previous one still runs.

A kernel that is launched with these options must call `wait_for_inputs` before any store, and
before it loads anything that the previous kernel may write. So it can load weights in advance.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from srcmtm_kernels import gpu_launch
from srcmtm_kernels.backend import HOPPER, get_compute_capability, is_fusion_disabled

_IS_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
_PREFETCH_BYTES, _PREFETCH_BLOCK = tl.constexpr(64), tl.constexpr(256)


def get_overlap_options(warps: int, like: Tensor) -> dict[str, int]:
    """Only decoding overlaps its kernels, since they are as short as a launch's latency."""
    can_overlap = get_compute_capability(like) >= HOPPER and torch.is_inference_mode_enabled()
    options = {"launch_pdl": can_overlap and not is_fusion_disabled("overlap")}
    return gpu_launch.get_launch_options(warps) | options


@triton.jit
def wait_for_inputs() -> None:
    """Waits until the previous kernel has finished, and then lets the next kernel start."""
    if _IS_COMPILED and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_range(array: tl.tensor, begin: int, end: int) -> None:
    """Starts to move array[begin:end] to the L2 cache. That is safe before `wait_for_inputs`."""
    if _IS_COMPILED and cuda_capability_geq(9) and array is not None:
        STEP: tl.constexpr = 8 * _PREFETCH_BYTES // array.dtype.element_ty.primitive_bitwidth
        for first in range(begin, end, STEP * _PREFETCH_BLOCK):
            indices = tl.minimum(first + STEP * tl.arange(0, _PREFETCH_BLOCK), end - 1)
            addresses = (array + indices).to(tl.int64)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1
            )
