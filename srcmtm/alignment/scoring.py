"""Sentence pair scores, for corpus filtering.

The score is the log-likelihood ratio of the alignment model to a unigram model, in nats per word,
averaged over both directions. That alone would rank an untranslated copy first, and a swapped pair
with the correct ones, so those two kinds are capped at the score of a misaligned pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from srcmtm.alignment.bitext import Bitext, EncodedText
from srcmtm.alignment.lexical import MappedVocabulary
from srcmtm.alignment.parameters import AlignmentModel, LanguageParameters

_UNIGRAM_FLOOR = 1e-3  # Limits the credit for rare words, which training can fit to any sentence.
_WRONG_LANGUAGE_NATS = 3.0  # A side is 20 times as likely in the other side's language.
_MISALIGNED_SCORE = -2.0  # Typical of a misaligned pair.


class AlignmentScores(NamedTuple):
    values: np.ndarray  # NaN where a side is empty.
    is_copy: np.ndarray  # Both sides have the same words.
    is_wrong_language: np.ndarray  # A side is in the other side's language.


class _SentenceRange:
    def __init__(self, text: EncodedText, begin: int, end: int) -> None:
        offsets = text.offsets[begin : end + 1]
        self.lengths, self.word_ids = np.diff(offsets), text.word_ids[offsets[0] : offsets[-1]]
        self.sentence_indices = np.repeat(np.arange(end - begin), self.lengths)

    def sum_by_sentence(self, token_values: np.ndarray) -> np.ndarray:
        return np.bincount(self.sentence_indices, token_values, len(self.lengths))


@dataclass
class PairScorer:
    model: AlignmentModel
    bitext: Bitext
    vocabularies: Sequence[MappedVocabulary]

    def compute_scores(self, log_likelihoods: np.ndarray, begin: int, end: int) -> AlignmentScores:
        """`log_likelihoods` is [end - begin, 2]: forward and reverse."""
        source, target = (_SentenceRange(text, begin, end) for text in self.bitext)
        scores, evidence = np.zeros(end - begin), []
        for side, sentences in enumerate((source, target)):
            unigram_probs = self.vocabularies[side].unigram_probs[sentences.word_ids]
            baseline = sentences.sum_by_sentence(np.log(unigram_probs + _UNIGRAM_FLOOR))
            lengths = np.where(sentences.lengths > 0, sentences.lengths, np.nan)
            scores += (log_likelihoods[:, 1 - side] - baseline) / lengths / 2
            evidence.append(sentences.sum_by_sentence(self._log_odds[side][sentences.word_ids]))
        # A short swapped pair may exceed the threshold only with both sides together.
        is_wrong_language = np.max([*evidence, np.add(*evidence)], 0) > _WRONG_LANGUAGE_NATS
        is_copy = self._find_copies(source, target)
        scores = np.where(is_copy | is_wrong_language, scores.clip(max=_MISALIGNED_SCORE), scores)
        return AlignmentScores(scores, is_copy, is_wrong_language)

    def _find_copies(self, source: _SentenceRange, target: _SentenceRange) -> np.ndarray:
        same_length = (source.lengths == target.lengths) & (source.lengths > 0)
        is_compared = same_length[source.sentence_indices]
        differs = np.zeros(len(source.word_ids), bool)
        target_ids = target.word_ids[same_length[target.sentence_indices]]
        differs[is_compared] = self._source_to_target_id[source.word_ids[is_compared]] != target_ids
        return same_length & (source.sum_by_sentence(differs) == 0)

    @cached_property
    def _source_to_target_id(self) -> np.ndarray:
        ids = {word: word_id for word_id, word in enumerate(self.bitext.target.vocabulary)}
        return np.array([ids.get(word, -1) for word in self.bitext.source.vocabulary], int)

    @cached_property
    def _log_odds(self) -> list[np.ndarray]:
        """For each side's words: log(p in the other language / p in the expected language)."""
        languages, log_odds = self.model.languages, []
        floor = 1 / sum(language.frequencies.sum() for language in languages)
        for side, text in enumerate(self.bitext):
            probs = [_estimate_held_out_probs(text, language) + floor for language in languages]
            log_odds.append(np.log(probs[1 - side] / probs[side]))
        # No single word can exceed the threshold, since it may be a name or a quotation.
        return [values.clip(-_WRONG_LANGUAGE_NATS, _WRONG_LANGUAGE_NATS) for values in log_odds]


def _estimate_held_out_probs(text: EncodedText, language: LanguageParameters) -> np.ndarray:
    """Subtracts one occurrence, so that a training sentence is not evidence for itself."""
    index = language.form_indices[0]
    counts = language.frequencies[[index.get(word, -1) for word in text.vocabulary]]
    return np.maximum(counts - 1, 0) / language.frequencies.sum()
