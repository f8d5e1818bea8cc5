"""Scoring the words of a translation with the model's reviewer."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from srcmtm.runtime.batching import iter_batches
from srcmtm.runtime.runtime import EncoderOutput, Runtime
from srcmtm.search.interface import ReviewProbabilities
from srcmtm.search.left_to_right import score_causally
from srcmtm.search.searches import SEARCHES
from srcmtm.text.languages import get_word_separator
from srcmtm.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ReviewedWord:
    word: str
    start: int
    end: int
    keep: float
    """The probability that the word is correct: the minimum over its tokens."""
    missing_before: float | None = None
    """The probability that a word is missing before it. Draft and review only."""


@dataclass
class ReviewedTranslation:
    translation: str
    """Normalized. The offsets in `words` refer to this text."""
    words: list[ReviewedWord]
    error: str | None = None
    score: float | None = None
    """From 0 to 1: the sentence score of translation/scoring.py."""
    missing_at_end: float | None = None
    failed_checks: list[str] = field(default_factory=list)


class TokenizedWord(NamedTuple):
    start: int
    end: int
    tokens: list[int]


class _ReviewTask(NamedTuple):
    result: ReviewedTranslation
    source: list[int]
    words: list[TokenizedWord]
    target: list[int]


def tokenize_words(line: str, tokenizer: Tokenizer, by_piece: bool) -> list[TokenizedWord]:
    """Splits at white space. `by_piece`, for a language without spaces, also splits at tokens."""
    matches = list(re.finditer(r"\S+", line))
    encoded = zip(matches, tokenizer.encode_targets([match[0] for match in matches]), strict=True)
    words = [TokenizedWord(*match.span(), tokens) for match, tokens in encoded if tokens]
    return [*_split_word(word, tokenizer) for word in words] if by_piece else words


def _split_word(word: TokenizedWord, tokenizer: Tokenizer) -> list[TokenizedWord]:
    tokens = word.tokens
    first = 1 if tokenizer.decode(tokens[:1]) else 2  # A lone ▁ belongs to the next token.
    starts = [n for n in range(first, len(tokens)) if tokenizer.starts_character(tokens[n])]
    groups = [tokens[a:b] for a, b in pairwise([0, *starts, len(tokens)])]
    offsets = list(accumulate(map(len, map(tokenizer.decode, groups)), initial=word.start))
    if offsets[-1] != word.end:  # The tokenizer has normalized the text.
        return [word]
    return [TokenizedWord(offsets[n], offsets[n + 1], group) for n, group in enumerate(groups)]


def review_pairs(runtime: Runtime, pairs: Iterable[tuple[str, str]]) -> list[ReviewedTranslation]:
    tokenizer, metadata = runtime.tokenizer, runtime.saved.metadata
    by_piece = not get_word_separator(metadata.target_language)
    review = getattr(SEARCHES[metadata.decoding], "review", _review_by_likelihood)
    results, tasks, limit = [], [], runtime.saved.config.max_length
    for source_line, line in pairs:
        results.append(result := ReviewedTranslation(line, []))
        (source,) = tokenizer.encode([source_line])
        words = tokenize_words(line, tokenizer, by_piece)
        target = [*word.tokens for word in words]
        if max(len(source), len(target)) > limit:
            result.error = f"longer than this model's {limit} tokens: review each sentence alone"
        elif target:
            tasks.append(_ReviewTask(result, source, words, target))
    for batch in iter_batches(tasks, lambda task: len(task.source) + len(task.target), runtime):
        encoded = runtime.encode([task.source for task in batch])
        reviews = review(runtime, encoded, [task.target for task in batch])
        for task, probabilities in zip(batch, reviews, strict=True):
            _fill_result(task.result, task.words, probabilities)
    return results


def _review_by_likelihood(
    runtime: Runtime, source: EncoderOutput, targets: Sequence[list[int]]
) -> list[ReviewProbabilities]:
    """For a pretrained model, which has no review head. A banned token has no probability."""
    scores = score_causally(runtime, source, targets, range(len(targets)))
    return [ReviewProbabilities([*map(math.exp, score.log_probs[:-1])]) for score in scores]


def _fill_result(
    result: ReviewedTranslation, words: list[TokenizedWord], probabilities: ReviewProbabilities
) -> None:
    offsets = list(accumulate((len(word.tokens) for word in words), initial=0))
    keep = [min(probabilities.keep[start:end]) for start, end in pairwise(offsets)]
    # Next to an incorrect word, the correct one is a substitution and not an insertion.
    missing = [
        before * probabilities.missing[offset] * after
        for offset, before, after in zip(offsets, [1.0, *keep], [*keep, 1.0], strict=True)
        if probabilities.missing
    ]
    gaps: Sequence[float | None] = missing or [None] * len(offsets)
    result.words = [
        ReviewedWord(result.translation[start:end], start, end, probability, gap)
        for (start, end, _), probability, gap in zip(words, keep, gaps, strict=False)
    ]
    result.missing_at_end = gaps[-1]
