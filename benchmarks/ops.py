"""The sizes and the inputs that the benchmarks of single ops share."""

import torch

from benchmarks.workload import DEVICE, DTYPE, ON_GPU, sample_lengths

WIDTH, HEADS, VOCABULARY_SIZE = (512, 8, 32064) if ON_GPU else (256, 4, 8064)
LENGTHS = sample_lengths(49_152 if ON_GPU else 2048)
ROWS = int(LENGTHS.sum())
REPEATS = 20 if ON_GPU else 2


def make_leaf(*shape, dtype=DTYPE, scale=1.0):
    return (scale * torch.randn(shape, device=DEVICE, dtype=dtype)).requires_grad_()


def make_tokens(high, count=ROWS):
    return torch.randint(high, (count,), device=DEVICE, dtype=torch.int32)


def make_workload(function, row_count=ROWS, use_graph=ON_GPU):
    """On a GPU the repeats are one CUDA graph, or a short op would only time Python."""

    def run_repeats():
        for _ in range(REPEATS):
            function()

    workload = _capture_graph(run_repeats) if use_graph else run_repeats

    def run():
        workload()
        return REPEATS * row_count

    return run


def make_forward_backward(function, *inputs, row_count=ROWS, use_graph=ON_GPU):
    """A workload of forward and backward passes. `function` returns a list of outputs."""
    upstream = [torch.randn_like(output) for output in function(*inputs)]
    return make_workload(
        lambda: torch.autograd.grad(function(*inputs), inputs, upstream), row_count, use_graph
    )


def _capture_graph(function):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # Compiles the kernels.
    with torch.cuda.graph(graph, stream=stream):
        function()
    # The graph does not keep the function's tensors alive.
    return lambda _=function: graph.replay()
