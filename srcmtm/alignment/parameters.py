"""The parameters of an alignment model, and their estimation from expected counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple, Self

import numpy as np

from srcmtm.alignment.bitext import Spellings
from srcmtm.alignment.methods import Method, Priors, Stage
from srcmtm_kernels.native import load_cpu_module

kernels = load_cpu_module().alignment
JUMP_COUNT = 2 * kernels.MAX_JUMP + 2
DISTORTION_COUNT = 2 * kernels.MAX_DISTORTION + 1
_PHRASE_BONUS = 8.0  # η of Deng and Byrne 2008: each phrase multiplies a segmentation's weight.
_EPSILON = 1e-20
_to_float32 = partial(np.ascontiguousarray, dtype=np.float32)


class PairCounts(NamedTuple):
    """Expected link counts for pairs of forms (words or stems), sorted by source."""

    sources: np.ndarray
    targets: np.ndarray
    values: np.ndarray  # [pairs, Method.count_columns]


class ExpectedCounts(NamedTuple):
    """The kernels' fixed-point accumulators, for NULL and for each array of a PositionModel."""

    null: np.ndarray
    jumps: np.ndarray  # Each row has the counts of taken jumps, then those of available jumps.
    phrase_lengths: np.ndarray
    fertilities: np.ndarray | None
    distortions: np.ndarray | None


class PositionModel(NamedTuple):
    """Arrays that are indexed by word have a last row for unknown words."""

    jumps: np.ndarray  # [classes and the start, JUMP_COUNT]: -7 to 7, then all other jumps.
    phrase_lengths: np.ndarray  # [words, max_phrase_length]
    fertilities: np.ndarray | None
    distortions: np.ndarray | None  # csrc/alignment/fertility.cpp describes the rows.

    @classmethod
    def create_initial(cls, word_count: int, priors: Priors) -> Self:
        """The initial jump weights favour the next word."""
        distances = np.abs(np.arange(JUMP_COUNT) - kernels.MAX_JUMP - 1)
        distances[-1] = kernels.MAX_JUMP + 2
        jumps = np.tile(1 / (1.0 + distances), (priors.class_count + 1, 1))
        return cls(_to_float32(jumps), np.ones((word_count + 1, 1), np.float32), None, None)

    def extend_for_stage(self, stage: Stage) -> Self:
        lengths, class_count = self.phrase_lengths, len(self.jumps)
        while lengths.shape[1] < stage.max_phrase_length:
            lengths = np.column_stack([lengths, lengths[:, -1] / _PHRASE_BONUS**2])
        if self.fertilities is not None or stage.model not in ("ibm3", "ibm4"):
            return self._replace(phrase_lengths=lengths)
        fertility = _normalize(0.2 ** np.abs(np.arange(kernels.FERTILITY_COUNT) - 1))
        distances = np.abs(np.arange(DISTORTION_COUNT) - kernels.MAX_DISTORTION)
        distortion, row_count = _normalize(1 / (1 + distances)), 1 + class_count * (class_count + 1)
        return self._replace(
            fertilities=_to_float32(np.tile(fertility, (len(lengths), 1))),
            distortions=_to_float32(np.tile(distortion, (row_count, 1))),
        )

    def allocate_counts(self) -> ExpectedCounts:
        null = np.zeros(len(self.phrase_lengths), np.int64)
        jumps = np.zeros((len(self.jumps), 2 * JUMP_COUNT), np.int64)
        lengths = np.zeros(self.phrase_lengths.shape, np.int64)
        rest = (None if array is None else np.zeros(array.shape, np.int64) for array in self[2:])
        return ExpectedCounts(null, jumps, lengths, *rest)

    def reestimate(self, counts: ExpectedCounts, priors: Priors) -> Self:
        """The M-step. Arrays without counts are unchanged."""
        jumps, lengths, fertilities, distortions = self
        weight = priors.position_smoothing
        if counts.jumps.any():
            jumps = _estimate_jumps(from_fixed_point(counts.jumps), priors)
        if counts.phrase_lengths.any():
            lengths = _smooth(from_fixed_point(counts.phrase_lengths), weight)
            lengths = _to_float32(lengths / _PHRASE_BONUS ** np.arange(lengths.shape[1]))
        if counts.fertilities is not None and counts.distortions is not None:
            fertilities = _to_float32(_smooth(from_fixed_point(counts.fertilities), weight))
            groups = np.split(from_fixed_point(counts.distortions), [1, 1 + len(jumps)])
            distortions = _to_float32(np.vstack([_smooth(group, 5 * weight) for group in groups]))
        return type(self)(jumps, lengths, fertilities, distortions)


@dataclass
class LanguageParameters:
    """Arrays that are indexed by word have a last entry for unknown words."""

    words: Sequence[str]
    stem_lengths: tuple[int, ...]
    frequencies: np.ndarray
    null_counts: np.ndarray  # How often NULL emitted each word.
    position_model: PositionModel
    spellings: Spellings
    # Sorted rows of (previous word, emitting word of this language, word, count), inside phrases.
    phrase_bigrams: np.ndarray | None = None

    @cached_property
    def form_indices(self) -> list[dict[str, int]]:
        """A map from form to id for each table: the words, then the stems of each length."""
        return [
            dict(zip(dict.fromkeys(word[:length] for word in self.words), count()))
            for length in (None, *self.stem_lengths)
        ]

    def get_form_ids(self, words: Sequence[str]) -> np.ndarray:
        """Returns [words, tables]. An unknown form gets the id after the last."""
        columns = [
            np.array([index.get(word[:length], len(index)) for word in words], np.int32)
            for index, length in zip(self.form_indices, (None, *self.stem_lengths), strict=True)
        ]
        return np.column_stack(columns)

    @cached_property
    def form_frequencies(self) -> list[np.ndarray]:
        tables = zip(self.get_form_ids(self.words).T, self.form_indices, strict=True)
        return [np.bincount(ids, self.frequencies[:-1], len(index) + 1) for ids, index in tables]

    @cached_property
    def ranks(self) -> np.ndarray:
        return np.argsort(np.argsort(-self.frequencies, kind="stable")).astype(np.int32)


@dataclass
class AlignmentModel:
    name: str
    method: Method
    source: LanguageParameters
    target: LanguageParameters
    tables: list[PairCounts]
    encoder_name: str | None = None

    @property
    def languages(self) -> tuple[LanguageParameters, LanguageParameters]:
        return self.source, self.target


def from_fixed_point(counts: np.ndarray) -> np.ndarray:
    return np.maximum(counts, 0) / kernels.COUNT_UNIT


def _normalize(counts: np.ndarray) -> np.ndarray:
    return counts / counts.sum(-1, keepdims=True)


def _smooth(counts: np.ndarray, weight: float) -> np.ndarray:
    """Normalizes each row after adding `weight` pseudo-counts of the pooled distribution."""
    return _normalize(counts + max(weight, 1e-9) * _normalize(counts.sum(0) + 0.5))


def _estimate_jumps(counts: np.ndarray, priors: Priors) -> np.ndarray:
    taken, available = np.hsplit(counts, 2)
    pooled = _normalize((taken.sum(0) + _EPSILON) / (available.sum(0) + _EPSILON))
    pooled = (1 - priors.jump_smoothing) * pooled + priors.jump_smoothing / JUMP_COUNT
    weight = priors.position_smoothing + _EPSILON
    jumps = _normalize((taken + weight * pooled) / (available + weight))
    return _to_float32(np.maximum(jumps, 1e-9))
