"""Translating files and directories into an output directory, incrementally."""

import io
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile
from srcmtm.documents.cache import SegmentCache
from srcmtm.documents.formats import get_format, get_suffix
from srcmtm.documents.streams import StreamTranslator, choose_format
from srcmtm.text.lines import compress_for_path, open_binary

_CACHE_NAME = ".srcmtm"
_STATUSES = "translated", "unchanged", "kept", "failed"
_log = logging.getLogger("srcmtm")


def find_inputs(paths: Sequence[Path], out: Path, input_format: str | None) -> dict[Path, Path]:
    """Returns each input by its path relative to `out`. One directory alone loses its name."""
    if out.exists() and not out.is_dir():
        raise SrcmtmError(f"--out {out} must be a directory, for several files or a directory")
    inputs: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise SrcmtmError(f"cannot read {path}: it does not exist")
        prefix = Path(path.resolve().name if paths[1:] else "") if path.is_dir() else Path()
        root = path if path.is_dir() else path.parent
        if (out / prefix).resolve() == root.resolve():
            raise SrcmtmError(f"--out {out} would overwrite {path}: choose another directory")
        for file in _iter_files(path, out.resolve(), input_format) if path.is_dir() else [path]:
            name = prefix / file.relative_to(root)
            if not (first := inputs.setdefault(name, file)).samefile(file):
                raise SrcmtmError(f"{first} and {file} would both be written to {out / name}")
    if not inputs:
        raise SrcmtmError("there is no file to translate; for other suffixes, give --input-format")
    return inputs


def _iter_files(directory: Path, out: Path, input_format: str | None) -> Iterator[Path]:
    """Ignores hidden names, and the output directories of this run and of others."""
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.resolve() == out:
            continue
        if path.is_dir() and not path.is_symlink():
            if not (path / _CACHE_NAME).is_dir():
                yield from _iter_files(path, out, input_format)
        elif path.is_file() and (input_format or get_format(path) or get_suffix(path) == ".txt"):
            yield path
        else:
            _log.warning(f"skipped {path}: not a file in a format that srcmtm translates")


def translate_files(
    translator: StreamTranslator,
    inputs: dict[Path, Path],
    out: Path,
    input_format: str | None,
    settings: str,
) -> str | None:
    """Logs each failure, and continues with the next file. Returns a message if any failed."""
    counts = Counter[str]()
    (out / _CACHE_NAME).mkdir(parents=True, exist_ok=True)
    for name, path in inputs.items():
        try:
            file_format = choose_format(path, input_format, False)
            cache_path, key = out / _CACHE_NAME / f"{name}.cache", f"{settings} {file_format}"
            cache = SegmentCache(cache_path, key, bool(translator.report))
            counts[_translate_file(translator, cache, path, out / name, file_format)] += 1
        except (SrcmtmError, FileExistsError, NotADirectoryError, PermissionError) as error:
            _log.error(f"srcmtm: {error}")
            counts["failed"] += 1
    _log.info("files: " + ", ".join(f"{counts[status]:,} {status}" for status in _STATUSES))
    return f"{counts['failed']} of {len(inputs)} files failed" if counts["failed"] else None


def _translate_file(
    translator: StreamTranslator,
    cache: SegmentCache,
    path: Path,
    output_path: Path,
    file_format: str | None,
) -> str:
    """Returns one of _STATUSES. Raises if a segment fails, after it has written the rest."""
    output, buffer = OutputFile(output_path, "translation"), io.BytesIO()
    if output_path.is_file() and not output.is_replaceable(output_path):
        _log.warning(f"kept {output_path}, not an unmodified result: delete it to translate again")
        return "kept"
    with open_binary(path) as stream:
        translate_stream = replace(translator, cache=cache).translate_stream
        failure = translate_stream(stream, str(path), file_format, buffer.write)
    cache.save()
    content = compress_for_path(output_path, buffer.getvalue())
    if is_changed := not (output_path.is_file() and output_path.read_bytes() == content):
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output.check([path])
        output.write(content)
    if failure:
        raise SrcmtmError(failure)
    return "translated" if is_changed or cache.miss_count else "unchanged"
