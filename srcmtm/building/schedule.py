"""Chooses each model's training schedule from the size of its corpus and from the device.

Each rule is a power law through the values that work for Multi30k with the `small` preset.
"""

from dataclasses import dataclass
from typing import Any

from srcmtm.building.settings import STUDENT, TEACHER, BuildRequest
from srcmtm.training.presets import get_fine_tuning_defaults

BYTES_PER_TOKEN = 4.7  # Accurate enough for most languages, and needs no vocabulary.

_MULTI30K_TOKENS, _MULTI30K_EPOCHS = 450_000, 20
_MAX_EPOCHS, _MIN_STUDENT_EPOCHS = 100, 2
_GPU_BATCH_TOKENS = 8000  # With fewer, kernel launches limit a GPU's speed.
_MIN_UPDATES_PER_EPOCH = 100
_MIN_UPDATE_RATIO, _MAX_UPDATE_RATIO = 0.6, 1.25
"""Student updates per teacher update. A teacher update costs about half as much."""
_STUDENT_DROPOUT_SCALE = 0.65  # Distilled text is regular, and is seen for fewer epochs.
_EVALUATION_COUNT = 10
_FINE_TUNING_TOKENS, _MAX_FINE_TUNING_EPOCHS = 100_000, 4  # A smaller corpus is repeated.


@dataclass(frozen=True)
class Planner:
    """A plan maps setting names to values. The user's settings override it."""

    request: BuildRequest
    gpu_count: int

    def plan_teacher(self, token_count: int) -> dict[str, Any]:
        """`token_count` is for the target side of the training text."""
        training = self.request.get_settings(TEACHER).training
        if get_fine_tuning_defaults(training.init_model):
            epochs = round(_FINE_TUNING_TOKENS / max(token_count, 1))
            return {"training.max_epochs": min(max(epochs, 1), _MAX_FINE_TUNING_EPOCHS)}
        update_count = self._count_scratch_updates(TEACHER, token_count)
        return self._create_plan(TEACHER, token_count, update_count, 1.0)

    def plan_student(self, token_count: int, teacher_token_count: int) -> dict[str, Any]:
        """`teacher_token_count` is 0 unless the student starts from the teacher's weights."""
        if teacher_token_count:
            # A model with fewer tokens per parameter learns to draft in fewer updates.
            ratio = 1.4 * (teacher_token_count / self._count_parameters(TEACHER)) ** 0.3
            plan = self.plan_teacher(teacher_token_count)
            update_count = min(max(ratio, _MIN_UPDATE_RATIO), _MAX_UPDATE_RATIO)
            update_count *= self._count_updates(TEACHER, plan, teacher_token_count)
            batch_tokens = self._choose_batch_tokens(STUDENT, token_count)
            update_count = max(update_count, _MIN_STUDENT_EPOCHS * token_count / batch_tokens)
        else:
            update_count = self._count_scratch_updates(STUDENT, token_count)
        plan = self._create_plan(STUDENT, token_count, update_count, _STUDENT_DROPOUT_SCALE)
        # A teacher's translation is aligned with its source, whatever their length ratio.
        return plan | {"data.max_ratio": 1000.0}

    def _create_plan(
        self, role: str, token_count: int, update_count: float, dropout_scale: float
    ) -> dict[str, Any]:
        base = self.request.get_settings(role)
        dropout = 0.1 * (token_count / self._count_parameters(role)) ** -0.27
        batch_tokens = self._choose_batch_tokens(role, token_count)
        rate_scale = min((batch_tokens / base.training.batch_tokens) ** 0.5, 1.5)
        plan = {
            "training.max_updates": max(round(update_count), 1),
            "training.batch_tokens": batch_tokens,
            "training.dropout": round(dropout_scale * min(max(dropout, 0.05), 0.3), 2),
            "optimizer.learning_rate": round(base.optimizer.learning_rate * rate_scale, 6),
        }
        update_count = self._count_updates(role, plan, token_count)
        plan["optimizer.warmup"] = min(base.optimizer.warmup, update_count // 8)
        return plan | {"dev.every": max(-(-update_count // _EVALUATION_COUNT), 100)}

    def _count_updates(self, role: str, plan: dict[str, Any], token_count: int) -> int:
        """Applies the user's limit, if there is one."""
        training = self.request.get_settings(role, plan).training
        updates_per_epoch = -(-token_count // training.batch_tokens)
        return training.max_updates or training.max_epochs * updates_per_epoch

    def _count_scratch_updates(self, role: str, token_count: int) -> float:
        """For random initial weights. A larger batch learns less per token, so it needs more."""
        batch_tokens = self._choose_batch_tokens(role, token_count)
        batch_scale = batch_tokens / self.request.get_settings(role).training.batch_tokens
        epochs = _MULTI30K_EPOCHS * (token_count / _MULTI30K_TOKENS) ** -0.25
        return min(epochs * batch_scale**0.5, _MAX_EPOCHS) * -(-token_count // batch_tokens)

    def _choose_batch_tokens(self, role: str, token_count: int) -> int:
        base = self.request.get_settings(role).training.batch_tokens
        if "training.batch_tokens" in self.request.overrides[role]:
            return base
        device_capacity = self.gpu_count * max(base, _GPU_BATCH_TOKENS)
        return max(base, min(device_capacity, token_count // _MIN_UPDATES_PER_EPOCH // 100 * 100))

    def _count_parameters(self, role: str) -> int:
        """Counts only the matrices."""
        config = self.request.get_settings(role).model
        attention, feed_forward = 4 * config.width**2, 2 * config.width * config.feed_forward
        encoder = config.encoder_layers * (attention + feed_forward)
        decoder = config.decoder_layers * (2 * attention + feed_forward)
        return encoder + decoder + config.vocabulary * config.width
