"""Checkpoints, from which a run resumes exactly, and snapshots, which hold only the weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srcmtm.common.serialization import FileFormat, to_stored_key
from srcmtm.common.validation import check_layout, require
from srcmtm.model.folder import SNAPSHOT_FORMAT, extract_weights

FORMAT_VERSION = 2
_CHECKPOINT_FORMAT = FileFormat("checkpoint", FORMAT_VERSION)
_PREFIX = "weights/"
_OPTIONAL_KEY = re.compile(r"loss_scale|finite_streak|\w+/objective\..*")
"""Absent if a run changes to fp16, or predates the training of an objective's parameters."""


@dataclass
class TrainingProgress:
    """The field names are stored keys. The data order and all random draws derive from `update`."""

    update: int = 0
    tokens: int = 0
    seconds: float = 0.0
    skipped: int = 0
    evaluated: int = 0
    """The update at which dev BLEU was last measured."""
    best: list[tuple[float, int]] = field(default_factory=list)
    """The dev BLEU and the update of each retained snapshot, in descending order."""
    evaluations_since_best: int = 0
    finished_at: int = 0
    """The update at which the run last finished. A higher limit or `dev.patience` continues it."""
    finished_limit: int = 0
    """The maximum update count at that time, or 0 if unknown."""
    final: list[int] = field(default_factory=list)
    """The updates of the snapshots that were averaged into the final model at that time."""
    log_bytes: int = 0
    unlogged: dict[str, float] = field(default_factory=dict)
    """The metric totals since the last log row."""

    @property
    def snapshot_updates(self) -> set[int]:
        return {*self.final, *(update for _, update in self.best)}


def save_checkpoint(path: Path, tensors: Mapping[str, Tensor], progress: TrainingProgress) -> None:
    _write_tensors(_CHECKPOINT_FORMAT, path, tensors, progress=asdict(progress))


def load_checkpoint(
    path: Path, expected: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], TrainingProgress]:
    """`expected` is the optimizer state that the checkpoint must match in names and shapes."""
    with _CHECKPOINT_FORMAT.open(path) as file:
        progress = _parse_progress(file.header["progress"])
        names = [
            name
            for name in expected
            if to_stored_key(name) in file.arrays or not _OPTIONAL_KEY.fullmatch(name)
        ]
        shapes = {to_stored_key(name): tuple(expected[name].shape) for name in names}
        check_layout(file.arrays, shapes, np.float32)
        weights = {k.removeprefix(_PREFIX): expected[k] for k in names if k.startswith(_PREFIX)}
        extract_weights(file, weights, _PREFIX)
    return {name: torch.from_numpy(file.arrays[to_stored_key(name)]) for name in names}, progress


def save_snapshot(path: Path, weights: Mapping[str, Tensor]) -> None:
    _write_tensors(SNAPSHOT_FORMAT, path, weights)


def load_snapshot(path: Path, expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    with SNAPSHOT_FORMAT.open(path) as file:
        return extract_weights(file, expected)


def _write_tensors(
    file_format: FileFormat, path: Path, tensors: Mapping[str, Tensor], **header: Any
) -> None:
    path.parent.mkdir(exist_ok=True)
    arrays = {to_stored_key(name): tensor.numpy(force=True) for name, tensor in tensors.items()}
    file_format.write(path, arrays, **header)


def _parse_progress(values: dict[str, Any]) -> TrainingProgress:
    field_types = {field.name: field.type for field in fields(TrainingProgress)}
    progress = TrainingProgress(**{name: values[name] for name in field_types})
    progress.best = [(bleu, update) for bleu, update in progress.best]
    for name, value in vars(progress).items():
        if field_types[name] is int:
            require(type(value) is int and value >= 0, f"progress.{name} is {value!r}")
    floats = progress.seconds, *progress.unlogged.values(), *(bleu for bleu, _ in progress.best)
    require(all(type(value) in (int, float) for value in floats), "progress has a non-number")
    require(
        all(math.isfinite(bleu) for bleu, _ in progress.best)
        and all(type(update) is int for update in progress.snapshot_updates)
        and max(progress.snapshot_updates, default=0) <= progress.evaluated <= progress.update
        and bool(progress.best) == bool(progress.evaluated),
        "progress.best, progress.evaluated and progress.update are inconsistent",
    )
    return progress
