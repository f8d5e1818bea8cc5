"""`CudaGraph`, on small functions."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from srcmtm.runtime.cuda.capture import CudaGraph
from srcmtm.runtime.cuda.staging import StagingBuffer

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


class GraphInputs(NamedTuple):
    arrays: Any
    tensors: Any
    on_device: Any
    scale: int


@pytest.fixture(autouse=True)
def _inference_mode():
    with torch.inference_mode():
        yield


def make_mixed_inputs(value):
    arrays = (
        np.arange(5, dtype=np.int32) + value,
        (np.arange(3) < value, np.zeros((0, 4), np.int64), np.array(value / 2)),
        np.arange(12, dtype=np.float32).reshape(3, 4).T * value,
    )
    tensors = torch.full((2, 3), value, dtype=torch.bfloat16), torch.tensor(value), None
    return GraphInputs(arrays, tensors, torch.full((4,), value, device=GPU), 3)


def sum_inputs(inputs):
    counts, (flags, empty, scalar), matrix = inputs.arrays
    leaves = counts, flags, empty, scalar, matrix[1], *inputs.tensors[:2], inputs.on_device
    return inputs.scale * sum(leaf.sum() for leaf in leaves)


def make_doubling_graph():
    graph = CudaGraph(lambda array: array * 2, GPU)
    graph(np.ones(3))
    return graph


def test_inputs_of_every_type_reach_function():
    graph = CudaGraph(sum_inputs, GPU)
    for value in (1, 2, 3):
        assert graph(make_mixed_inputs(value)).item() == 3 * (10 + 32.5 * value)
    assert graph.capture_count == 1
    assert graph.static_inputs.arrays[2].tolist() == make_mixed_inputs(3).arrays[2].tolist()
    assert graph.static_inputs.arrays[1][0].dtype == torch.bool


def test_call_is_one_copy_and_one_launch(simulated_gpu):
    graph = CudaGraph(lambda inputs: inputs[0][0] + 1, GPU)
    graph(make_mixed_inputs(1)[:2]).cpu()
    inputs = make_mixed_inputs(2)[:2]
    with simulated_gpu.count_operations() as counts:
        graph(inputs)
    assert (counts.copies_to_device, counts.launches, counts.waits) == (1, 1, 0)


def test_consecutive_calls_do_not_overwrite_pending_copy():
    graph = make_doubling_graph()
    results = [graph(np.full(3, float(value))).clone() for value in range(20)]
    assert [result[0].item() for result in results] == list(range(0, 40, 2))


def test_replay_uses_modified_inputs():
    graph = CudaGraph(lambda array: array.add_(1), GPU)
    for _ in range(2):
        assert graph(np.zeros(1)).item() == 1
        assert [graph.replay().item(), graph.static_inputs.item()] == [2, 2]


@pytest.mark.parametrize(
    "other", [(np.ones(3), 2), (np.ones(2, np.float32), 2), (np.ones(2), 5), (torch.ones(2), 2)]
)
def test_changed_shape_dtype_or_constant_recaptures(other):
    graph = CudaGraph(lambda inputs: inputs[0] * inputs[1], GPU)
    graph((np.ones(2), 2))
    for _ in range(2):
        assert graph(other).tolist() == (other[0] * other[1]).tolist()
    assert graph.capture_count == 2


def test_write_to_one_input_does_not_invalidate_another_for_autograd():
    with torch.inference_mode(False):
        kept, changed = StagingBuffer((np.ones(2), np.ones(2)), GPU).static_inputs
        weight = torch.ones(2, device=GPU, requires_grad=True)
        loss = (kept.fill_(3) * weight).sum()
        changed.zero_()
        assert torch.autograd.grad(loss, weight)[0].tolist() == [3, 3]


def test_graphs_share_stream_and_pool_but_not_results():
    graphs = [make_doubling_graph() for _ in range(40)]
    results = [graph(np.full(3, float(value))) for value, graph in enumerate(graphs)]
    assert [result[0].item() for result in results] == list(range(0, 80, 2))
    assert len({(graph._pool.stream, graph._graph.pool()) for graph in graphs}) == 1
    del graphs
    assert make_doubling_graph().replay().tolist() == [
        2,
        2,
        2,
    ]  # The pool was freed with its last graph.


def test_training_uses_private_pool_and_frees_dropped_graphs():
    decoding, dropped = make_doubling_graph(), make_doubling_graph()
    dropped.cycle, dropped = dropped, weakref.ref(dropped._graph)
    with torch.inference_mode(False):
        training = make_doubling_graph()
    assert training._graph.pool() != decoding._graph.pool()
    assert dropped() is None


def test_graph_collected_during_capture_is_destroyed_afterwards():
    garbage = [make_doubling_graph()]
    garbage[0].cycle, other = garbage[0], weakref.ref(garbage[0]._graph)

    def collect_garbage(array):
        if torch.cuda.is_current_stream_capturing():
            garbage.clear()
            gc.collect()
            assert other() is not None
        return array + 1

    assert CudaGraph(collect_garbage, GPU)(np.ones(1)).item() == 2
    assert other() is None


def test_failed_capture_leaves_device_usable():
    def fail_in_capture(array):
        array.add_(1)
        if torch.cuda.is_current_stream_capturing():
            raise KeyError

    with pytest.raises(KeyError):
        CudaGraph(fail_in_capture, GPU)(np.ones(1))
    assert make_doubling_graph().replay().tolist() == [2, 2, 2]


def test_concurrent_captures_are_serialized():
    capturing, second_started = threading.Event(), threading.Event()

    def add_slowly(array):
        if torch.cuda.is_current_stream_capturing():
            capturing.set()
            second_started.wait(0.3)  # Times out, since the second waits for the lock.
        return array + 1

    def add_quickly(array):
        second_started.set()
        return array + 2

    @torch.inference_mode()
    def run(function):
        graph = CudaGraph(function, GPU)
        return [graph(np.full(1, value)).item() for value in (1, 2)]

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, add_slowly)
        assert capturing.wait(60)
        assert [pool.submit(run, add_quickly).result(), first.result()] == [[3, 4], [2, 3]]


def test_capture_never_synchronizes(simulated_gpu):
    with simulated_gpu.count_operations() as counts:
        make_doubling_graph()
    assert (counts.captures, counts.waits) == (1, 0)


def test_graph_runs_on_its_device(simulated_gpu):
    graph = CudaGraph(lambda array: array * torch.cuda.current_device(), torch.device("cuda", 1))
    results = [graph(np.ones(1)) for _ in range(2)]
    assert (results[1].item(), results[1].device.index, torch.cuda.current_device()) == (1, 1, 0)
