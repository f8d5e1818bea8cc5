"""A soft alignment between the characters of a source and the words of its translation."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from srcmtm.runtime.runtime import Runtime
lazy from srcmtm.runtime.cross_attention import compute_cross_attention

_TOP_TRANSLATIONS = 20
_LEXICON_SMOOTHING, _ATTENTION_SMOOTHING = 0.02, 0.0002
"""Added for any two tokens, so that position decides where the likelihoods are zero."""
_ATTENTION_EXPONENT = 3  # The mean over heads is diffuse.
_IDENTITY_WEIGHT = 0.2
_MIN_DIGIT_WEIGHT = 0.02
_DIAGONAL_TENSION = 4.0
_RUN_THRESHOLD = 0.7
"""A word with a larger share extends a run. At 0.5, runs included the articles of nouns."""

type Bounds = tuple[int, int]


class SubwordLexicon:
    """Each token's likeliest translations, the token itself included, and their weights."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, model = runtime, runtime.saved
        self.tokenizer, ids = model.tokenizer, np.arange(model.tokenizer.size)[:, None]
        self.translations, self.weights = ids, np.full(ids.shape, _IDENTITY_WEIGHT, np.float32)
        if lexicon := model.lexicon:
            self.translations = np.hstack([ids, lexicon.translations[:, :_TOP_TRANSLATIONS]])
            self.weights = np.hstack([self.weights, lexicon.probabilities[:, :_TOP_TRANSLATIONS]])
        self._widths: dict[int, int] = {}

    def compute_likelihoods(self, source: list[int], target: list[int]) -> tuple[np.ndarray, float]:
        """[source tokens, target tokens], from 0 to 1, and the smoothing that suits them."""
        if self.tokenizer.is_pretrained:  # It has no lexicon.
            attention = compute_cross_attention(self._runtime, source, target)
            weights = attention.astype(float).clip(1e-9) ** _ATTENTION_EXPONENT
            of_target = weights / weights.sum(0)
            of_source = weights / weights.sum(1, keepdims=True)
            return of_target * np.sqrt(of_source), _ATTENTION_SMOOTHING
        rows = np.array(source)
        matches = self.translations[rows][:, :, None] == np.array(target)
        return (self.weights[rows][:, None] @ matches)[:, 0], _LEXICON_SMOOTHING

    def can_give_digits(self, tokens: Sequence[int]) -> bool:
        """Whether a likely translation of one of `tokens` has digits. True without a lexicon."""
        likely = self.translations[tokens, 1:][self.weights[tokens, 1:] >= _MIN_DIGIT_WEIGHT]
        has_lexicon = self.translations.shape[1] > 1
        return not has_lexicon or any(map(str.isdecimal, self.tokenizer.decode(likely.tolist())))

    def compute_end_offsets(self, tokens: Sequence[int]) -> list[int]:
        """Returns the character offset at which each token ends."""
        for token in set(tokens).difference(self._widths):
            length = len(self.tokenizer.decode([token]))
            starts_word = self.tokenizer.starts_word(token)
            is_first_byte = not (length or starts_word) and self.tokenizer.starts_character(token)
            self._widths[token] = length + starts_word + is_first_byte
        initial = -self.tokenizer.starts_word(tokens[0])
        return list(accumulate(map(self._widths.__getitem__, tokens), initial=initial))[1:]


class SoftAlignment:
    """Scores each pair of tokens by its likelihood and by its relative position."""

    def __init__(self, lexicon: SubwordLexicon, source: list[int], target: list[int]) -> None:
        self._lexicon, self._source = lexicon, source
        self._source_ends, self._target_ends = map(lexicon.compute_end_offsets, (source, target))
        self._likelihoods, smoothing = lexicon.compute_likelihoods(source, target)
        self._scores = (self._likelihoods + smoothing) * _compute_prior(len(source), len(target))
        self._scores /= self._scores.sum(1, keepdims=True)  # So that a rare word is aligned too.
        self._totals = [0.0, *accumulate(self._scores.sum(0).tolist())]

    def compute_shares(self, start: int, end: int, words: Iterable[Bounds]) -> list[float]:
        """For each target word, the share of its scores that comes from source[start:end]."""
        rows = self._scores[_to_token_slice(self._source_ends, start, end)]
        sums, totals = [0.0, *accumulate(rows.sum(0).tolist())], self._totals
        slices = (_to_token_slice(self._target_ends, *word) for word in words)
        return [(sums[s.stop] - sums[s.start]) / (totals[s.stop] - totals[s.start]) for s in slices]

    def compute_likelihoods(self, start: int, end: int, words: Iterable[Bounds]) -> list[float]:
        """For each target word, its lexicon probability as a translation of source[start:end]."""
        best = self._likelihoods[_to_token_slice(self._source_ends, start, end)].max(0).tolist()
        return [max(best[_to_token_slice(self._target_ends, *word)]) for word in words]

    def translate_context(self, start: int, end: int) -> list[str]:
        """Returns likely translations of the 2 tokens on either side of source[start:end]."""
        inner = _to_token_slice(self._source_ends, start, end)
        context = self._source[: inner.start][-2:] + self._source[inner.stop : inner.stop + 2]
        likely = self._lexicon.translations[context][self._lexicon.weights[context] > 0.1]
        return [self._lexicon.tokenizer.decode([token]) for token in likely.tolist()]


def find_best_run(shares: Sequence[float], indices: Sequence[int]) -> range:
    """Returns the consecutive `indices` with the highest shares: not empty, unless they are."""
    threshold = min(_RUN_THRESHOLD, 0.9 * max((shares[n] for n in indices), default=0))
    best, best_total, start, total, previous = range(0), -1.0, 0, 0.0, -2
    for index in indices:
        if total <= 0 or index != previous + 1:
            start, total = index, 0.0
        total, previous = total + shares[index] - threshold, index
        if total > best_total:
            best, best_total = range(start, index + 1), total
    return best


def find_best_boundary(shares: Sequence[float], boundaries: Iterable[int]) -> int:
    """Returns the boundary that best separates the words of a source prefix from the others."""
    gains = [0.0, *accumulate(share - 0.5 for share in shares)]
    return max(boundaries, key=gains.__getitem__)


def _to_token_slice(end_offsets: list[int], start: int, end: int) -> slice:
    """Converts a character range to a range of at least one token."""
    first = min(bisect_right(end_offsets, start), len(end_offsets) - 1)
    return slice(first, min(bisect_left(end_offsets, end, first) + 1, len(end_offsets)))


@lru_cache(2048)
def _compute_prior(*lengths: int) -> np.ndarray:
    rows, columns = ((np.arange(length, dtype=np.float32) + 0.5) / length for length in lengths)
    return np.exp(-_DIAGONAL_TENSION * np.abs(rows[:, None] - columns))
