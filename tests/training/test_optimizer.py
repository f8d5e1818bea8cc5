import sys
from types import SimpleNamespace

import pytest
import torch

from srcmtm import Objective, SrcmtmError, train
from tests.support.runs import FIXED_SCHEDULE, make_settings, read_checkpoint, read_log_rows


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_loss_curve_matches_fp32(corpus, tmp_path, precision):
    for name in ("fp32", precision):
        changes = {"training.precision": name, "training.max_updates": 20}
        train(make_settings(corpus, changes), tmp_path / name)
    losses = [
        [row["loss"] for row in read_log_rows(tmp_path / name)] for name in ("fp32", precision)
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    assert losses[1] != losses[0]


class InfiniteLoss(Objective):
    def __init__(self, settings, infinite_updates):
        super().__init__(settings)
        self.update, self.infinite_updates = 0, infinite_updates

    def masked_counts(self, lengths, uniform):
        self.update += 1
        return super().masked_counts(lengths, uniform)

    def length_loss(self, logits, lengths):
        return super().length_loss(logits, lengths) * (
            torch.inf if self.update in self.infinite_updates else 1
        )


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_non_finite_gradient_skips_update(corpus, tmp_path, precision):
    for name, updates in (("before", 3), ("after", 5)):
        changes = FIXED_SCHEDULE | {
            "training.max_updates": updates,
            "training.precision": precision,
        }
        settings = make_settings(corpus, changes)
        train(settings, tmp_path / name, InfiniteLoss(settings.objective, {4, 5}))
    before, after = read_checkpoint(tmp_path / "before"), read_checkpoint(tmp_path / "after")
    if precision == "fp16":
        assert after.pop("loss_scale") == before.pop("loss_scale") / 4
        assert (before.pop("finite_streak"), after.pop("finite_streak")) == (3, 0)
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert read_log_rows(tmp_path / "after")[-1]["skipped"] == 2


def test_consecutive_non_finite_gradients_abort_run(corpus, tmp_path):
    settings = make_settings(corpus, {"training.max_updates": 100})
    with pytest.raises(SrcmtmError, match="not finite in 25 updates in a row, up to update 27"):
        train(settings, tmp_path, InfiniteLoss(settings.objective, range(3, 100)))


def test_missing_apex_is_rejected_before_creating_output(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apex", None)
    with pytest.raises(SrcmtmError, match="needs NVIDIA apex"):
        train(make_settings(corpus, {"optimizer.name": "apex"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


class FakeFusedAdam(torch.optim.Optimizer):
    """FusedAdam's interface: the group has the step count, and the state has the moments."""

    def __init__(self, groups, adam_w_mode, betas, eps):
        assert adam_w_mode
        super().__init__(groups, {"lr": 0, "betas": betas, "eps": eps})

    def step(self):
        for group in self.param_groups:
            group["step"] = step = group.get("step", 0) + 1
            (weight,), (beta1, beta2) = group["params"], group["betas"]
            mean = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**step)
            square = self.state[weight]["exp_avg_sq"].lerp_(weight.grad**2, 1 - beta2) / (
                1 - beta2**step
            )
            weight -= group["lr"] * (
                mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
            )


def install_fake_apex(monkeypatch, has_kernels):
    applier = SimpleNamespace(multi_tensor_applier=SimpleNamespace(available=has_kernels))
    monkeypatch.setitem(sys.modules, "apex.multi_tensor_apply", applier)
    monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=FakeFusedAdam))


@pytest.mark.parametrize(
    ("has_kernels", "message"), [(False, "CUDA extensions"), (True, "not cpu")]
)
def test_unusable_apex_is_rejected_before_any_work(
    corpus, tmp_path, monkeypatch, has_kernels, message
):
    install_fake_apex(monkeypatch, has_kernels)
    with pytest.raises(SrcmtmError, match=message):
        train(make_settings(corpus, {"optimizer.name": "apex"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.gpu
def test_run_can_resume_with_apex(corpus, tmp_path, monkeypatch):
    install_fake_apex(monkeypatch, has_kernels=True)
    changes = FIXED_SCHEDULE | {"training.device": "cuda"}
    train(make_settings(corpus, changes), tmp_path / "torch")
    train(make_settings(corpus, changes | {"training.max_updates": 6}), tmp_path / "apex")
    train(make_settings(corpus, changes | {"optimizer.name": "apex"}), tmp_path / "apex")
    runs = [read_checkpoint(tmp_path / name) for name in ("torch", "apex")]
    torch.testing.assert_close(*runs, atol=2e-5, rtol=1e-3)
