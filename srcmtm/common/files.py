"""Atomic writes: a kill or a full disk leaves the previous file intact.

`check_output_path` guards user-supplied paths, so srcmtm replaces no file that it did not write.
"""

import ctypes
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from srcmtm.common.errors import SrcmtmError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def get_cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "srcmtm")
    return Path(os.environ.get("SRCMTM_CACHE") or default)


def check_output_path(
    path: Path,
    is_replaceable: Callable[[Path], object],
    other_paths: Iterable[Path | None] = (),
    kind: str = "output",
) -> Path:
    """Returns `path` with symbolic links resolved, if the file is new, empty or replaceable.

    It must differ from `other_paths`, the command's inputs and other outputs.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir() or (os.path.lexists(target) and not target.is_file()):
        raise SrcmtmError(f"cannot write {path}: it must be a plain file in an existing directory")
    if any(_is_same_file(target, other) for other in other_paths if other):
        raise _make_conflict_error(path, "is named twice, and would be overwritten")
    for descriptor, stream in enumerate(("standard input", "standard output", "standard error")):
        with suppress(OSError):
            if os.path.samestat(target.stat(), os.fstat(descriptor)):
                raise _make_conflict_error(path, f"is also the {stream}, and would be overwritten")
    if target.exists() and target.stat().st_size and not is_replaceable(target):
        raise _make_conflict_error(path, f"exists, and is not an unmodified srcmtm {kind}")
    if not os.access(target.parent, os.W_OK):
        raise SrcmtmError(f"cannot write {path}: its directory is read-only")
    return target


@dataclass(frozen=True)
class OutputFile:
    """A file whose format, such as plain text, cannot identify its writer.

    The sidecar file .NAME.srcmtm stores its `kind` and checksum. Only an output of the same kind
    replaces it, and only if it is unmodified.
    """

    path: Path
    kind: str

    def check(self, other_paths: Iterable[Path | None] = ()) -> Path:
        """Call this before any long computation. `open` checks again."""
        return check_output_path(self.path, self.is_replaceable, other_paths, self.kind)

    def write(self, content: bytes) -> None:
        with self.open() as file:
            file.write(content)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        target = self.check()
        with _open_atomically(target) as file:
            yield file
            file.flush()
            self.check()
            # The old file's entry is kept, in case the process is killed before the rename.
            versions = filter(Path.exists, (target, _get_partial_path(target)))
            entries = b"\n".join(map(self._compute_entry, versions))
            replace_file(_get_hidden_path(target, "srcmtm"), entries)

    def is_replaceable(self, path: Path) -> bool:
        sidecar = _get_hidden_path(path, "srcmtm")
        return sidecar.is_file() and self._compute_entry(path) in sidecar.read_bytes().split(b"\n")

    def _compute_entry(self, path: Path) -> bytes:
        with path.open("rb") as file:
            return f"{self.kind} {hashlib.file_digest(file, 'sha256').hexdigest()}".encode()


def _is_same_file(target: Path, other: Path) -> bool:
    if target.exists() and other.exists():
        return target.samefile(other)
    return target == Path(os.path.realpath(other))


def _make_conflict_error(path: Path, cause: str) -> SrcmtmError:
    return SrcmtmError(f"{path} {cause}: choose another name")


def _get_hidden_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _get_partial_path(path: Path) -> Path:
    return _get_hidden_path(path, "partial")  # Fixed, so a retry removes what a kill left.


def list_complete_files(directory: Path, names: Iterable[str]) -> set[str]:
    """The names in `directory`, less the partial files that a killed write of `names` leaves."""
    partial_paths = {_get_partial_path(directory / name) for name in names}
    return {path.name for path in directory.iterdir() if path not in partial_paths}


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, *chunks: bytes | memoryview) -> None:
    """`path` must be in a directory that srcmtm manages, or come from `check_output_path`."""
    with _open_atomically(path) as file:
        file.writelines(chunks)


@contextmanager
def _open_atomically(path: Path) -> Iterator[BinaryIO]:
    partial = _get_partial_path(path)
    try:
        partial.unlink(missing_ok=True)  # If it is a link, its target must not be overwritten.
        with partial.open("wb") as file:
            yield file
        fsync_path(partial)
        partial.replace(path)
        fsync_path(path.parent)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def create_directory_atomically(path: Path, replace: bool = False) -> Iterator[Path]:
    """Yields a temporary directory, then renames it to `path`, which may exist if `replace`."""
    partial = _get_partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.iterdir():
            if not file.is_symlink():
                fsync_path(file)
        if not (replace and path.exists()):
            partial.rename(path)
        elif not _exchange_atomically(partial, path):
            _exchange_through_backup(partial, path)
        fsync_path(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def restore_directory(path: Path) -> None:
    """Rolls back an interrupted `_exchange_through_backup`."""
    if (backup := _get_hidden_path(path, "old")).is_dir() and not path.exists():
        backup.rename(path)


def _exchange_through_backup(new_path: Path, path: Path) -> None:
    """For file systems such as NFS. Between the renames `path` is absent, but never mixed."""
    backup = _get_hidden_path(path, "old")
    shutil.rmtree(backup, ignore_errors=True)
    path.rename(backup)
    try:
        new_path.rename(path)
    finally:
        restore_directory(path)
    backup.rename(new_path)


def _exchange_atomically(first: Path, second: Path) -> bool:
    """Calls Linux's renameat2, which Python does not wrap. Returns whether it succeeded."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0
