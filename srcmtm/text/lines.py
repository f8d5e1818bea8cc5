"""Line input and output. Only LF terminates a line, so parallel files stay aligned."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from compression import bz2, gzip, lzma, zlib
from itertools import groupby, islice
from pathlib import Path
from typing import Any, BinaryIO

from srcmtm.common.errors import SrcmtmError

MAX_LINE_BYTES = 1 << 20
_TOO_LONG = f"longer than the limit of {MAX_LINE_BYTES:,} bytes"
_NOT_UTF_8 = "not UTF-8 text; save as UTF-8"
_CR_ONLY = "end in CR alone: save it with LF or CRLF"
_MAX_SAMPLE_ITEMS, _MAX_SAMPLE_SIZE = 20_000, 4 << 20
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_CODECS: dict[str, Any] = {".gz": gzip, ".xz": lzma, ".bz2": bz2}
COMPRESSION_SUFFIXES = tuple(_CODECS)
READ_ERRORS = (EOFError, OSError, lzma.LZMAError, zlib.error)

type _Normalizer = Callable[[str], str]


def normalize_line(line: str) -> str:
    """Applies NFC, removes byte-order marks, and collapses all white space to single spaces."""
    return normalize_nfc(" ".join(line.replace("\ufeff", "").split()))


def normalize_nfc(text: str) -> str:
    """Python sorts a run of combining marks in quadratic time, so a long text is sorted first."""
    if len(text) > 1000 and not unicodedata.is_normalized("NFC", text):
        decomposed = "".join(unicodedata.normalize("NFD", character) for character in text)
        runs = groupby(decomposed, lambda character: unicodedata.combining(character) > 0)
        text = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", text)


def normalize_string(string: str) -> str:
    return normalize_line(_validate_string(string))


def normalize_strings(strings: Iterable[str]) -> list[str]:
    return list(map(normalize_line, validate_strings(strings)))


def validate_strings(strings: Iterable[str]) -> list[str]:
    """Applies the limits for a file's lines to `strings`, and replaces each LF with a space."""
    if isinstance(strings, str | bytes):
        raise TypeError("expected a list of strings, not a single string")
    lines = []
    for line_number, string in enumerate(strings, 1):
        try:
            lines.append(_validate_string(string))
        except SrcmtmError as error:
            raise SrcmtmError(f"the input, line {line_number}: {error}") from None
    return lines


def _validate_string(string: str) -> str:
    if len(str.encode(string, errors="surrogatepass")) > MAX_LINE_BYTES:
        raise SrcmtmError(_TOO_LONG)
    if _INVALID_CHARACTER.search(string):
        raise SrcmtmError(_NOT_UTF_8)
    return string.replace("\n", " ")


def read_blocks(
    stream: Any, name: str, normalize: _Normalizer = normalize_line
) -> Iterator[list[str]]:
    """Yields the lines that are available on a binary `stream`, without waiting for more."""
    line_count = 0
    for block in read_blocks_or_errors(stream, name, normalize):
        if isinstance(block, SrcmtmError):
            raise SrcmtmError(f"{name}, line {line_count + 1}: {block}")
        line_count += len(block)
        yield block


def read_blocks_or_errors(
    stream: Any, name: str, normalize: _Normalizer
) -> Iterator[list[str] | SrcmtmError]:
    """Like `read_blocks`, but yields an error for a line over MAX_LINE_BYTES, and continues."""
    pending, line_count, is_skipping = b"", 0, False
    while True:
        chunk = _read_chunk(stream.read1, MAX_LINE_BYTES, name)
        data = pending + chunk
        first_line, newline, rest = data.partition(b"\n")  # No other line spans two reads.
        is_cut_off = not newline and (not chunk or len(first_line) > MAX_LINE_BYTES)
        if is_cut_off and not line_count and b"\r" in first_line and b"\0" not in first_line:
            raise SrcmtmError(f"the lines of {name} {_CR_ONLY}")
        if is_skipping or len(first_line) > MAX_LINE_BYTES:
            if not is_skipping:
                line_count += 1
                yield SrcmtmError(_TOO_LONG)
            if b"\0" in first_line:
                raise SrcmtmError(f"{name}, line {line_count}: {_NOT_UTF_8}")
            data, is_skipping = rest, not newline
        complete, newline, pending = data.rpartition(b"\n") if chunk else (data, b"", b"")
        if complete or newline:
            block = list(map(normalize, decode_utf8(complete, name, line_count).split("\n")))
            line_count += len(block)
            yield block
        if not chunk:
            return


