"""Tokenised parallel text as word ids. Only ASCII spaces and tabs separate tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, count
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import check_parallel, normalize_nfc, read_file_blocks, validate_strings

MAX_SENTENCE_TOKENS = 2000
_SEPARATOR = "|||"
_BLOCK_LINES = 10_000


class Spellings(NamedTuple):
    """The distinct tokens of a corpus before case folding, with each one's word id and count."""

    tokens: Sequence[str]
    word_ids: np.ndarray
    counts: np.ndarray

    def group_by_word(self) -> dict[int, list[tuple[str, float]]]:
        """Maps each word id to its spellings and their relative frequencies, highest first."""
        fractions = self.counts / np.bincount(self.word_ids, self.counts)[self.word_ids]
        groups = defaultdict(list)
        for index in np.argsort(-fractions, kind="stable").tolist():
            groups[int(self.word_ids[index])].append((self.tokens[index], float(fractions[index])))
        return groups


class EncodedText(NamedTuple):
    word_ids: np.ndarray  # int32. Sentence i is word_ids[offsets[i] : offsets[i + 1]].
    offsets: np.ndarray
    vocabulary: Sequence[str]  # Case-folded and in NFC.
    spellings: Spellings | None = None

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_spellings(self) -> Spellings:
        """By default, each word is its only spelling."""
        ids = np.arange(len(self.vocabulary), dtype=np.int32)
        return self.spellings or Spellings(self.vocabulary, ids, np.ones_like(ids, np.int64))

    def get_sentence(self, index: int) -> str:
        """Uses the most frequent spelling of each word."""
        word_ids = self.word_ids[self.offsets[index] : self.offsets[index + 1]]
        spellings = self.get_spellings().group_by_word()
        return " ".join(spellings[word_id][0][0] for word_id in word_ids.tolist())


class Bitext(NamedTuple):
    source: EncodedText
    target: EncodedText

    @property
    def pair_count(self) -> int:
        return len(self.source.offsets) - 1

    @classmethod
    def from_lines(cls, sources: Iterable[str], targets: Iterable[str]) -> Self:
        builders = _TextBuilder("the source"), _TextBuilder("the target")
        for builder, strings in zip(builders, (sources, targets), strict=True):
            for block in batched(validate_strings(strings), _BLOCK_LINES):
                builder.add_lines(list(map(_strip_line, block)))
        return cls(*_build_parallel(*builders))

    @classmethod
    def read(cls, source: Path, target: Path) -> Self:
        """Reads the files concurrently, since one process may be writing to two pipes."""
        builders = _TextBuilder(str(source)), _TextBuilder(str(target))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(_TextBuilder.add_file, builders, (source, target)))
        return cls(*_build_parallel(*builders))

    @classmethod
    def read_joined(cls, path: Path) -> Self:
        """Reads lines of `source ||| target`."""
        source, target = _TextBuilder(str(path)), _TextBuilder(str(path))
        for block in read_file_blocks(path, _strip_line):
            rows = [line.split(_SEPARATOR) if line.strip() else ("", "") for line in block]
            for line_number, fields in enumerate(rows, source.line_count + 1):
                if len(fields) != 2:
                    cause = f"has {'no' if len(fields) == 1 else 'more than one'} {_SEPARATOR}"
                    raise SrcmtmError(
                        f"{path}, line {line_number} {cause} between source and target"
                    )
            source.add_lines([fields[0] for fields in rows])
            target.add_lines([fields[1] for fields in rows])
        return cls(source.build(), target.build())


class _TextBuilder:
    def __init__(self, name: str) -> None:
        self.name, self.line_count = name, 0
        # Splitting at single spaces leaves empty tokens, and a line's end is a token too.
        self._token_ids = defaultdict(count().__next__, {"": -1, "\n": -2})
        self._blocks: list[np.ndarray] = [np.zeros(0, np.int32)]
        self._lengths: list[np.ndarray] = [np.zeros(1, np.int64)]

    def add_file(self, path: Path) -> None:
        for block in read_file_blocks(path, _strip_line):
            self.add_lines(block)

    def add_lines(self, lines: list[str]) -> None:
        tokens = " \n ".join([*lines, ""]).replace("\t", " ").split(" ")
        ids = np.fromiter(map(self._token_ids.__getitem__, tokens), np.int32, len(tokens))
        ids = ids[ids != -1]
        lengths = np.diff(np.flatnonzero(ids == -2), prepend=-1) - 1
        if (is_too_long := lengths > MAX_SENTENCE_TOKENS).any():
            location = f"{self.name}, line {self.line_count + 1 + is_too_long.argmax()}"
            raise SrcmtmError(f"{location}: more than the limit of {MAX_SENTENCE_TOKENS:,} tokens")
        self._blocks.append(ids[ids >= 0])
        self._lengths.append(lengths)
        self.line_count += len(lines)

    def build(self) -> EncodedText:
        vocabulary, tokens = defaultdict[str, int](count().__next__), list(self._token_ids)[2:]
        token_to_word = np.array([vocabulary[_fold_case(token)] for token in tokens], np.int32)
        spellings = Spellings(tokens, token_to_word, np.zeros(len(tokens), np.int64))
        for block in self._blocks:
            np.add.at(spellings.counts, block, 1)
        word_ids = np.concatenate([token_to_word[block] for block in self._blocks])
        offsets = np.cumsum(np.concatenate(self._lengths))
        return EncodedText(word_ids, offsets, list(vocabulary), spellings)


def _build_parallel(source: _TextBuilder, target: _TextBuilder) -> tuple[EncodedText, EncodedText]:
    check_parallel(source.name, source.line_count, target.name, target.line_count)
    return source.build(), target.build()


def _strip_line(line: str) -> str:
    """A line of any kind of white space counts as empty."""
    line = line.rstrip("\r").lstrip("\ufeff")
    return "" if line.isspace() else line


def _fold_case(token: str) -> str:
    folded = normalize_nfc("".join(token.split()).casefold())
    return token if folded == token else folded  # Most words then share their token's memory.
