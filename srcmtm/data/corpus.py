"""Parallel text, read once and checked, then spooled to temporary files for further passes."""

import hashlib
import html
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cached_property
from itertools import batched, compress, islice
from pathlib import Path
from threading import Event
from typing import IO, NamedTuple, Self

import numpy as np

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.bilingual import detect_format, read_bilingual
from srcmtm.text.languages import Languages, get_base_language, get_path_language
from srcmtm.text.lines import check_parallel, encode_lines, normalize_line, read_file_blocks

type ParallelLines = tuple[list[str], list[str]]

VERSION_KEY, CORPUS_VERSION = "corpus_version", 2
"""A run or build stores the version, so that it resumes with the text that it started with.

Version 1 keeps Moses escapes, drops TMX placeholders, ignores spaces and ASCII punctuation in
hashes, and lets `train` keep the pairs of a given dev set.
"""
EMPTY_HASH = 0  # The hash of a line that is empty, or has only punctuation.
_CHUNK_BYTES = 1 << 22
_SAMPLE_BYTES = 24 << 20
_MAX_SAMPLE_LINE_LENGTH = 1000  # In characters: below SentencePiece's limit of 4,192 bytes.
_BLOCK_PAIRS = 100
_OVERLAP_SAMPLE_BYTES = 1 << 20
_MOSES_ESCAPE = re.compile(rb"&(?:amp|lt|gt|apos|quot|#124|#91|#93);")
_CLAUSE_PUNCTUATION = re.compile(rb"[.,;:!](?<![0-9].)(?=[ \n])")
_NON_ALNUM = bytes(code for code in range(128) if not chr(code).isalnum() and chr(code) != "\n")


class CorpusFiles(NamedTuple):
    sources: Sequence[str | Path] = ()
    targets: Sequence[str | Path] = ()  # One for each source, or none for monolingual text.
    bilingual: Sequence[str | Path] = ()  # Tables, TMX, PO or XLIFF.
    languages: Languages = "", ""  # If set, they select among the languages of such a file.
    columns: str = ""
    version: int = CORPUS_VERSION

    def __str__(self) -> str:
        *paths, last = map(str, (*self.sources, *self.targets, *self.bilingual))
        return f"{', '.join(paths)} and {last}" if paths else last

    def check_existence(self) -> None:
        for path in (*self.sources, *self.targets, *self.bilingual):
            if not Path(path).exists():
                raise SrcmtmError(f"cannot read {path}: No such file or directory")


