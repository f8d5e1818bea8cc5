"""The output directory of `build`, and its record, build.json. Field names are stored keys."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from itertools import batched
from pathlib import Path
from typing import Any

from srcmtm.common.resumption import lock_directory
from srcmtm.common.serialization import FileFormat
from srcmtm.common.validation import require
from srcmtm.text.lines import encode_lines

type FilePair = tuple[Path, Path]
"""A file of sources, and the file of their translations."""

_FORMAT = FileFormat("build record", 1)
_SHARD_COUNT, _MIN_SHARD_LINES, _MAX_SHARD_LINES = 16, 1000, 100_000


@dataclass(frozen=True)
class CorpusSummary:
    source_language: str
    target_language: str
    pairs: int
    tokens: int  # An estimate, for the target side.
    sources: int  # The distinct lines to distil, including those of --mono.
    dev_pairs: int
    has_references: bool  # False if the dev set comes from --mono.
    dropped: dict[str, int]


@dataclass
class BuildRecord:
    identity: dict[str, Any] = field(default_factory=dict)
    """The values that may not change when the build resumes."""
    corpus: dict[str, Any] = field(default_factory=dict)
    """The fields of a CorpusSummary."""
    plans: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By run. A run keeps its plan, so that it resumes on any device and in any release."""
    finished: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """By stage, summed over all invocations that were not killed."""
    trial: dict[str, float] = field(default_factory=dict)
    """Written only by release 0.2: chrF `with` and `without` recombined sources."""
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)


class BuildDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self._record_path = path, path / "build.json"
        self.model, self.data, self.distilled = path / "model", path / "data", path / "distilled"
        self.teacher, self.student = path / "teacher", path / "student"
        self.student_text, self.recombined = path / "student-text", self.distilled / "more"
        self._outputs = [self.model, self.data, self.teacher, self.distilled, self.student_text]
        self._outputs += self.student, self._record_path

    def lock(self) -> AbstractContextManager[None]:
        return lock_directory(self.path, ".srcmtm-build-lock", self._outputs, self._record_path)

    def read_record(self) -> BuildRecord:
        if not any(map(Path.exists, self._outputs)):  # The record precedes every other output.
            return BuildRecord()
        with _FORMAT.open_json(self._record_path) as file:
            defaults = asdict(BuildRecord())
            for name, default in defaults.items():
                require(type(file.header[name]) is type(default), f"its {name} has the wrong type")
            return BuildRecord(**{name: file.header[name] for name in defaults})

    def write_record(self, record: BuildRecord) -> None:
        _FORMAT.write_json(self._record_path, **asdict(record))

    def list_shards(self) -> list[FilePair]:
        """Returns the files to distil. A shard is the unit of work that a rank takes."""
        paths = sorted([*self.data.glob("*-*.src"), *self.recombined.glob("*.src")])
        return [(path, self.distilled / f"{path.stem}.tgt") for path in paths]


def get_file_pair(directory: Path, stem: str) -> FilePair:
    return directory / f"{stem}.src", directory / f"{stem}.tgt"


def write_shards(directory: Path, prefix: str, lines: Iterable[str], line_count: int) -> None:
    shard_size = min(max(-(-line_count // _SHARD_COUNT), _MIN_SHARD_LINES), _MAX_SHARD_LINES)
    for index, shard in enumerate(batched(lines, shard_size)):
        (directory / f"{prefix}-{index:05}.src").write_bytes(encode_lines(shard))
