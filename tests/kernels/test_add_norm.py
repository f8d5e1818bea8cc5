import pytest
import torch

from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.rng import Dropout
from tests.support.backends import assert_accurate, randint, randn


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (37, 48), (70, 512)])
@pytest.mark.parametrize("rate", [0, 0.3])
def test_add_norm_matches_float64(target, rows, width, rate):
    keys = (randint(2**31, rows) * 2).to(target.device)  # Negative ones too.
    dropout = Dropout(rate, keys, 3) if rate else None
    vectors = [randn(width, seed=seed) for seed in range(3)]
    inputs = [randn(rows, width), vectors[0], randn(rows, width, seed=1) + 3, *vectors[1:]]
    assert_accurate(lambda *tensors: add_norm(*tensors, dropout), inputs, target)


def test_rms_norm_matches_float64(target):
    inputs = [randn(37, 48), randn(48), randn(37, 48, seed=1) + 3, randn(48, seed=1)]
    assert_accurate(lambda *tensors: add_norm(*tensors, None, epsilon=0.5), inputs, target)


@pytest.mark.parametrize("used_output", [0, 1])
def test_accepts_strided_input_no_bias_no_residual_and_an_unused_output(target, used_output):
    def run_op(branch, norm_weight, norm_bias):
        outputs = add_norm(branch[:, ::2], None, None, norm_weight, norm_bias)
        return outputs[used_output] + 0 * (norm_weight + norm_bias).to(branch.dtype)

    assert_accurate(run_op, [randn(5, 64), randn(32), randn(32, seed=1)], target)


def test_dropout_depends_on_key_and_not_on_row_index(target):
    keys = randint(2**31, 40).to(target.device)
    ones = torch.ones(40, 64, device=target.device, dtype=target.dtype)
    vector = torch.ones(64, device=target.device)

    def compute_mask(keys, site):
        return add_norm(ones, None, None, vector, vector, Dropout(0.25, keys, site))[0] > 0

    assert torch.equal(compute_mask(keys, 1), Dropout(0.25, keys, 1).compute_keep_mask(64))
    assert torch.equal(compute_mask(keys.flip(0), 1), compute_mask(keys, 1).flip(0))
    assert not torch.equal(compute_mask(keys, 2), compute_mask(keys, 1))


def test_dropout_masks_are_uniform_and_independent():
    keys = torch.arange(2000, dtype=torch.int32)
    first, second = (Dropout(0.3, keys, site).compute_keep_mask(256).float() for site in (0, 1))
    assert first.mean().item() == pytest.approx(0.7, abs=0.003)
    for a, b in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert (a * b).mean().item() == pytest.approx(0.49, abs=0.003)
