"""Drops the pairs that a model should not train on. docs/building.md explains the method."""

import logging
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

import numpy as np

from srcmtm.alignment.aligner import Aligner
from srcmtm.alignment.bitext import Bitext
from srcmtm.alignment.options import LinkOptions
from srcmtm.building.language_detection import LanguageDetector, select_alphabetic_words
from srcmtm.building.words import create_bitext
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.progress import ProgressLogger
from srcmtm.data.corpus import EMPTY_HASH, Corpus
from srcmtm.text.lines import encode_lines

_SAMPLE_BYTES = 24 << 20
_MIN_ALIGNED_PAIRS = 1000  # An aligner trained on fewer pairs gives unreliable scores.
_MAX_NEGATIVES = 5000
_MAX_TERM_WORDS = 3, 8
"""For the shorter and the longer side. One unknown word would dominate the score of a term."""
_MISALIGNED_PAIR_COST = 3  # The cost of keeping one, where dropping a good pair costs 1.
_log = logging.getLogger("srcmtm")


class DropReason(IntEnum):
    EMPTY = 1
    COPY = 2
    DUPLICATE = 3
    WRONG_LANGUAGE = 4
    MISALIGNED = 5
    LIKE_A_DEV_PAIR = 6

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class PairFilter:
    """Clears pairs in `corpus.keep_mask`, and records the first reason for each."""

    def __init__(self, corpus: Corpus) -> None:
        self._corpus, self.reasons = corpus, np.zeros(len(corpus.keep_mask), np.uint8)

    def drop_pairs(self, mask: np.ndarray, reason: DropReason) -> None:
        self.reasons[mask & self._corpus.keep_mask] = reason
        self._corpus.keep_mask &= ~mask

    def drop_empty(self) -> None:
        self.drop_pairs((self._corpus.hashes == EMPTY_HASH).any(0), DropReason.EMPTY)

    def drop_noisy(self, threads: int) -> None:
        """Drops copies, duplicates, pairs in the wrong language and misaligned pairs."""
        corpus, (source_hashes, target_hashes) = self._corpus, self._corpus.hashes
        if not corpus.has_close_languages:
            self.drop_pairs(source_hashes == target_hashes, DropReason.COPY)
        if 2 * corpus.pair_count < len(corpus.keep_mask):
            raise SrcmtmError(
                f"most of the {len(corpus.keep_mask)} pairs of {corpus.files} have an empty side, "
                "or the same text on both sides"
            )
        is_first = mask_first_occurrences(source_hashes * np.uint64(3) + target_hashes)
        self.drop_pairs(~is_first, DropReason.DUPLICATE)
        if (scored_count := corpus.pair_count) < _MIN_ALIGNED_PAIRS:
            _log.info(f"alignment is not checked in fewer than {_MIN_ALIGNED_PAIRS:,} pairs")
            return
        scores, is_foreign, negative_scores = _score_corpus(corpus, threads)
        self.drop_pairs(is_foreign, DropReason.WRONG_LANGUAGE)
        threshold = _choose_threshold(scores[corpus.keep_mask], negative_scores)
        self.drop_pairs(scores <= threshold, DropReason.MISALIGNED)
        if 2 * corpus.pair_count < scored_count:
            raise SrcmtmError(
                f"most pairs of {corpus.files} do not look like translations of each other. Are "
                "the lines misaligned? If they are correct, give --no-clean"
            )

    def count_dropped(self) -> dict[str, int]:
        counts = np.bincount(self.reasons, minlength=len(DropReason) + 1)
        return {str(reason): int(counts[reason]) for reason in DropReason if counts[reason]}

    def write_dropped(self, path: Path) -> None:
        prefixes = self._iter_row_prefixes()
        with path.open("wb") as file:
            file.write(b"reason\tfile\tpair\tsource\ttarget\n")
            for sources, targets in self._corpus.iter_chunks(self.reasons > 0):
                rows = zip(sources, targets, prefixes, strict=False)
                file.write(encode_lines(f"{prefix}\t{src}\t{tgt}" for src, tgt, prefix in rows))

    def _iter_row_prefixes(self) -> Iterator[str]:
        offset = 0
        for name, pair_count in self._corpus.sizes:
            reasons, escaped_name = self.reasons[offset : offset + pair_count], repr(name)[1:-1]
            for index in np.flatnonzero(reasons):
                yield f"{DropReason(int(reasons[index]))!s}\t{escaped_name}\t{index + 1}"
            offset += pair_count


