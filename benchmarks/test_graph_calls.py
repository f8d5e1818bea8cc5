"""The cost of passing small inputs to a CUDA graph, against one copy for each input."""

import numpy as np
import pytest
import torch

from benchmarks.workload import DEVICE, ON_GPU
from srcmtm.runtime.cuda.capture import CudaGraph

CALLS = 200


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("kind", ["arrays", "tensors"])
@pytest.mark.parametrize("count", [10, 60])
@torch.inference_mode()
def test_staged_call_against_separate_copies(compare_rates, count, kind):
    arrays = tuple(np.arange(64 + index, dtype=np.int32) for index in range(count))
    tensors = tuple(map(torch.from_numpy, arrays))
    graph = CudaGraph(lambda inputs: inputs[0] + 1, DEVICE)

    def call_staged():
        for _ in range(CALLS):
            graph(arrays if kind == "arrays" else tensors)
        return CALLS

    def copy_separately():
        for _ in range(CALLS):
            for static_input, tensor in zip(graph.static_inputs, tensors, strict=True):
                static_input.copy_(tensor, non_blocking=True)
            graph.replay()
        return CALLS

    call_staged()
    compare_rates("calls", call_staged, {"a copy for each input": copy_separately})
