"""The segments of an earlier run, so that the next one translates only what changed."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from srcmtm.common.files import replace_file
from srcmtm.documents.report import Assessment, SegmentResult
from srcmtm.translation.requests import Request
lazy from srcmtm.translation.translator import Translator


class SegmentCache:
    """The results for one file, by a hash of the segment and of `settings`. Errors are not kept."""

    def __init__(self, path: Path, settings: str, needs_assessments: bool) -> None:
        self._path, self._settings, self._content = path, settings, b""
        self._stored: dict[str, SegmentResult] = {}
        self._used: dict[str, SegmentResult] = {}
        self.miss_count = 0
        with suppress(OSError, ValueError, TypeError, AttributeError):  # It is missing or damaged.
            self._content = path.read_bytes()
            for key, (text, fields) in json.loads(self._content).items():
                if isinstance(text, str) and (fields or not needs_assessments):
                    self._stored[key] = SegmentResult(text, fields and Assessment(*fields))

    def translate_missing(
        self,
        requests: Sequence[str | Request],
        translate: Callable[[list[str | Request]], list[SegmentResult]],
    ) -> list[SegmentResult]:
        keys = [_hash_value((self._settings, request)) for request in requests]
        missing = {k: r for k, r in zip(keys, requests, strict=True) if k not in self._stored}
        self._stored |= zip(missing, translate([*missing.values()]) if missing else (), strict=True)
        self._used |= {k: self._stored[k] for k in keys if isinstance(self._stored[k].output, str)}
        self.miss_count += len(missing)
        return [self._stored[key] for key in keys]

    def save(self) -> None:
        """Drops the segments that the file no longer has. One line each, for version control."""
        lines = (f'"{key}": {json.dumps(result)}' for key, result in self._used.items())
        if (content := ("{\n" + ",\n".join(lines) + "\n}\n").encode()) != self._content:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, content)


def hash_settings(translator: Translator, options: dict[str, Any], version: str) -> str:
    """Covers the model, the options, and the content of the glossaries and the memories."""
    saved, digest = translator.saved, hashlib.sha256()
    for _, weight in sorted(getattr(saved.weights, "arrays", saved.weights).items()):
        if getattr(weight, "ndim", 2) == 1:  # As `SavedModel.fingerprint`, but without torch.
            digest.update(np.asarray(weight.tolist(), np.float32).tobytes())
    values = {
        name: [*map(_hash_file, value)] if name in ("glossary", "memory") else value
        for name, value in sorted(options.items())
    }
    model = digest.hexdigest(), saved.config, saved.metadata, translator.precision
    return _hash_value((version, model, values))


def _hash_file(path: str | Path) -> str:
    if not Path(path).is_file():  # A pipe can be read only once, so it counts as changed.
        return os.urandom(16).hex()
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
