"""Word links: the Pharaoh format, gold files, and the alignment error rate."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from srcmtm.alignment.scoring import AlignmentScores
from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import read_lines

type Link = tuple[int, int]
LINK_DTYPE = np.dtype([("source", "=i2"), ("target", "=i2"), ("posterior", "=f4")])
_GOLD_LINK = re.compile(r"([0-9]{1,9})([-?])([0-9]{1,9})")


@dataclass(frozen=True)
class Alignment:
    links: list[Link]  # (source index, target index), from 0.
    posteriors: list[float]
    score: float | None  # Defined in scoring.py. None if a side is empty.


class LinkBatch(NamedTuple):
    """The concatenated links of consecutive sentence pairs."""

    links: np.ndarray
    link_counts: np.ndarray
    compute_scores: Callable[[], AlignmentScores]  # Deferred: most callers need only the links.

    def iter_alignments(self) -> Iterator[Alignment]:
        links = list(zip(self.links["source"].tolist(), self.links["target"].tolist(), strict=True))
        posteriors = self.links["posterior"].astype(float).clip(0, 1).round(4).tolist()
        scores = self.compute_scores().values.round(4).tolist()
        for span, score in zip(self._iter_spans(), scores, strict=True):
            yield Alignment(links[span], posteriors[span], None if np.isnan(score) else score)

    def format_pharaoh(self) -> Iterator[str]:
        """For speed, each distinct link is formatted once."""
        sources, targets = (self.links[side].astype(np.int64) for side in ("source", "target"))
        width = int(targets.max(initial=0)) + 1
        codes = sources * width + targets
        strings_by_code = np.empty(int(codes.max(initial=0)) + 1, object)
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            strings_by_code[code] = "{}-{}".format(*divmod(code, width))
        strings = strings_by_code[codes].tolist()
        return (" ".join(strings[span]) for span in self._iter_spans())

    def format_jsonl(self) -> Iterator[str]:
        return (json.dumps(vars(alignment)) for alignment in self.iter_alignments())

    def _iter_spans(self) -> Iterator[slice]:
        return (slice(*ends) for ends in pairwise([0, *np.cumsum(self.link_counts).tolist()]))


class GoldLinks(NamedTuple):
    sure: set[Link]
    possible: set[Link]  # A superset of `sure`.


class Accuracy(NamedTuple):
    """In percent."""

    aer: float
    precision: float
    recall: float

    def __str__(self) -> str:
        return f"AER {self.aer:.2f}, precision {self.precision:.2f}, recall {self.recall:.2f}"


def read_gold(path: Path) -> list[GoldLinks]:
    """`i-j` is a sure link, and `i?j` a possible one."""
    golds = []
    for line_number, line in enumerate(read_lines(Path(path)), 1):
        golds.append(gold := GoldLinks(set(), set()))
        for field in line.split():
            if not (match := _GOLD_LINK.fullmatch(field)):
                raise SrcmtmError(f"{path}, line {line_number}: {field[:20]!r} is not i-j or i?j")
            gold.possible.add(link := (int(match[1]), int(match[3])))
            if match[2] == "-":
                gold.sure.add(link)
    while golds and not golds[-1].possible:  # Trailing blank lines are not annotated pairs.
        golds.pop()
    if not any(gold.sure for gold in golds):
        raise SrcmtmError(f"{path} has no sure links")
    return golds


def check_gold(
    path: Path, golds: list[GoldLinks], source_lengths: np.ndarray, target_lengths: np.ndarray
) -> None:
    if len(golds) > (pair_count := len(source_lengths)):
        raise SrcmtmError(f"{path} has {len(golds)} lines, and the corpus only {pair_count}")
    for index, gold in enumerate(golds):
        source_length, target_length = source_lengths[index], target_lengths[index]
        for i, j in sorted(gold.possible):
            if i >= source_length or j >= target_length:
                raise SrcmtmError(
                    f"{path}, line {index + 1}: {i}-{j} is outside a pair of {source_length} and "
                    f"{target_length} tokens. Links count from 0, with the source first"
                )


def accuracy(links: Iterable[Iterable[Link]], golds: Iterable[GoldLinks]) -> Accuracy:
    """Computes Och and Ney's corpus-level metrics over the first pairs, which `golds` covers."""
    link_count = sure_count = sure_hits = possible_hits = 0
    for gold, predicted in zip(golds, map(set, links), strict=False):
        link_count, sure_count = link_count + len(predicted), sure_count + len(gold.sure)
        sure_hits += len(predicted & gold.sure)
        possible_hits += len(predicted & gold.possible)
    aer = 100 - 100 * (sure_hits + possible_hits) / max(link_count + sure_count, 1)
    precision = 100 * possible_hits / max(link_count, 1)
    return Accuracy(aer, precision, 100 * sure_hits / max(sure_count, 1))
