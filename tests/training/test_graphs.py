"""GPU updates can be captured as a CUDA graph, and a replay equals eager execution."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from srcmtm import load_settings, train
from srcmtm.data.shapes import FixedShapes
from srcmtm.runtime.cuda.capture import CudaGraph
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.updater import Updater
from srcmtm_kernels import backend
from tests.support.backends import OpRecorder
from tests.support.models import make_method, make_objective, make_random_batcher, make_random_model
from tests.support.runs import make_settings, read_log_rows

GPU = torch.device("cuda", 0)


def make_updater_and_batches(device, dtype, draft="argmax"):
    objective = make_objective(draft=draft)
    model = make_random_model(0.2, torch.float32)
    updater = Updater(model, make_method(objective), load_settings(), ProcessGroup(device), dtype)
    batcher = make_random_batcher(objective, 2, FixedShapes())
    batcher.build_batch(0, np.arange(40))  # Sets padded sizes that fit the later batches.
    return (
        updater,
        [batcher.build_batch(n, np.arange(9 * n, 10 * n + 20))[0] for n in range(3)],
        batcher,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_launch_identical_operations_without_synchronizing(
    dtype, simulated_gpu, no_fallback
):
    updater, batches, _ = make_updater_and_batches(GPU, dtype, "sample")
    traces = []
    for batch in batches[1:]:
        with simulated_gpu.count_operations() as counts, OpRecorder() as recorder:
            updater.compute_gradient(batch)
        assert counts.waits == 0
        calls = tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride()), recorder.calls)
        traces.append(repr(calls))
    assert traces[0] == traces[1]

    with simulated_gpu.count_operations() as counts, recorder:
        updater.optimizer.step(1e-3)
    assert counts.waits == 0
    assert [str(op) for op, *_ in recorder.calls].count("aten._fused_adamw_.default") == 2
    casts = [args for op, args, *_ in recorder.calls if str(op) == "aten.copy_.default"]
    assert sum(args[0].numel() == updater.weights.matrix_size for args in casts) == 1


def test_update_is_one_upload_one_replay_and_one_download(simulated_gpu):
    updater, batches, _ = make_updater_and_batches(GPU, torch.bfloat16)
    updater.update(batches[0], 1e-3).read()
    with simulated_gpu.count_operations() as counts:
        metrics = updater.update(batches[1], 1e-3)
    assert (counts.copies_to_device, counts.replays, counts.copies_to_host) == (1, 1, 1)
    assert counts.waits == counts.captures == 0
    assert not metrics.read().skipped


def assert_replay_equals_eager(graph, updater, batches, batcher, tolerance):
    larger, same_sentences = (batcher.build_batch(update, np.arange(120))[0] for update in (7, 8))
    gradients = []
    for batch in [*batches, larger, larger, same_sentences]:
        graph(batch)
        gradients.append(updater.weights.reduction_buffer.clone())
        updater.compute_gradient(batch)
        torch.testing.assert_close(
            gradients[-1], updater.weights.reduction_buffer, atol=tolerance, rtol=tolerance
        )
    assert graph.capture_count == 2
    assert not torch.allclose(gradients[-1], gradients[-2])  # Each update has new random draws.


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_replay_equals_eager_execution(dtype):
    updater, batches, batcher = make_updater_and_batches(GPU, dtype)
    updater.optimizer.loss_scale.fill_(1)
    assert_replay_equals_eager(
        CudaGraph(updater.compute_gradient, GPU), updater, batches, batcher, tolerance=1e-4
    )


@pytest.mark.gpu
def test_update_does_not_synchronize():
    updater, batches, _ = make_updater_and_batches(GPU, torch.bfloat16)
    updater.update(batches[0], 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = updater.update(batches[1], 1e-3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not metrics.read().skipped


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_gpu_loss_curve_matches_cpu(corpus, tmp_path, precision):
    for device, name in (("cpu", "fp32"), ("cuda", precision)):
        changes = {
            "training.device": device,
            "training.precision": name,
            "training.max_updates": 40,
        }
        train(make_settings(corpus, changes), tmp_path / device)
    curves = [
        [row["loss"] for row in read_log_rows(tmp_path / device)] for device in ("cpu", "cuda")
    ]
    assert curves[1] == pytest.approx(curves[0], rel=0.02)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loss_curve_with_kernels_matches_reference_backend(corpus, tmp_path, device):
    changes = {"training.device": device, "training.precision": "bf16", "training.max_updates": 60}
    for name in ("auto", "reference"):
        with backend.force_backend(name):
            train(make_settings(corpus, changes), tmp_path / name)
    fused, reference = (
        [row["loss"] for row in read_log_rows(tmp_path / name)] for name in ("auto", "reference")
    )
    assert fused == pytest.approx(reference, rel=0.02)
