"""Stored files: models, lexicons, checkpoints, run records and alignment models. No torch here.

Every file has a JSON header with a format version, and a checksum of the header and the arrays.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import xxhash

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import replace_file
from srcmtm.common.migrations import migrate_file, parse_header
from srcmtm.common.validation import Arrays, check_finite, require

# The components of weight names that differ between the code and stored files.
_STORED_KEYS = {
    "token_embedding": "words",
    "position_embedding": "positions",
    "add_norm": "join",
    "norm_weight": "gain",
    "norm_bias": "shift",
    "up_projection": "expand",
    "down_projection": "contract",
}
_WEIGHT_NAMES = {key: name for name, key in _STORED_KEYS.items()}
_CONTENT_ERRORS = SrcmtmError, ValueError, LookupError, TypeError, AttributeError, RecursionError


def to_stored_key(name: str) -> str:
    return re.sub(r"\w+", lambda match: _STORED_KEYS.get(match[0], match[0]), name)


def from_stored_key(key: str) -> str:
    return re.sub(r"\w+", lambda match: _WEIGHT_NAMES.get(match[0], match[0]), key)


class NewerFormatError(SrcmtmError):
    """The file may be valid, but a later release wrote it."""


class StoredFile(NamedTuple):
    arrays: dict[str, np.ndarray]  # Every value is finite.
    header: dict[str, Any]


@dataclass(frozen=True)
class FileFormat:
    kind: str  # Such as "checkpoint". It is stored in the header.
    version: int  # The version that is written, and the newest that is read.
    key: str = "srcmtm"  # The header's key in the safetensors metadata.

    def write(self, path: Path, arrays: Arrays, **fields: Any) -> None:
        """Writes a safetensors file atomically, with `fields` in its header."""
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        try:
            check_finite(arrays)
        except ValueError as error:
            raise SrcmtmError(f"the {self.kind} {path.name} was not written: {error}") from None
        metadata = {self.key: json.dumps(self._build_header(fields, arrays))}
        replace_file(path, *_serialize_safetensors(arrays, metadata))

    def write_json(self, path: Path, **fields: Any) -> None:
        replace_file(path, json.dumps(self._build_header(fields, {}), indent=2).encode())

    @contextmanager
    def open(self, path: Path) -> Iterator[StoredFile]:
        """Yields a verified safetensors file in the current format, inside `validate`."""
        _check_readable(path)
        with self.validate(path):
            # A mapped file would double the peak memory.
            with safetensors.safe_open(path, "np", backend="pread") as file:
                header, names = parse_header(file.metadata() or {}, self.key), file.keys()
                self.check_version(path, header)
                arrays = {name: file.get_tensor(name) for name in names}
            yield self._verify(arrays, header)

    @contextmanager
    def open_json(self, path: Path) -> Iterator[StoredFile]:
        _check_readable(path)
        with self.validate(path):
            header = json.loads(path.read_bytes())
            self.check_version(path, header)
            yield self._verify({}, header)

    @contextmanager
    def validate(self, path: Path) -> Iterator[None]:
        """Converts the errors that invalid content raises into a SrcmtmError that names `path`."""
        try:
            yield
        except NewerFormatError:
            raise
        except safetensors.SafetensorError as error:
            raise SrcmtmError(f"{path} is truncated or damaged: {error}") from None
        except _CONTENT_ERRORS as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            message = f"{path} is damaged, or is not a srcmtm {self.kind}: {cause}"
            raise SrcmtmError(message) from None

    def check_version(self, path: Path, header: Any) -> None:
        require(isinstance(header, dict), "it holds no JSON object")
        version = header["format_version"]
        require(type(version) is int and version >= 1, f"its format version is {version!r}")
        if version > self.version:
            raise NewerFormatError(
                f"{path} has format version {version}, and this srcmtm reads up to "
                f"{self.version}: upgrade srcmtm"
            )

    def _build_header(self, fields: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
        header = {"format_version": self.version, "kind": self.kind, **fields}
        return header | {"checksum": _compute_checksum(header, arrays)}

    def _verify(self, arrays: dict[str, np.ndarray], header: dict[str, Any]) -> StoredFile:
        if "checksum" in header and header["checksum"] == _compute_checksum(header, arrays):
            require(header["kind"] == self.kind, f"it is a {header['kind']}")
        else:
            check_finite(arrays)  # Its message is more specific than a checksum mismatch.
            require(migrate_file(self.kind, arrays, header), "its checksum does not match")
        return StoredFile(arrays, header)


def _check_readable(path: Path) -> None:
    if not path.is_file():
        raise SrcmtmError(f"{path} is missing")
    path.open("rb").close()  # safetensors would report an unreadable file as missing.


def _compute_checksum(header: dict[str, Any], arrays: Arrays) -> str:
    """XXH3 runs at about memory bandwidth. It detects corruption, and is not a signature."""
    layout = {name: (array.dtype.name, array.shape) for name, array in arrays.items()}
    description = json.dumps([{**header, "checksum": None}, layout], sort_keys=True)
    digest = xxhash.xxh3_128(description.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    return digest.hexdigest()


def _serialize_safetensors(arrays: Arrays, metadata: dict[str, str]) -> list[bytes | memoryview]:
    """Returns the chunks of a safetensors file, as views of `arrays`.

    The library's `save` copies the arrays twice while it holds the GIL, which would stall training.
    Its `save_file` sets owner-only permissions, and leaves temporary files after a kill.
    """
    index: dict[str, Any] = {"__metadata__": metadata}
    # The widest dtypes come first, so that every array is aligned.
    names, offset = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)), 0
    for name in names:
        array, end = arrays[name], offset + arrays[name].nbytes
        dtype = {"f": "F", "i": "I", "u": "U"}[array.dtype.kind] + str(8 * array.itemsize)
        index[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (offset, end)}
        offset = end
    header = json.dumps(index, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return [len(header).to_bytes(8, "little"), header, *(arrays[name].data for name in names)]
