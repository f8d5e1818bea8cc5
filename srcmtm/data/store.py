"""The token store: a corpus tokenized once, in memory-mapped files that all ranks share."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import xxhash

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import create_directory_atomically
from srcmtm.data.corpus import Corpus, ParallelLines
from srcmtm.model.packing import Ints, Packed, compute_positions
from srcmtm.text.marks import encode_marked_lines
from srcmtm.text.tokenizer import Tokenizer

_HEADER_FILE = "store.json"
_SIDES = ("source", "target")
_MAX_COPY_FRACTION = 0.9


@dataclass(frozen=True)
class StoreIdentity:
    """Everything that a store's content depends on. A store with another identity is rebuilt."""

    text_sha256: str
    tokenizer_sha256: str
    max_length: int
    max_ratio: float
    term_marks: bool = False
    format_version: int = 1


class CorpusSide:
    """One language's sentences."""

    def __init__(self, directory: Path, name: str, dtype: str) -> None:
        self._tokens = np.asarray(np.memmap(directory / f"{name}.tokens", dtype, "r"))
        self._offsets = np.asarray(np.memmap(directory / f"{name}.offsets", "<i8", "r"))
        self.sentence_count, self.token_count = len(self._offsets) - 1, len(self._tokens)

    def get_lengths(self, indices: Ints | slice = slice(None)) -> Ints:
        return self._offsets[1:][indices] - self._offsets[:-1][indices]

    def sample_tokens(self, uniform: np.ndarray) -> Ints:
        """Maps each value of `uniform`, in [0, 1), to a token of the unigram distribution."""
        return self._tokens[(uniform * self.token_count).astype(np.int64)].astype(np.int64)

    def gather_sentences(self, indices: Ints) -> Packed:
        lengths = self.get_lengths(indices)
        rows = np.repeat(self._offsets[indices], lengths) + compute_positions(lengths)
        return Packed(self._tokens[rows].astype(np.int64), lengths)


class TokenStore:
    def __init__(self, directory: Path) -> None:
        header = json.loads((directory / _HEADER_FILE).read_bytes())
        self.source, self.target = (CorpusSide(directory, side, header["dtype"]) for side in _SIDES)
        self.dropped: dict[str, int] = header["dropped"]


def is_store_current(directory: Path, identity: StoreIdentity) -> bool:
    try:
        header = json.loads((directory / _HEADER_FILE).read_bytes())
        is_same = header["recipe"] == asdict(identity)
        return is_same and header["checksums"] == _compute_checksums(directory)
    except OSError, ValueError, KeyError, TypeError:
        return False


def build_store(
    directory: Path,
    corpus: Corpus,
    tokenizer: Tokenizer,
    identity: StoreIdentity,
    threads: int,
    preprocess: Callable[[ParallelLines], ParallelLines] = lambda pairs: pairs,
) -> None:
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    dropped: Counter[str] = Counter()
    copy_count = 0
    encode_sources = encode_marked_lines if identity.term_marks else type(tokenizer).encode
    with create_directory_atomically(directory) as partial:
        with ExitStack() as stack:
            writers = [_SideWriter(partial, side, dtype, stack) for side in _SIDES]
            for sources, targets in map(preprocess, corpus.iter_chunks()):
                sides = [
                    Packed.from_sequences(encode_sources(tokenizer, sources, threads)),
                    Packed.from_sequences(tokenizer.encode_targets(targets, threads)),
                ]
                keep_mask = _filter_by_length(sides[0].lengths, sides[1].lengths, identity, dropped)
                is_copy = [src == tgt for src, tgt in zip(sources, targets, strict=True)]
                copy_count += int(np.sum(keep_mask, where=is_copy))
                for writer, side in zip(writers, sides, strict=True):
                    writer.append(side, keep_mask)
        _check_usable(corpus, dropped, copy_count)
        header = {"recipe": asdict(identity), "dtype": dtype, "dropped": +dropped}
        header["checksums"] = _compute_checksums(partial)
        (partial / _HEADER_FILE).write_text(json.dumps(header))
        shutil.rmtree(directory, ignore_errors=True)


def format_drop_counts(dropped: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in dropped.items() if count)


class _SideWriter:
    def __init__(self, directory: Path, name: str, dtype: str, stack: ExitStack) -> None:
        self._tokens = stack.enter_context((directory / f"{name}.tokens").open("wb"))
        self._offsets = stack.enter_context((directory / f"{name}.offsets").open("wb"))
        self._offsets.write(np.zeros(1, "<i8").tobytes())
        self._dtype, self._token_count = dtype, 0

    def append(self, side: Packed, keep_mask: np.ndarray) -> None:
        tokens = side.tokens[np.repeat(keep_mask, side.lengths)]
        self._tokens.write(tokens.astype(self._dtype).tobytes())
        ends = self._token_count + np.cumsum(side.lengths[keep_mask])
        self._offsets.write(ends.astype("<i8").tobytes())
        self._token_count += len(tokens)


def _filter_by_length(
    source: Ints, target: Ints, identity: StoreIdentity, dropped: Counter[str]
) -> np.ndarray:
    """The keep mask for these `source` and `target` lengths. Counts the rest in `dropped`."""
    shorter, longer = np.minimum(source, target), np.maximum(source, target)
    rejections = {
        "empty": shorter == 0,
        "longer than model.max_length": longer > identity.max_length,
        "past data.max_ratio": longer > identity.max_ratio * (shorter + 1),
    }
    keep_mask = np.ones(len(source), bool)
    for reason, rejected in rejections.items():
        dropped[reason] += int((rejected & keep_mask).sum())
        keep_mask &= ~rejected
    return keep_mask


def _check_usable(corpus: Corpus, dropped: Counter[str], copy_count: int) -> None:
    files, pair_count = corpus.files, corpus.pair_count
    if 2 * dropped.total() > pair_count:
        reasons = format_drop_counts(dropped)
        raise SrcmtmError(f"most of the {pair_count} pairs of {files} would be dropped: {reasons}")
    fraction = copy_count / (pair_count - dropped.total())
    if fraction == 1 or (fraction >= _MAX_COPY_FRACTION and not corpus.has_close_languages):
        raise SrcmtmError(f"{copy_count} pairs of {files} have the same text on both sides")


def _compute_checksums(directory: Path) -> dict[str, str]:
    checksums = {}
    for name in (f"{side}.{kind}" for side in _SIDES for kind in ("tokens", "offsets")):
        with (directory / name).open("rb") as file:
            checksums[name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return checksums
