"""The arguments of the kernels' passes over a bitext. The kernels read the fields by name."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from srcmtm.alignment.bitext import Bitext, EncodedText
from srcmtm.alignment.lexical import LexicalFactors, MappedVocabulary
from srcmtm.alignment.methods import Stage
from srcmtm.alignment.parameters import AlignmentModel, ExpectedCounts, PositionModel, kernels
from srcmtm.alignment.similarity import EmissionWeights

_CELLS_PER_THREAD = 1 << 22  # For each kernel call. Progress and Ctrl-C are handled between calls.
_BINCOUNT_ROWS = 1 << 20


class PassSide(NamedTuple):
    text: EncodedText
    lexical: LexicalFactors
    position_model: PositionModel
    counts: ExpectedCounts
    phrase_bigrams: np.ndarray | None


class CorpusPass(NamedTuple):
    source: PassSide
    target: PassSide
    tables: list[Any]
    stage: Stage
    threads: int
    weights: EmissionWeights | None = None

    def apply_weights(self, weights: EmissionWeights) -> Self:
        sides = []
        for side in self.source, self.target:
            jumps = side.position_model.jumps**weights.jump_exponent
            sides.append(side._replace(position_model=side.position_model._replace(jumps=jumps)))
        return self._replace(source=sides[0], target=sides[1], weights=weights)


class LookupTables:
    """A model's pair counts as native hash tables, and their marginal totals for each side."""

    def __init__(self, model: AlignmentModel, threads: int, is_training: bool = False) -> None:
        self._model, self._threads = model, threads
        self._tables: list[Any] = []
        self.totals: tuple[list[np.ndarray], ...] = [], []
        for index, pairs in enumerate(model.tables):
            sizes = [len(language.form_indices[index]) + 1 for language in model.languages]
            self._tables.append(kernels.PairTable(pairs, sizes[0], is_training, threads))
            self.totals[0].append(_sum_by_id(pairs.sources, pairs.values[:, 0], sizes[0]))
            self.totals[1].append(_sum_by_id(pairs.targets, pairs.values[:, -1], sizes[1]))

    def build_pass(
        self, bitext: Bitext, vocabularies: Sequence[MappedVocabulary], stage: Stage
    ) -> CorpusPass:
        sides = []
        for side, vocabulary in enumerate(vocabularies):
            language = self._model.languages[side]
            jumps, lengths, fertilities, distortions = language.position_model
            rows = np.concatenate([vocabulary.model_ids, [-1]])  # The last is for unknown words.
            fertilities = None if fertilities is None else fertilities[rows]
            positions = PositionModel(jumps, lengths[rows], fertilities, distortions)
            lexical = vocabulary.compute_factors(self.totals[side])
            counts = positions.allocate_counts()
            sides.append(
                PassSide(bitext[side], lexical, positions, counts, language.phrase_bigrams)
            )
        return CorpusPass(sides[0], sides[1], self._tables, stage, self._threads)


def build_vocabularies(model: AlignmentModel, bitext: Bitext) -> list[MappedVocabulary]:
    sides = zip(bitext, model.languages, strict=True)
    return [MappedVocabulary(text, language, model.method.priors) for text, language in sides]


def iter_pair_ranges(bitext: Bitext, threads: int) -> Iterator[tuple[int, int]]:
    """Yields (begin, end), aligned to the chunks over which the kernels accumulate subtotals."""
    cells = np.cumsum((bitext.source.lengths + 1) * (bitext.target.lengths + 1))
    begin, step = 0, kernels.PAIRS_PER_CHUNK
    while begin < bitext.pair_count:
        limit = np.searchsorted(cells, cells[begin] + _CELLS_PER_THREAD * threads)
        end = min(begin + step * max(4 * threads, int(limit - begin) // step), bitext.pair_count)
        yield begin, end
        begin = end


def _sum_by_id(ids: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """Works in blocks, since bincount makes 64-bit copies of its arguments."""
    totals = np.zeros(size)
    for start in range(0, len(ids), _BINCOUNT_ROWS):
        block = slice(start, start + _BINCOUNT_ROWS)
        totals += np.bincount(ids[block], values[block], size)
    return totals