class _Spool:
    """A temporary file with one language's lines, and their running digest."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.digest = file, hashlib.sha256()

    def append(
        self, blocks: Iterable[Sequence[str]], unescape: bool, cancelled: Event | None = None
    ) -> int:
        line_count = 0
        for block in blocks:
            if cancelled and cancelled.is_set():
                break
            data = encode_lines(block)
            if unescape:
                data = _MOSES_ESCAPE.sub(_unescape_entity, data)
            self.file.write(data)
            self.digest.update(data)
            line_count += len(block)
        return line_count


class Corpus:
    """The normalized lines of all files, concatenated. The spools vanish when the process exits."""

    def __init__(self, files: CorpusFiles, temporary_directory: Path | None) -> None:
        self.files, self.has_targets = files, bool(files.targets or files.bilingual)
        self.languages, self._unescape = _infer_languages(files), files.version > 1
        self.sizes: list[tuple[str, int]] = []  # (path, pair count) of each file, or file pair
        with ExitStack() as stack:
            self._spools = [
                _Spool(stack.enter_context(tempfile.TemporaryFile(dir=temporary_directory)))
                for _ in "st"
            ]
            for index, source in enumerate(map(Path, files.sources)):
                if files.targets:
                    self._record_size(source, self._read_pair(source, Path(files.targets[index])))
                else:
                    self._record_size(source, self._read_source(source))
            for path in map(Path, files.bilingual):
                self._record_size(path, self._read_bilingual(path))
            self._cleanup = stack.pop_all()
        self.keep_mask = np.ones(sum(size for _, size in self.sizes), bool)
        """A caller clears the entries of the pairs that `iter_chunks` must skip."""
        self._byte_count = sum(spool.file.tell() for spool in self._spools)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def pair_count(self) -> int:
        return int(self.keep_mask.sum())

    @property
    def fingerprint(self) -> str:
        """Depends only on the text, not on the files or their format."""
        digests = b"".join(spool.digest.digest() for spool in self._spools)
        mask = b"" if self.keep_mask.all() else np.packbits(self.keep_mask).tobytes()
        return hashlib.sha256(digests + mask).hexdigest()

    @cached_property
    def hashes(self) -> np.ndarray:
        """[2, all pairs]: `hash_lines` of the sources and of the targets."""
        hashes, start = np.empty((2, len(self.keep_mask)), np.uint64), 0
        for chunk in self.iter_chunks(np.ones_like(self.keep_mask)):
            hashes[:, start : start + len(chunk[0])] = list(map(self.hash_lines, chunk))
            start += len(chunk[0])
        return hashes

    def hash_lines(self, lines: Sequence[str]) -> np.ndarray:
        """64-bit hashes that ignore letter case, and punctuation at the end of a clause."""
        text = "\n".join([*lines, ""]).lower().encode()
        if self.files.version > 1:
            text = _CLAUSE_PUNCTUATION.sub(b"", text).replace(b"  ", b" ").replace(b" \n", b"\n")
        else:
            text = text.translate(None, _NON_ALNUM)
        digests = [
            hashlib.blake2b(key, digest_size=8).digest() if key.lstrip(_NON_ALNUM) else bytes(8)
            for key in text.split(b"\n")[:-1]
        ]
        return np.frombuffer(b"".join(digests), "<u8")

    @cached_property
    def has_close_languages(self) -> bool:
        """True for pairs such as pt-BR and pt-PT, where a copy is often the correct translation."""
        source, target = self.languages
        if source != target and get_base_language(source) == get_base_language(target):
            return True
        shared_count = word_count = 0
        for pair in zip(*self.read_lines(self.sample_mask(_OVERLAP_SAMPLE_BYTES, 0)), strict=True):
            first, second = (set(re.findall(r"[^\W\d]+", line.lower())) for line in pair)
            if first != second:
                shared_count += len(first & second)
                word_count += max(len(first), len(second))
        return 2 * shared_count > word_count

    def iter_chunks(self, mask: np.ndarray | None = None) -> Iterator[ParallelLines]:
        """Yields the pairs that `mask` selects, or else `keep_mask`, a few megabytes at a time."""
        mask, start = self.keep_mask if mask is None else mask, 0
        source, target = (spool.file for spool in self._spools)
        source.seek(0)
        target.seek(0)
        while source_lines := source.readlines(_CHUNK_BYTES):
            target_lines = list(islice(target, len(source_lines)))
            selectors = mask[start : start + len(source_lines)].tolist()
            start += len(selectors)
            if any(selectors):
                yield _decode_lines(source_lines, selectors), _decode_lines(target_lines, selectors)

    def read_lines(self, mask: np.ndarray | None = None) -> ParallelLines:
        lines: ParallelLines = [], []
        for sources, targets in self.iter_chunks(mask):
            lines[0].extend(sources)
            lines[1].extend(targets)
        return lines

    def sample_mask(self, max_bytes: int, seed: int) -> np.ndarray:
        """Selects kept pairs uniformly at random, up to about `max_bytes` in total."""
        uniform = np.random.default_rng(seed).random(len(self.keep_mask))
        return self.keep_mask & (uniform < max_bytes / self._byte_count)

    def sample_lines(self, seed: int) -> list[str]:
        """Lines of both languages, for training a tokenizer."""
        pairs = zip(*self.read_lines(self.sample_mask(_SAMPLE_BYTES, seed)), strict=True)
        lines = [line[:_MAX_SAMPLE_LINE_LENGTH] for pair in pairs if all(pair) for line in pair]
        if not lines:
            raise SrcmtmError(f"every pair of {self.files} has an empty side")
        return lines

    def _record_size(self, path: Path, pair_count: int) -> None:
        if not pair_count:
            raise SrcmtmError(f"{path} is empty")
        self.sizes.append((str(path), pair_count))

    def _read_pair(self, source: Path, target: Path) -> int:
        # Concurrently: one program may write to both pipes, and decompression releases the GIL.
        with ThreadPoolExecutor(2) as pool:
            cancelled = Event()
            futures = [
                pool.submit(spool.append, read_file_blocks(path), self._unescape, cancelled)
                for spool, path in zip(self._spools, (source, target), strict=True)
            ]
            try:
                wait(futures, return_when=FIRST_EXCEPTION)
            finally:
                cancelled.set()  # An error or Ctrl-C does not wait for the end of a large file.
        source_count, target_count = (future.result() for future in futures)
        check_parallel(source, source_count, target, target_count)
        return source_count

    def _read_source(self, source: Path) -> int:
        line_count = self._spools[0].append(read_file_blocks(source), self._unescape)
        self._spools[1].file.write(b"\n" * line_count)
        return line_count

    def _read_bilingual(self, path: Path) -> int:
        file_format, options = detect_format(path), (self.files.columns, self.files.version > 1)
        self.languages, pairs = read_bilingual(path, self.languages, *options)
        if is_catalog := file_format in ("po", "xliff"):
            pairs = ((normalize_line(source), normalize_line(target)) for source, target in pairs)
        count = 0
        for block in batched(pairs, _BLOCK_PAIRS):
            for spool, lines in zip(self._spools, zip(*block, strict=True), strict=True):
                spool.append([lines], self._unescape and file_format == "table")
            count += len(block)
        if is_catalog and not count:
            raise SrcmtmError(f"{path} has no approved translations")
        return count


def _unescape_entity(match: re.Match[bytes]) -> bytes:
    return html.unescape(match[0].decode()).encode()


def _infer_languages(files: CorpusFiles) -> Languages:
    """`files.languages`, or else those in the file names. A conflict suggests swapped files."""
    languages = []
    sides = (files.sources, "--src-lang"), (files.targets, "--tgt-lang")
    for requested, (paths, flag) in zip(files.languages, sides, strict=True):
        path_languages = {path: tag for path in paths if (tag := get_path_language(Path(path)))}
        if not requested and len(set(map(get_base_language, path_languages.values()))) > 1:
            raise SrcmtmError(
                f"{' and '.join(map(str, path_languages))} are named as different languages. "
                f"If they are the same, give it as {flag}"
            )
        languages.append(requested or next(iter(path_languages.values()), ""))
    return languages[0], languages[1]


def _decode_lines(lines: list[bytes], selectors: list[bool]) -> list[str]:
    return b"".join(compress(lines, selectors)).decode().split("\n")[:-1]
