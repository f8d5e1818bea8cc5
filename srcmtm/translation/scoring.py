"""The sentence score of `review` and of `translate --report`.

It is a product: the model's rating of the words, the coverage of the source, and a factor for each
failed check. The constants were tuned on planted errors; see benchmarks/test_sentence_score.py.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from srcmtm.markup.soft_alignment import SubwordLexicon
from srcmtm.runtime.batching import iter_batches
from srcmtm.runtime.runtime import Runtime
from srcmtm.search.interface import has_reviewer
from srcmtm.search.left_to_right import score_causally
from srcmtm.search.searches import SEARCHES
from srcmtm.text.sentences import split_sentences
from srcmtm.translation.checks import CheckedPair, PairChecker

_FAILED_CHECK_FACTOR = 0.25
_TOKEN_EXPONENT, _END_EXPONENT = 0.25, 0.1  # A correct token is often one of several.
_ATTENTION_COVERAGE, _LEXICON_COVERAGE = (0.7, 10.0), (0.2, 30.0)
"""The weight that covers a word, and the count of uncovered letters that divides the score by e."""
_MIN_COMPLETENESS = 0.4


class SentenceScore(NamedTuple):
    score: float | None
    """From 0 to 1. None if a sentence is longer than the model's `max_length`."""
    failed_checks: list[str]


class _SentencePair(NamedTuple):
    pair_index: int
    source: list[int]
    target: list[int]


class SentenceScorer:
    def __init__(self, runtime: Runtime, checker: PairChecker) -> None:
        self._runtime, self._checker, self._lexicon = runtime, checker, SubwordLexicon(runtime)

    def score_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[SentenceScore]:
        """A text of several sentences gets the score of its worst one."""
        checked, tasks = [self._checker.check_pair(*pair) for pair in pairs], []
        scores: dict[int, float] = {}
        for index, pair in enumerate(checked):
            sentences = self._encode_sentences(pair)
            length = max(len(tokens) for sentence in sentences for tokens in sentence)
            if not all(sentences[0]):
                scores[index] = float(not length)
            elif length <= self._runtime.saved.config.max_length:
                tasks += [_SentencePair(index, *sentence) for sentence in sentences]
        for batch in iter_batches(tasks, lambda t: len(t.source) + len(t.target), self._runtime):
            for task, rating in zip(batch, self._rate_tokens(batch), strict=True):
                completeness = self._compute_completeness(task.source, task.target)
                scores[task.pair_index] = min(scores.get(task.pair_index, 1), rating * completeness)
                if completeness < _MIN_COMPLETENESS:
                    checked[task.pair_index].failed_checks.append("omission")
        results = []
        for index, (_, _, names) in enumerate(checked):
            factor = _FAILED_CHECK_FACTOR ** (len(names) - names.count("omission"))
            score = scores[index] * factor if index in scores else None
            results.append(SentenceScore(score, list(dict.fromkeys(names))))
        return results

    def _encode_sentences(self, pair: CheckedPair) -> list[tuple[list[int], list[int]]]:
        """If the two sides differ in their sentence count, each is one sentence."""
        tokenizer, metadata = self._runtime.tokenizer, self._runtime.saved.metadata
        sources = split_sentences(pair.source, metadata.source_language)
        targets = split_sentences(pair.translation, metadata.target_language)
        if len(sources) == len(targets) > 1:
            rows = [*zip(tokenizer.encode(sources), tokenizer.encode_targets(targets), strict=True)]
            if all(map(all, rows)):
                return rows
        return [
            (tokenizer.encode_line(pair.source), tokenizer.encode_targets([pair.translation])[0])
        ]

    def _rate_tokens(self, batch: Sequence[_SentencePair]) -> list[float]:
        runtime, decoding = self._runtime, self._runtime.saved.metadata.decoding
        if decoding == "mask-predict" and not has_reviewer(runtime.saved):
            return [1.0] * len(batch)
        encoded, targets = runtime.encode([t.source for t in batch]), [t.target for t in batch]
        if review := has_reviewer(runtime.saved) and getattr(SEARCHES[decoding], "review", None):
            reviews = review(runtime, encoded, targets)
            return [sum(keep) / (len(keep) + sum(missing)) for keep, missing in reviews]
        ratings = []
        for log_probs, _ in score_causally(runtime, encoded, targets, range(len(batch))):
            # A character that the vocabulary lacks is a banned token, and says nothing.
            known = np.array([value for value in log_probs[:-1] if value > -1000] or [0.0])
            rating = np.exp(_TOKEN_EXPONENT * known).mean()
            ratings.append(float(rating) * math.exp(_END_EXPONENT * log_probs[-1]))
        return ratings

    def _compute_completeness(self, source: list[int], target: list[int]) -> float:
        """Counts the source words that no target token is aligned with, and missing length."""
        tokenizer, length_ratio = self._runtime.tokenizer, (len(target) + 1) / (len(source) + 1)
        if not (tokenizer.is_pretrained or self._runtime.saved.lexicon):
            return min(1, length_ratio)
        threshold, scale = _ATTENTION_COVERAGE if tokenizer.is_pretrained else _LEXICON_COVERAGE
        has_spaces = self._checker.builder.source_has_spaces
        starts = [
            n for n, t in enumerate(source) if not (n and has_spaces) or tokenizer.starts_word(t)
        ]
        letter_counts = [sum(map(str.isalnum, tokenizer.decode([token]))) for token in source]
        weights = self._lexicon.compute_likelihoods(source, target)[0].sum(1)
        uncovered = np.maximum(1 - np.add.reduceat(weights, starts) / threshold, 0)
        coverage = math.exp(-(uncovered @ np.add.reduceat(letter_counts, starts)) / scale)
        # Only a vocabulary that was trained on this language pair gives both sides equal lengths.
        return coverage * (1 if tokenizer.is_pretrained else min(1, length_ratio))
