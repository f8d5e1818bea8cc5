"""Two simulated CUDA devices, so that the GPU's code path runs on any machine.

    with SimulatedGpu() as gpu:
        translator = Translator.load(directory, device="cuda")
        with gpu.count_operations() as counts:
            translator.translate(lines)

A device tensor is a CPU tensor whose storage is tagged with a device index. A graph is the
list of the operations that ran during its capture. These mistakes raise an error:
- tensors on two devices in one operation, or `.numpy()` of a device tensor;
- a kernel launched while another device is current;
- a wait, a host copy, another capture, or a graph's destruction during a capture;
- a write to pinned memory that a copy may still be reading.

These give a wrong result, as they would on a GPU:
- Python state that a capture baked into its graph;
- reading memory that is uninitialized, not yet copied to the host, or reused by a pool's graphs.

It cannot show speed, races between streams, memory use, NCCL, or a kernel's 16-bit arithmetic.
"""

from contextlib import ExitStack, contextmanager

import pytest

from srcmtm.runtime.cuda import capture
from tests.support.simulated_gpu import cuda_api, kernels, tensor_api
from tests.support.simulated_gpu.device import OperationCounts, queue
from tests.support.simulated_gpu.operations import DeviceMode

__all__ = ["OperationCounts", "SimulatedGpu"]


class SimulatedGpu:
    def __init__(self):
        self.interpreted = set()
        """Names of ops whose Triton kernels are interpreted, slowly, instead of substituted."""

    def __enter__(self):
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            kernels.install_patches(patch, self.interpreted)
            tensor_api.install_patches(patch)
            cuda_api.install_patches(patch)
            stack.callback(capture._get_shared_pool.cache_clear)  # It holds simulated streams.
            stack.enter_context(DeviceMode())
            self._installed = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._installed:
            queue.shut_down()

    @contextmanager
    def count_operations(self):
        """Yields `OperationCounts` of the device work in the block, from any thread."""
        counts = OperationCounts()
        queue.counters.append(counts)
        try:
            yield counts
        finally:
            queue.counters.remove(counts)
