"""Translates a whole corpus into a file. The operation can be stopped and resumed."""

import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from srcmtm.building.teachers import Teacher, get_fingerprint, translate_lines
from srcmtm.common.files import check_output_path, replace_file
from srcmtm.common.migrations import migrate_distillation_record
from srcmtm.common.progress import ProgressLogger
from srcmtm.common.resumption import check_identity, open_locked
from srcmtm.text.lines import compress_for_path, encode_lines, read_file_blocks

LINES_PER_SAVE = {"cpu": 1000, "cuda": 20_000}
"""Constant, so that a resumed run forms the same batches as an uninterrupted run."""


@dataclass
class _DistillationRecord:
    """The inputs and the progress of an output file. Field names are stored keys."""

    job: str  # JSON: the teacher's fingerprint and the decoding options.
    lines: int = 0
    size: int = 0
    source_sha256: str = hashlib.sha256().hexdigest()
    format_version: int = 2

    def get_identity(self) -> dict[str, Any]:
        inputs = {"model or an option": self.job, "source text": self.source_sha256}
        return inputs | {"output size": self.size, "format_version": self.format_version}


class _HashingReader:
    def __init__(self, path: Path) -> None:
        lines = chain.from_iterable(read_file_blocks(path))
        # Reading one line ahead rejects an invalid source before any file is created.
        self._lines, self.digest = chain(list(islice(lines, 1)), lines), hashlib.sha256()

    def iter_lines(self, count: int) -> Iterator[str]:
        for line in islice(self._lines, count):
            self.digest.update(f"{line}\n".encode())
            yield line


def distill_file(teacher: Teacher, source: Path, output: Path, **options: Any) -> int:
    """Writes one translation per line of `source`, and returns the line count.

    Lines are appended to OUTPUT.partial, which is renamed when it is complete. A hidden record
    beside it identifies the teacher, the options and the source text.
    """
    progress = ProgressLogger("lines")
    return max(iter_distillation(teacher, source, output, options, progress), default=0)


def iter_distillation(
    teacher: Teacher, source: Path, output: Path, options: dict[str, Any], progress: ProgressLogger
) -> Iterator[int]:
    """As `distill_file`, but yields the count of saved lines after each block."""
    output, partial_path, record_path = check_output_paths(output, source)
    job = json.dumps([get_fingerprint(teacher), options], sort_keys=True)
    reader, record = _HashingReader(source), _DistillationRecord(job)
    if output.exists() and output.stat().st_size:
        yield _resume_output(output, output, job, reader).lines
        return
    translate_lines(teacher, [], **options)  # Rejects a bad model or option before any write.
    with open_locked(partial_path, output) as file:
        if partial_path.stat().st_size:
            record = _resume_output(output, partial_path, job, reader)
        file.truncate(record.size)
        progress.skip(record.lines)
        replace_file(record_path, json.dumps(asdict(record)).encode())
        while block := list(reader.iter_lines(LINES_PER_SAVE[teacher.device.type])):
            data = encode_lines(translate_lines(teacher, block, **options))
            record.size += file.write(compress_for_path(output, data))
            file.flush()
            os.fsync(file.fileno())
            record.lines += len(block)
            record.source_sha256 = reader.digest.hexdigest()
            replace_file(record_path, json.dumps(asdict(record)).encode())
            progress.advance(len(block))
            yield record.lines
        check_output_path(output, lambda _: False)  # Another program may have created it since.
        partial_path.rename(output)


def check_output_paths(output: Path, source: Path) -> tuple[Path, Path, Path]:
    """Returns the output, partial and record paths, if none of them is a file of the user."""
    output = check_output_path(output, lambda path: _is_record(_get_record_path(path)), [source])
    record_path = check_output_path(_get_record_path(output), _is_record, [source])
    partial_path = output.with_name(f"{output.name}.partial")
    partial_path = check_output_path(partial_path, lambda _: _is_record(record_path), [source])
    return output, partial_path, record_path


def _get_record_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.json")


def _is_record(path: Path) -> bool:
    try:
        return bool(_DistillationRecord(**json.loads(path.read_bytes())))
    except OSError, ValueError, TypeError:
        return False


def _resume_output(
    output: Path, existing_path: Path, job: str, reader: _HashingReader
) -> _DistillationRecord:
    """Checks `existing_path` against the request, and advances `reader` past its lines."""
    fields = json.loads(_get_record_path(output).read_bytes())
    stored = _DistillationRecord(**migrate_distillation_record(fields, job))
    # A complete output covers the whole source. A partial one may end in an unrecorded block.
    is_complete, size = existing_path == output, existing_path.stat().st_size
    deque(reader.iter_lines(stored.lines + is_complete), maxlen=0)
    size = size if is_complete else min(size, stored.size)
    requested = _DistillationRecord(job, stored.lines, size, reader.digest.hexdigest())
    check_identity(output, "distillation", stored.get_identity(), requested.get_identity())
    return stored
