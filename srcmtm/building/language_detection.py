"""Detects the sentences that are not in the majority language, without a list of languages.

The ten most frequent words of a language co-occur with all its other words. A word that rarely
co-occurs with them belongs to another language.
"""

import numpy as np

from srcmtm.alignment.bitext import EncodedText

_FREQUENT_WORD_COUNT = 10
_HALF_WEIGHT_COOCCURRENCES = 40  # A word with this many co-occurrences has weight 0.5.
_MIN_SENTENCE_WEIGHT = 2.5  # A sentence whose words weigh less in total is never foreign.
_MIN_NATIVE_SCORE = 0.3


class LanguageDetector:
    def __init__(self, sample: EncodedText) -> None:
        word_ids, sentence_ids = select_alphabetic_words(sample)
        size, sentence_count = len(sample.vocabulary), len(sample.lengths)
        is_frequent = np.zeros(size)
        is_frequent[np.argsort(-np.bincount(word_ids, minlength=size))[:_FREQUENT_WORD_COUNT]] = 1
        hits = is_frequent[word_ids]
        frequent_neighbors = np.bincount(sentence_ids, hits, sentence_count)[sentence_ids] - hits
        neighbors = np.bincount(sentence_ids, minlength=sentence_count)[sentence_ids] - 1
        cooccurrences = np.bincount(word_ids, neighbors, size)
        expected = cooccurrences * frequent_neighbors.sum() / max(neighbors.sum(), 1)
        scores = (np.bincount(word_ids, frequent_neighbors, size) + 1e-9) / (expected + 1e-9)
        weights = cooccurrences / (cooccurrences + _HALF_WEIGHT_COOCCURRENCES)
        # One (score, weight) row per word. The last row is for unknown words.
        self._statistics = np.vstack([np.column_stack([np.minimum(scores, 1), weights]), [1, 0]])
        self._rows = {word: row for row, word in enumerate(sample.vocabulary)}

    def is_foreign(self, text: EncodedText) -> np.ndarray:
        """Returns a mask over the sentences of `text`."""
        rows = np.array([self._rows.get(word, -1) for word in text.vocabulary], np.int64)
        word_ids, sentence_ids = select_alphabetic_words(text)
        scores, weights = self._statistics[rows[word_ids]].T
        weight_sums = np.bincount(sentence_ids, weights, len(text.lengths))
        totals = np.bincount(sentence_ids, weights * scores, len(text.lengths))
        return (weight_sums >= _MIN_SENTENCE_WEIGHT) & (totals < _MIN_NATIVE_SCORE * weight_sums)


def select_alphabetic_words(text: EncodedText) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of the words that start with a letter, and the sentence index of each."""
    is_alphabetic = np.array([word[:1].isalpha() for word in text.vocabulary], bool)[text.word_ids]
    sentence_ids = np.repeat(np.arange(len(text.lengths)), text.lengths)
    return text.word_ids[is_alphabetic], sentence_ids[is_alphabetic]
