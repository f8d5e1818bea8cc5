import pytest
import torch

from srcmtm_kernels import backend
from srcmtm_kernels.feed_forward import feed_forward
from tests.support.backends import KernelTarget, assert_accurate, randn


@pytest.mark.parametrize(("rows", "inner"), [(1, 16), (45, 176)])
@pytest.mark.parametrize("activation", ["relu", "gelu", "swish"])
def test_feed_forward_matches_float64(target, rows, inner, activation):
    inputs = [randn(rows, 48), randn(inner, 24) / 3, randn(inner), randn(24, inner, seed=1)]
    assert_accurate(lambda x, *rest: feed_forward(x[:, ::2], *rest, activation), inputs, target)


@pytest.mark.parametrize("width", [20, 136])
def test_multiple_tiles_and_unaligned_rows_match_float64(target, width):
    inputs = [randn(261, width), randn(272, width) / 9, randn(272), randn(width, 272, seed=1)]
    assert_accurate(lambda *tensors: feed_forward(*tensors, "relu"), inputs, target)


@pytest.mark.kernels
def test_ampere_tile_config_matches_float64(gpu_device, monkeypatch):
    monkeypatch.setattr("srcmtm_kernels.gpu_tiles.get_compute_capability", lambda _: backend.AMPERE)
    inputs = [randn(141, 72), randn(144, 72) / 9, randn(144), randn(72, 144, seed=1)]
    target = KernelTarget("gpu", gpu_device, torch.float16)
    with backend.force_backend("gpu"):
        assert_accurate(lambda *tensors: feed_forward(*tensors, "relu"), inputs, target)


@pytest.mark.parametrize("rows", [0, 3, 600])
def test_inference_matches_training_and_propagates_nan(target, rows):
    x, up_projection, down_projection = (
        randn(*shape).to(target.device, target.dtype) for shape in ((rows, 24), (48, 24), (24, 48))
    )
    x[:1, 0] = torch.nan
    weights = up_projection, randn(48).to(target.device), down_projection
    inferred = feed_forward(x, *weights, "relu")
    assert inferred[:1].isnan().all()
    trained = feed_forward(x.requires_grad_(), *weights, "relu")
    torch.testing.assert_close(inferred, trained, equal_nan=True)