def take_sample[Item](items: Iterator[Item], get_size: Callable[[Item], int]) -> list[Item]:
    """Consumes the first of `items`, up to a bounded count and a bounded total of `get_size`."""
    sample, size = [], 0
    for item in islice(items, _MAX_SAMPLE_ITEMS):
        sample.append(item)
        if (size := size + get_size(item)) > _MAX_SAMPLE_SIZE:
            break
    return sample


def read_at_most(stream: Any, size: int, name: str) -> bytes:
    return _read_chunk(stream.read, size, name)


def _read_chunk(read: Callable[[int], bytes], size: int, name: str) -> bytes:
    try:
        return read(size)
    except READ_ERRORS as error:
        raise SrcmtmError(f"{name} is truncated or damaged: {error}") from None


def open_binary(path: Path) -> BinaryIO:
    """Opens a plain file, a compressed file or a pipe. Reading may raise any of READ_ERRORS."""
    try:
        return _CODECS.get(path.suffix.lower(), io).open(path, "rb")
    except OSError as error:
        raise SrcmtmError(f"cannot read {path}: {error.strerror}") from None


def read_file(path: Path) -> bytes:
    with open_binary(path) as stream:
        return read_at_most(stream, -1, str(path))


def read_file_blocks(path: Path, normalize: _Normalizer = normalize_line) -> Iterator[list[str]]:
    with open_binary(path) as stream:
        yield from read_blocks(stream, str(path), normalize)


def read_lines(path: Path) -> list[str]:
    return [line for block in read_file_blocks(path) for line in block]


def encode_lines(lines: Iterable[str]) -> bytes:
    return "\n".join([*lines, ""]).encode()


def compress_for_path(path: Path, data: bytes) -> bytes:
    """Uses the codec of the suffix of `path`, if any. Concatenated results are a valid file too."""
    return codec.compress(data) if (codec := _CODECS.get(path.suffix.lower())) else data


def check_parallel(name: Path | str, count: int, other_name: Path | str, other_count: int) -> None:
    if count != other_count:
        raise SrcmtmError(
            f"{name} has {count} lines and {other_name} has {other_count}: "
            "parallel files need the same number"
        )


def read_parallel(first: Path, second: Path) -> tuple[list[str], list[str]]:
    first_lines, second_lines = read_lines(first), read_lines(second)
    check_parallel(first, len(first_lines), second, len(second_lines))
    return first_lines, second_lines


def read_test_set(input_path: Path, *reference_paths: Path) -> tuple[list[str], ...]:
    sides = [read_lines(input_path)]
    for path in reference_paths:
        sides.append(read_lines(path))
        check_parallel(input_path, len(sides[0]), path, len(sides[-1]))
        if not any(sides[-1]):
            raise SrcmtmError(f"{path} has no text")
    rows = enumerate(zip(*sides, strict=True), 1)
    if line_numbers := [number for number, row in rows if row[0] and not any(row[1:])]:
        raise SrcmtmError(
            f"{' and '.join(map(str, reference_paths))}, line {line_numbers[0]}: the reference is "
            f"blank, but that line of {input_path} is not ({len(line_numbers):,} such lines). "
            "Add the references, or remove those lines from all files"
        )
    return tuple(sides)


def decode_utf8(data: bytes, name: str, lines_before: int = 0) -> str:
    try:
        # NUL is valid UTF-8, but in a corpus it indicates UTF-16 or binary data.
        return data.replace(b"\0", b"\xff").decode()
    except UnicodeDecodeError as error:
        line_number = lines_before + data.count(b"\n", 0, error.start) + 1
        raise SrcmtmError(f"{name}, line {line_number}: {_NOT_UTF_8}") from None
