"""Expectation-maximisation over the stages of a method."""

from collections.abc import Callable, Iterator

import numpy as np

from srcmtm.alignment import parameters
from srcmtm.alignment.bitext import Bitext, EncodedText
from srcmtm.alignment.corpus_pass import (
    CorpusPass,
    LookupTables,
    build_vocabularies,
    iter_pair_ranges,
)
from srcmtm.alignment.links import LINK_DTYPE
from srcmtm.alignment.methods import Method, Priors, Stage
from srcmtm.alignment.parameters import AlignmentModel, LanguageParameters, PairCounts, kernels

type ProgressCallback = Callable[[int], object]  # Receives the number of pairs just processed.
_BLOCK_SENTENCES = 1 << 16


class AlignmentTrainer:
    """The constructor runs the first iteration of Model 1, which needs no table."""

    def __init__(self, name: str, method: Method, bitext: Bitext, threads: int) -> None:
        self._bitext, self._threads, self._priors = bitext, threads, method.priors
        languages = [_initialize_language(a, b, method.priors) for a, b in (bitext, bitext[::-1])]
        self.model = AlignmentModel(name, method, languages[0], languages[1], [])
        self._vocabularies = source, target = build_vocabularies(self.model, bitext)
        minimum, columns = method.priors.min_cooccurrences, method.count_columns
        for source_ids, target_ids in zip(source.form_ids.T, target.form_ids.T, strict=True):
            sources, targets, values = kernels.count_cooccurrences(
                bitext.source, source_ids, bitext.target, target_ids, minimum, columns, threads
            )
            self.model.tables.append(PairCounts(sources, targets, values.reshape(-1, columns)))

    def iterate(self, on_progress: ProgressCallback = bool) -> Iterator[np.ndarray]:
        """Runs each iteration, and yields both directions' log-likelihoods before its update."""
        for stage in self.model.method.stages:
            for language in self.model.languages:
                language.position_model = language.position_model.extend_for_stage(stage)
            for _ in range(stage.iterations):
                yield self._run_iteration(stage, on_progress)

    def _run_iteration(self, stage: Stage, on_progress: ProgressCallback) -> np.ndarray:
        model, threads, log_likelihoods = self.model, self._threads, np.zeros(2)
        lookup = LookupTables(model, threads, is_training=True)
        corpus_pass = lookup.build_pass(self._bitext, self._vocabularies, stage)
        if stage.min_bigram_count:
            for index, language in enumerate(model.languages):
                language.phrase_bigrams = _count_phrase_bigrams(corpus_pass, index)
            corpus_pass = lookup.build_pass(self._bitext, self._vocabularies, stage)
        for begin, end in iter_pair_ranges(self._bitext, threads):
            log_likelihoods += kernels.accumulate_counts(corpus_pass, begin, end).sum(0)
            on_progress(end - begin)
        for language, side in zip(model.languages, corpus_pass[:2], strict=True):
            language.null_counts = parameters.from_fixed_point(side.counts.null).astype(np.float32)
            language.position_model = language.position_model.reestimate(side.counts, self._priors)
        for index, pairs in enumerate(model.tables):
            values = corpus_pass.tables.pop(0).read_counts(pairs, threads)  # pop frees the table.
            model.tables[index] = _prune_and_discount(pairs._replace(values=values), self._priors)
        return log_likelihoods


def train_model(
    name: str, method: Method, bitext: Bitext, threads: int, on_progress: ProgressCallback = bool
) -> AlignmentModel:
    trainer = AlignmentTrainer(name, method, bitext, threads)
    list(trainer.iterate(on_progress))
    return trainer.model


def _count_phrase_bigrams(corpus_pass: CorpusPass, side: int) -> np.ndarray:
    """Counts the adjacent words that one word of `side` emits on the Viterbi paths."""
    bitext, blocks = Bitext(corpus_pass.source.text, corpus_pass.target.text), []
    for begin, end in iter_pair_ranges(bitext, corpus_pass.threads):
        data, counts, _ = kernels.align(corpus_pass, ("forward", "reverse")[side], -1, begin, end)
        links, pair_indices = np.frombuffer(data, LINK_DTYPE), np.arange(begin, end).repeat(counts)
        indices = np.stack(
            [bitext[n].offsets[pair_indices] + links[Bitext._fields[n]] for n in (side, 1 - side)]
        )
        sources, targets = indices = indices[:, np.argsort(indices[1])]
        is_inside = (np.diff(sources) == 0) & (np.diff(targets) == 1)
        sources, targets = indices[:, 1:][:, is_inside]
        words = bitext[1 - side].word_ids
        blocks.append(np.c_[words[targets - 1], bitext[side].word_ids[sources], words[targets]])
    bigrams, counts = np.unique(np.concatenate(blocks), axis=0, return_counts=True)
    return np.c_[bigrams, counts][counts >= corpus_pass.stage.min_bigram_count].astype(np.int32)


def _prune_and_discount(pairs: PairCounts, priors: Priors) -> PairCounts:
    is_kept = np.maximum(pairs.values[:, 0], pairs.values[:, -1]) >= priors.prune_threshold
    sources, targets, values = (np.compress(is_kept, array, axis=0) for array in pairs)
    if priors.discount:  # Approximately count - discount, but always positive.
        values *= values / (values + np.float32(priors.discount))
    return PairCounts(sources, targets, values)


def _initialize_language(
    text: EncodedText, translation: EncodedText, priors: Priors
) -> LanguageParameters:
    words, lengths, other_lengths = text.vocabulary, text.lengths, translation.lengths
    frequencies, null_counts = np.zeros(len(words) + 1), np.zeros(len(words) + 1, np.float32)
    for start in range(0, len(lengths), _BLOCK_SENTENCES):
        block = slice(start, start + _BLOCK_SENTENCES)
        word_ids = text.word_ids[text.offsets[start] : text.offsets[1:][block][-1]]
        # Sentences with an empty translation are not counted.
        is_counted = np.repeat(other_lengths[block] > 0, lengths[block])
        null_weights = is_counted / np.repeat(other_lengths[block] + 1, lengths[block])
        frequencies += np.bincount(word_ids, is_counted, len(frequencies))
        null_counts += np.bincount(word_ids, null_weights, len(frequencies))
    positions = parameters.PositionModel.create_initial(len(words), priors)
    stem_lengths, spellings = priors.stem_lengths, text.get_spellings()
    return LanguageParameters(words, stem_lengths, frequencies, null_counts, positions, spellings)
