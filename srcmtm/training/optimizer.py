"""Fused AdamW over the flat weights, with clipping, loss scaling and the learning-rate schedule."""

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from srcmtm.common.errors import SrcmtmError
from srcmtm.training.settings import OptimizerSettings
from srcmtm.training.weights import FlatWeights

_INITIAL_LOSS_SCALE = 2.0**14
_LOSS_SCALE_GROWTH_INTERVAL = 1000


def compute_learning_rate(settings: OptimizerSettings, update: int, max_updates: int) -> float:
    """`update` counts from 1. `inverse-sqrt` is the paper's schedule."""
    warmup = max(settings.warmup, 1)
    if update <= warmup:
        factor = update / warmup
    elif settings.schedule == "inverse-sqrt":
        factor = (warmup / update) ** 0.5
    else:
        factor = (max_updates + 1 - update) / (max_updates + 1 - warmup)
    return settings.learning_rate * factor


def import_apex_adam(device: torch.device) -> Any:
    try:
        adam = import_module("apex.optimizers").FusedAdam
        has_kernels = import_module("apex.multi_tensor_apply").multi_tensor_applier.available
    except ImportError:
        has_kernels = False
    if not has_kernels:
        raise SrcmtmError(
            "optimizer.name = 'apex' needs NVIDIA apex, built from github.com/NVIDIA/apex with its "
            "CUDA extensions. PyPI's `apex` is another program. The default, 'adamw', is fused too"
        )
    if device.type != "cuda":
        raise SrcmtmError(f"optimizer.name = 'apex' needs a CUDA device, not {device}: use 'adamw'")
    return adam


class _ParameterGroup(NamedTuple):
    weights: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: Tensor
    weight_decay: float


class Optimizer:
    def __init__(self, weights: FlatWeights, settings: OptimizerSettings, scale_loss: bool) -> None:
        self._weights, self._settings, self._scale_loss = weights, settings, scale_loss
        master = weights.master
        self.loss_scale = master.new_tensor(_INITIAL_LOSS_SCALE if scale_loss else 1.0)
        self._finite_streak, self._steps = master.new_zeros(()), master.new_zeros(2)
        self._moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
        buffers = master, weights.gradient, *self._moments.values()
        # Weight decay applies to matrices, and not to vectors.
        spans = slice(weights.matrix_size), slice(weights.matrix_size, None)
        self._groups = [
            _ParameterGroup._make([*(buffer[span] for buffer in buffers), steps, decay])
            for span, steps, decay in zip(
                spans, self._steps, (settings.weight_decay, 0.0), strict=True
            )
        ]
        self._apex = self._create_apex_adam() if settings.name == "apex" else None

    def step(self, learning_rate: float) -> Tensor:
        """Returns the gradient norm. If it is not finite, the weights do not change."""
        gradient, max_norm = self._weights.gradient, self._settings.clip_norm
        norm = torch.dot(gradient, gradient).sqrt() / self.loss_scale
        is_finite = norm.isfinite()
        divisor = self.loss_scale * ((norm / max_norm).clamp(min=1) if max_norm else 1)
        if self._apex is None:
            self._run_torch_adamw(learning_rate, divisor, found_inf=(~is_finite).float())
        elif is_finite:  # Waits for the device, since apex counts its steps on the host.
            gradient.div_(divisor)
            for group in self._apex.param_groups:
                group.update(lr=learning_rate, step=int(self._steps[0]))
            self._apex.step()
            self._steps += 1
        self._weights.update_working_copy()
        if self._scale_loss:
            self._finite_streak.add_(1).mul_(is_finite)
            should_double = self._finite_streak >= _LOSS_SCALE_GROWTH_INTERVAL
            self._finite_streak.mul_(~should_double)
            self.loss_scale.mul_(torch.where(is_finite, 1.0 + should_double, 0.5))
        return norm

    def _run_torch_adamw(self, learning_rate: float, divisor: Tensor, found_inf: Tensor) -> None:
        # The functional form, since the class torch.optim.AdamW takes seconds to import dynamo.
        for group in self._groups:
            adamw(
                [group.weights],
                [group.gradient],
                [group.exp_avg],
                [group.exp_avg_sq],
                [],
                [group.steps],
                fused=True,
                grad_scale=divisor,
                found_inf=found_inf,
                amsgrad=False,
                beta1=self._settings.beta1,
                beta2=self._settings.beta2,
                lr=learning_rate,
                weight_decay=group.weight_decay,
                eps=self._settings.epsilon,
                maximize=False,
            )

    def _create_apex_adam(self) -> Any:
        groups = [{"params": [g.weights], "weight_decay": g.weight_decay} for g in self._groups]
        betas = self._settings.beta1, self._settings.beta2
        adam_class = import_apex_adam(self._weights.master.device)
        adam = adam_class(groups, adam_w_mode=True, betas=betas, eps=self._settings.epsilon)
        for group in self._groups:
            group.weights.grad = group.gradient
            adam.state[group.weights] = {"exp_avg": group.exp_avg, "exp_avg_sq": group.exp_avg_sq}
        return adam

    def get_state(self) -> dict[str, Tensor]:
        """Returns named views of every tensor that training changes."""
        state = {"steps": self._steps}
        if self._scale_loss:
            state |= {"loss_scale": self.loss_scale, "finite_streak": self._finite_streak}
        for prefix, buffer in {"weights": self._weights.master, **self._moments}.items():
            state |= {f"{prefix}/{k}": view for k, view in self._weights.get_views(buffer).items()}
        return state

    def load_state(self, saved: dict[str, Tensor]) -> None:
        for name, view in self.get_state().items():
            view.copy_(saved.get(name, view))  # `load_checkpoint` omits only optional tensors.
        self._weights.update_working_copy()
