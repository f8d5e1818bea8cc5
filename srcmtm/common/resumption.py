"""Resuming a command: lock its output, and compare the stored identity with the requested one."""

import fcntl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from srcmtm.common.errors import SrcmtmError


@contextmanager
def open_locked(path: Path, output: Path) -> Iterator[BinaryIO]:
    """Opens `path` for appending, with a lock on `output` that is released if the process dies."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SrcmtmError(f"--out {output} is locked by a running process") from None
        yield file


@contextmanager
def lock_directory(
    path: Path, lock_name: str, outputs: Sequence[Path], marker: Path
) -> Iterator[None]:
    """Creates and locks the output directory. Cleans up if the command writes none of `outputs`.

    Existing `outputs` belong to the command only if the lock file or `marker` exists too.
    Unrelated files may share the directory.
    """
    lock_path, is_new = path / lock_name, not path.exists()
    if not (is_new or path.is_dir()):
        raise SrcmtmError(f"--out {path} is a file, not a directory")
    existing_names = [output.name for output in outputs if output.exists()]
    if existing_names and not (lock_path.exists() or marker.exists()):
        raise SrcmtmError(
            f"--out {path} already holds {', '.join(existing_names)}, which training would "
            "overwrite: choose another directory"
        )
    path.mkdir(parents=True, exist_ok=True)
    with open_locked(lock_path, path):
        try:
            yield
        finally:
            if not any(output.exists() for output in outputs):
                lock_path.unlink()
                if is_new:
                    with suppress(OSError):
                        path.rmdir()


def check_identity(
    output: Path, kind: str, stored: Mapping[str, Any], requested: Mapping[str, Any]
) -> None:
    """Raises SrcmtmError if a key of both identities has different values.

    A key with a space names a fingerprint, whose value the message omits.
    """
    differences = "; ".join(
        f"the {key} differs" if " " in key else f"{key} was {stored[key]!r}, now {value!r}"
        for key, value in requested.items()
        if stored.get(key, value) != value
    )
    if differences:
        raise SrcmtmError(
            f"--out {output} holds another {kind} ({differences}). "
            "Repeat its command to resume it, or choose another --out"
        )
