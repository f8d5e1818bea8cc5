"""The simulated GPU detects the errors that it documents, and removes its patches on exit."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
lazy from triton.runtime.interpreter import GridExecutor

from srcmtm_kernels import backend
from srcmtm_kernels.add_norm import add_norm
from tests.support.backends import randn
from tests.support.runs import run_cli
from tests.support.simulated_gpu import SimulatedGpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is present")

SYNCHRONIZING_CALLS = {
    "item": lambda x: x[0].item(),
    "branch": lambda x: bool(x.sum() > 0),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "host index": lambda x: x[[0, 1]],
    "tensor from a list": lambda x: x.new_tensor([1.0]),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
}


def make_ones(device="cuda"):
    return torch.ones(3, device=device)


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def run_add_norm(device, dtype=torch.float32, width=16):
    norm_weight = torch.ones(width, device=device)
    return add_norm(randn(3, width).to(device, dtype), None, None, norm_weight, norm_weight)[1]


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_tensors_on_two_devices_are_rejected(simulated_gpu, other, inference):
    with torch.inference_mode(inference):
        for operation in (torch.add, torch.matmul, lambda *pair: torch.cat(pair)):
            with pytest.raises(RuntimeError, match="same device"):
                operation(make_ones(), make_ones(other))
        assert (make_ones() * torch.tensor(2.0)).device == torch.device("cuda", 0)
        assert (make_ones() + make_ones(other).to("cuda")).tolist() == [2, 2, 2]


def test_the_host_cannot_read_device_memory(simulated_gpu):
    with pytest.raises(TypeError, match="numpy"):
        make_ones().numpy()
    with pytest.raises(RuntimeError, match="same device"):
        make_ones("cpu")[make_ones().long()]


def test_gradient_is_on_the_device_of_its_tensor(simulated_gpu):
    weight = make_ones("cuda:1").requires_grad_()
    weight.split(1)[0].sum().backward()  # Autograd creates zeros for the other chunks.
    assert (weight.grad.device, weight.grad.tolist()) == (weight.device, [1, 0, 0])


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("call_name", SYNCHRONIZING_CALLS)
def test_synchronization_is_counted_and_rejected_in_a_capture(simulated_gpu, call_name, inference):
    with torch.inference_mode(inference):
        x = make_ones()
        with simulated_gpu.count_operations() as counts:
            SYNCHRONIZING_CALLS[call_name](x)
        assert counts.waits == 1
        with pytest.raises(RuntimeError, match="during a capture"):
            capture_graph(lambda: SYNCHRONIZING_CALLS[call_name](x))


def test_host_copy_is_rejected_in_a_capture(simulated_gpu):
    with pytest.raises(RuntimeError, match="copy between the host and the device"):
        capture_graph(lambda: make_ones("cpu").to("cuda", non_blocking=True))


def test_capture_executes_nothing_and_freezes_python_state(simulated_gpu):
    x, step, host_scalar = make_ones(), 1, torch.tensor(1.0)
    graph, result = capture_graph(lambda: x.add_(step) * host_scalar)
    assert x.tolist() == [1, 1, 1]
    assert result.isnan().all()
    step = 100
    host_scalar.fill_(100)
    graph.replay()
    graph.replay()
    assert result.tolist() == [3, 3, 3]


def test_a_graph_overwrites_the_results_of_others_in_its_pool(simulated_gpu):
    x = make_ones()
    first, result = capture_graph(lambda: x + 1)
    second = torch.cuda.CUDAGraph()
    with torch.cuda.graph(second, pool=first.pool()):
        x.neg()
    first.replay()
    second.replay()
    assert result.isnan().all()


def test_a_graph_must_not_be_destroyed_during_a_capture(simulated_gpu):
    graphs = [capture_graph(make_ones)]
    with pytest.raises(RuntimeError, match="destroyed during a capture"):
        capture_graph(graphs.clear)


def test_another_thread_must_not_synchronize_during_a_capture(simulated_gpu):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: make_ones() + 1).result().is_cuda
        with pytest.raises(RuntimeError, match="any thread's capture"):
            capture_graph(lambda: pool.submit(torch.cuda.synchronize).result())


def test_a_kernel_needs_its_device_to_be_current(simulated_gpu):
    matrix = torch.ones(2, 16, device="cuda:1")
    kernel = backend.select_backend("feed_forward", make_ones())[1].activation_forward
    with pytest.raises(RuntimeError, match="on cuda:0 received a tensor on cuda:1"):
        kernel(matrix, matrix[0], False, matrix)
    with torch.cuda.device(1):
        kernel(matrix, matrix[0].clone(), False, matrix)
    assert matrix.sum().item() == 64


def test_asynchronous_copies_complete_at_synchronization(simulated_gpu):
    result = make_ones().to("cpu", non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert result.isnan().all()
    event.synchronize()
    assert result.tolist() == [1, 1, 1]

    pinned = make_ones("cpu").pin_memory()
    pinned.to("cuda", non_blocking=True)
    pinned.zero_()
    with pytest.raises(RuntimeError, match="in flight"):
        torch.cuda.synchronize()


def test_uninitialized_memory_is_poisoned(simulated_gpu):
    assert make_ones().new_empty(2).isnan().all()


def test_launches_copies_and_waits_are_counted(simulated_gpu):
    with simulated_gpu.count_operations() as counts:
        x = make_ones("cpu").to("cuda", non_blocking=True)
        x.view(1, 3).T.add_(1)
        graph, result = capture_graph(lambda: (x + 1) * 2)
        graph.replay()
        result.cpu()
    assert vars(counts) == {
        "launches": 2,
        "kernels": 3,
        "replays": 1,
        "captures": 1,
        "copies_to_device": 1,
        "copies_to_host": 1,
        "waits": 2,  # torch.cuda.graph synchronizes once.
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "interpreted"), [(16, False), (16, True), (10, False)])
def test_interpreter_runs_only_without_a_substitute(
    simulated_gpu, monkeypatch, no_fallback, dtype, width, interpreted
):
    grids, execute = [], GridExecutor.__call__
    monkeypatch.setattr(GridExecutor, "__call__", lambda *a, **k: grids.append(execute(*a, **k)))
    simulated_gpu.interpreted.update(["add_norm"] * interpreted)
    expected = torch.nn.functional.layer_norm(randn(3, width), [width]) + 1
    torch.testing.assert_close(
        run_add_norm("cuda", dtype, width).cpu(), expected.to(dtype), atol=0.05, rtol=0
    )
    assert bool(grids) == (interpreted or width == 10)


def test_gpu_only_matrix_products_are_emulated(simulated_gpu):
    left, right = randn(4, 8).bfloat16().cuda(), randn(8, 2).bfloat16().cuda()
    expected, total = left.float() @ right.float(), torch.ones(4, 2, device="cuda")
    assert torch.equal(torch.mm(left, right, out_dtype=torch.float32), expected)
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    torch.testing.assert_close(total, expected + 1)
    activated = torch._addmm_activation(right.new_ones(2), left, right)
    torch.testing.assert_close(activated, total.relu().bfloat16())


def test_exit_removes_all_patches():
    def snapshot_attributes():
        return [
            dict(vars(namespace))
            for namespace in (torch, torch.cuda, torch.Tensor, threading.Thread)
        ]

    before = snapshot_attributes()
    with pytest.raises(KeyError), SimulatedGpu():
        torch.cuda.set_device(1)
        tensor = make_ones()
        raise KeyError
    assert snapshot_attributes() == before
    assert (tensor + make_ones("cpu")).numpy().sum() == 6
    with SimulatedGpu():
        assert make_ones().device.index == 0


def test_command_line_translates_on_the_simulated_gpu(trained):
    arguments = "translate", "--model", trained, "--precision=fp32", "--device=cuda"
    command = [sys.executable, "-m", "tests.support.simulated_gpu"]
    result = run_cli(*arguments, command=command, input=b"A dog sees.\n", check=True)
    assert b"Hund" in result.stdout
    assert b"replays=" in result.stderr
