import bz2
import gzip
import io
import lzma
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError
from srcmtm.text.lines import (
    MAX_LINE_BYTES,
    normalize_line,
    normalize_nfc,
    normalize_strings,
    read_blocks,
    read_blocks_or_errors,
    read_lines,
)

LINES = ["Größe é", "", "zwei Wörter"]
TEXT = "\n".join([*LINES, ""])
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


class SlowStream(io.BytesIO):
    """A pipe that delivers a few bytes at a time."""

    chunk_size = 1

    def read1(self, size):
        return super().read1(min(size, self.chunk_size))


def read_stream(stream):
    return [line for block in read_blocks(stream, "input") for line in block]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT[:-1],
        TEXT.replace("\n", " \t\n  ")[:-2],
        unicodedata.normalize("NFD", TEXT),
        *(TEXT.replace(" ", space) for space in "\r\x85\u2028\xa0\t\x0c"),
    ],
)
def test_bom_line_endings_and_white_space_are_normalized(content):
    assert read_stream(io.BytesIO(content.encode())) == LINES


@given(texts, st.integers(1, 9))
def test_only_lf_ends_a_line_for_any_chunk_size(text, chunk_size):
    stream = SlowStream((text + "\n").encode())
    stream.chunk_size = chunk_size
    assert read_stream(stream) == [normalize_line(line) for line in text.split("\n")]


@given(texts)
def test_normalization_is_idempotent(text):
    assert normalize_line(normalize_line(text)) == normalize_line(text)


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (TEXT.encode("utf-16"), 1),
        (b"plain ascii\n".decode().encode("utf-16-le"), 1),
        (b"one\ntwo\n" + TEXT.encode("latin-1"), 3),
        (b"one\nt\0o\n", 2),
    ],
)
def test_invalid_utf8_error_names_the_line(data, line):
    with pytest.raises(SrcmtmError, match=f"input, line {line}: .*save as UTF-8"):
        read_stream(SlowStream(data))


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("xz", lzma), ("bz2", bz2)])
def test_compressed_files_are_read_and_corruption_is_detected(tmp_path, suffix, codec):
    path, data = tmp_path / f"text.{suffix}", codec.compress(TEXT.encode())
    path.write_bytes(data)
    assert read_lines(path) == LINES
    for damaged in (data[:-5], b"no archive at all"):
        path.write_bytes(damaged)
        with pytest.raises(SrcmtmError, match="truncated or damaged"):
            read_lines(path)


@pytest.mark.parametrize("count", [1, 400_000])
def test_cr_only_line_ends_are_rejected_after_a_bounded_read(count):
    stream = io.BytesIO(b"A dog runs.\rA cat sleeps.\r" * count)
    with pytest.raises(SrcmtmError, match="the lines of input end in CR alone"):
        list(read_blocks_or_errors(stream, "input", str))
    assert stream.tell() <= 2 * MAX_LINE_BYTES


def test_overlong_line_is_rejected_after_a_bounded_read():
    stream = io.BytesIO(b"short\n" + b"a" * (9 * MAX_LINE_BYTES))
    with pytest.raises(SrcmtmError, match="line 2: longer than"):
        read_stream(stream)
    assert stream.tell() <= 2 * MAX_LINE_BYTES


@pytest.mark.parametrize("size", [MAX_LINE_BYTES + 1, 2 * MAX_LINE_BYTES - 2, 20 * MAX_LINE_BYTES])
def test_overlong_line_is_skipped_in_bounded_memory(size):
    stream = io.BytesIO(b"a\n" + b"x" * size + b"\nb\n" + b"x" * size)
    tracemalloc.start()
    blocks = list(read_blocks_or_errors(stream, "input", str))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [block if isinstance(block, list) else None for block in blocks] == [
        ["a"], None, ["b"], None,
    ]  # fmt: skip
    assert peak < 10 * MAX_LINE_BYTES


def test_strings_are_validated_like_file_lines():
    assert normalize_strings(["\ufeff a\r\nb ", "e\u0301"]) == ["a b", "é"]
    for invalid in ("\ud800", "a\0", "a" * (MAX_LINE_BYTES + 1)):
        with pytest.raises(SrcmtmError, match="line 2"):
            normalize_strings(["fine", invalid])
    with pytest.raises(TypeError, match="list of strings"):
        normalize_strings("one string")


@given(st.text("aé각ᄀ\u1161\u0301\u0316\u0327\u0344\u0f73\u212b ", max_size=12))
def test_nfc_of_long_text_matches_unicodedata(text):
    assert normalize_nfc(text * 200) == unicodedata.normalize("NFC", text * 200)


def test_longest_run_of_combining_marks_is_sorted():
    marks = MAX_LINE_BYTES // 4 - 1  # Quadratic sorting would take minutes.
    assert normalize_strings(["q" + "\u0301\u0316" * marks]) == [
        "q" + "\u0316" * marks + "\u0301" * marks
    ]
