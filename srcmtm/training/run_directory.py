"""The output directory of `train`: its paths, its lock, and the identity of its run."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import fsync_path, restore_directory
from srcmtm.common.migrations import migrate_run_identity
from srcmtm.common.resumption import check_identity, lock_directory
from srcmtm.common.serialization import FileFormat
from srcmtm.common.validation import require
from srcmtm.training.checkpoint import TrainingProgress, save_checkpoint
from srcmtm.training.presets import load_settings
from srcmtm.training.settings import Settings

_FORMAT = FileFormat("run record", 2)
_FINGERPRINT_KEYS = ("initial model", "training text", "dev text", "tokenizer model")
_SNAPSHOT_NAME = re.compile(r"weights-\d+\.safetensors")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.log = path / "log.jsonl"
        self.config = path / "config.toml"
        self.tokenizer = path / "tokenizer.model"
        self.lexicon = path / "lexicon.safetensors"
        self.cache = path / "cache"
        self.tensorboard = path / "tensorboard"
        self.checkpoints = path / "checkpoints"
        self.checkpoint = self.checkpoints / "last.safetensors"
        self._record = path / "run.json"

    @contextmanager
    def lock(self) -> Iterator[None]:
        directories = self.model, self.cache, self.tensorboard, self.checkpoints
        files = self.log, self.config, self.tokenizer, self.lexicon, self._record
        with lock_directory(self.path, ".srcmtm-lock", directories + files, self.checkpoint):
            restore_directory(self.model)
            yield

    def has_progress(self) -> bool:
        return self.checkpoint.exists() or self.model.exists()

    def check_resumable(self, identity: dict[str, Any]) -> None:
        """Raises SrcmtmError if the directory has progress that this run cannot resume from."""
        if not self.has_progress():
            return
        # A setting that is newer than the run had its default value.
        stored = load_settings().get_identity() | self.read_identity()
        check_identity(self.path, "run", migrate_run_identity(stored, identity), identity)
        if not self.checkpoint.exists():
            raise SrcmtmError(
                f"--out {self.path} holds a model, but no checkpoint to resume from. "
                "To train it further, give it as --init-model with another --out"
            )

    def write_identity(self, identity: dict[str, Any]) -> None:
        """For a run with progress, only adds the keys that an earlier release did not store."""
        stored = self.read_identity() if self.has_progress() else {}
        if identity.keys() - stored.keys():
            _FORMAT.write_json(self._record, identity=identity | stored)

    def read_identity(self) -> dict[str, Any]:
        with _FORMAT.open_json(self._record) as file:
            identity = file.header["identity"]
            require(isinstance(identity, dict), "identity is not a JSON object")
            for key in ("objective.name", "objective.class", *_FINGERPRINT_KEYS):
                require(isinstance(identity[key], str), f"identity[{key!r}] is not a string")
        return identity

    def load_previous_settings(self) -> Settings | None:
        """Returns the settings of the previous command, until `prepare_run` replaces them."""
        with suppress(SrcmtmError):
            return load_settings(config=self.config)
        return None

    def get_snapshot_path(self, update: int) -> Path:
        return self.checkpoints / f"weights-{update}.safetensors"

    def save(self, tensors: Mapping[str, Tensor], progress: TrainingProgress) -> None:
        """Writes the checkpoint, then deletes the snapshots that it does not reference."""
        if self.log.exists():
            fsync_path(self.log)  # `progress.log_bytes` must not exceed the size on disk.
        save_checkpoint(self.checkpoint, tensors, progress)
        referenced = set(map(self.get_snapshot_path, progress.snapshot_updates))
        for path in self.checkpoints.iterdir():
            if _SNAPSHOT_NAME.fullmatch(path.name) and path not in referenced:
                path.unlink()
