"""Per-word factors of the lexical translation probability.

    t(f | e) = Σ over terms of value(e, f) · conditioning_factor(e) · emission_factor(f)

The terms are the word table, a table for each stem length, spelling similarity, and a unigram
floor. A word weights each table by its count there, and backs off to the later terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
lazy from anyascii import anyascii

from srcmtm.alignment.bitext import EncodedText
from srcmtm.alignment.methods import Priors
from srcmtm.alignment.parameters import LanguageParameters

_EPSILON = 1e-12  # Keeps every sentence possible, and a product of two values within float32.


class LexicalFactors(NamedTuple):
    """Each array is indexed by the word ids of one text."""

    form_ids: np.ndarray
    bigram_masks: np.ndarray | None
    class_ids: np.ndarray
    conditioning_factors: np.ndarray
    emission_factors: np.ndarray
    null_probabilities: np.ndarray  # t(f | NULL)


class MappedVocabulary:
    """The words of one text, mapped to a model's word ids and stem ids."""

    def __init__(self, text: EncodedText, language: LanguageParameters, priors: Priors) -> None:
        self._language, self._priors = language, priors
        self.form_ids = language.get_form_ids(text.vocabulary)
        self.model_ids = self.form_ids[:, 0]
        self._masks = _compute_bigram_masks(text.vocabulary) if priors.spelling_weight else None
        self._class_ids = np.minimum(language.ranks[self.model_ids], priors.class_count - 1)
        frequencies = np.maximum(language.frequencies[self.model_ids], 0.5)
        self.unigram_probs = frequencies / max(language.frequencies.sum(), 1)
        factors = [
            frequencies / np.maximum(form_frequencies[ids], frequencies)
            for ids, form_frequencies in zip(
                self.form_ids.T, language.form_frequencies, strict=True
            )
        ]
        factors += [np.ones(len(frequencies)), self.unigram_probs]
        self._emission_factors = np.column_stack(factors).astype(np.float32)

    def compute_factors(self, totals: Sequence[np.ndarray]) -> LexicalFactors:
        """`totals[table][form]` is the sum of that form's counts."""
        backoff_weights = [max(weight, _EPSILON) for weight in self._priors.backoff_weights]
        remaining, factors = np.ones(len(self.model_ids)), []
        for ids, total, weight in zip(self.form_ids.T, totals, backoff_weights, strict=True):
            factors.append(remaining / (total[ids] + weight))
            remaining = factors[-1] * weight
        factors += [self._priors.spelling_weight * remaining, np.maximum(remaining, _EPSILON)]
        conditioning = np.column_stack(factors).astype(np.float32)
        null_counts, weight = self._language.null_counts, backoff_weights[0]
        null = null_counts[self.model_ids] + weight * self.unigram_probs
        null = np.maximum(null / (null_counts.sum(dtype=float) + weight), _EPSILON)
        features = self.form_ids, self._masks, self._class_ids
        return LexicalFactors(*features, conditioning, self._emission_factors, null.astype("f4"))


def _compute_bigram_masks(words: Sequence[str]) -> np.ndarray:
    """Hashes each letter bigram of a word's ASCII transliteration to one of 64 bits."""
    spellings = [word if word.isascii() else anyascii(word).lower() for word in words]
    letters = np.frombuffer("\0".join(["", *spellings, ""]).encode(), np.uint8).astype(np.uint64)
    hashes = (letters[:-1] << 8 | letters[1:]) * np.uint64(0x9E3779B97F4A7C15)
    bits = np.uint64(1) << ((hashes ^ hashes >> 29) * np.uint64(0xBF58476D1CE4E5B9) >> 58)
    return np.bitwise_or.reduceat(bits, np.flatnonzero(letters[:-1] == 0)) if words else bits