def mask_first_occurrences(hashes: np.ndarray) -> np.ndarray:
    is_first = np.zeros(len(hashes), bool)
    is_first[np.unique(hashes, return_index=True)[1]] = True
    return is_first


def _score_corpus(corpus: Corpus, threads: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each pair's alignment score, a mask of foreign pairs, and the scores of negatives.

    An aligner memorises the rare words of its training pairs, so each fold of two is scored by an
    aligner trained on the other fold. A negative is a source with another pair's target.
    """
    rng, progress = np.random.default_rng(0), ProgressLogger("pairs checked", corpus.pair_count)
    sample, first_fold = (
        corpus.sample_mask(_SAMPLE_BYTES, 1),
        rng.random(len(corpus.keep_mask)) < 0.5,
    )
    scores, is_foreign = np.zeros(len(sample), np.float32), np.zeros_like(sample)
    negative_scores = []
    for fold in (first_fold, ~first_fold):
        training_bitext = create_bitext(*corpus.read_lines(sample & ~fold))
        aligner = Aligner.train_on_bitext(training_bitext, "joint", threads)
        detectors = list(map(LanguageDetector, training_bitext))
        fold_indices, offset = np.flatnonzero(fold & corpus.keep_mask), 0
        for chunk in corpus.iter_chunks(fold & corpus.keep_mask):
            bitext, indices = create_bitext(*chunk), fold_indices[offset : offset + len(chunk[0])]
            scores[indices], has_opposite_language = _score_pairs(aligner, bitext, corpus)
            # If both sides are unusual, they are a style such as headings, or they fail to align.
            has_third = detectors[0].is_foreign(bitext[0]) != detectors[1].is_foreign(bitext[1])
            is_foreign[indices] = has_opposite_language | has_third
            offset += len(indices)
            progress.advance(len(indices))
        sources, targets = corpus.read_lines(sample & fold)
        order = rng.permutation(len(sources))[: _MAX_NEGATIVES + 1]
        negatives = create_bitext([sources[i] for i in order[1:]], [targets[i] for i in order[:-1]])
        negative_scores.append(_score_pairs(aligner, negatives, corpus)[0])
    return scores, is_foreign, np.concatenate(negative_scores)


def _score_pairs(aligner: Aligner, bitext: Bitext, corpus: Corpus) -> tuple[np.ndarray, np.ndarray]:
    """Returns the scores, and a mask of the pairs that have a side in the opposite language.

    The score is NaN for a pair that is short enough to be a term, not counting numbers and symbols.
    """
    batches = (batch.compute_scores() for batch in aligner.iter_links(bitext, LinkOptions()))
    scores, is_copy, is_opposite = map(np.concatenate, zip(*batches, strict=True))
    lengths = [np.bincount(select_alphabetic_words(text)[1], None, len(scores)) for text in bitext]
    scores[(np.sort(lengths, axis=0).T <= _MAX_TERM_WORDS).all(1)] = np.nan
    if corpus.has_close_languages:  # The aligner caps these scores, but such pairs are correct.
        scores[is_copy | is_opposite], is_opposite[:] = np.nan, False
    return scores, is_opposite


def _choose_threshold(scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Returns the threshold with the lowest cost, if misaligned pairs score as negatives do.

    A good pair rarely scores below the median of the negatives, so twice the count of pairs that do
    estimates the count of misaligned pairs. A clean corpus therefore gets a low threshold.
    """
    scores, thresholds = (np.sort(array[~np.isnan(array)]) for array in (scores, negative_scores))
    if min(len(scores), count := len(thresholds)) < _MIN_ALIGNED_PAIRS // 2:
        return -np.inf
    dropped_counts = np.searchsorted(scores, thresholds, "right")
    misaligned_count = min(2 * dropped_counts[count // 2], len(scores))
    true_positives = np.minimum(misaligned_count * np.arange(1, count + 1) / count, dropped_counts)
    gains = _MISALIGNED_PAIR_COST * true_positives - (dropped_counts - true_positives)
    return float(thresholds[gains.argmax()])
