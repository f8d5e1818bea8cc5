"""Text with a log-probability for each character."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from srcmtm.search.interface import TokenHypothesis
from srcmtm.text.tokenizer import Tokenizer
from srcmtm.translation.results import ScoredWord


class ScoredText(NamedTuple):
    text: str
    log_probs: list[float]

    @classmethod
    def from_literal(cls, text: str) -> ScoredText:
        return cls(text, [0.0] * len(text))

    @classmethod
    def from_hypothesis(cls, hypothesis: TokenHypothesis, tokenizer: Tokenizer) -> ScoredText:
        tokens = hypothesis.tokens
        log_probs = hypothesis.log_probs or [0.0] * len(tokens)
        starts = [n for n in range(len(tokens)) if tokenizer.starts_word_at(tokens, n)]
        bounds = pairwise([*starts, len(tokens)])
        words = (_score_word(tokens[a:b], log_probs[a:b], tokenizer) for a, b in bounds)
        return cls.join(words, " ")

    @classmethod
    def join(cls, chunks: Iterable[ScoredText], separator: str = "") -> ScoredText:
        chunks = [chunk for chunk in chunks if chunk.text]
        log_probs = [*([0.0] * len(separator) + chunk.log_probs) for chunk in chunks]
        return cls(separator.join(chunk.text for chunk in chunks), log_probs[len(separator) :])

    def split_words(self, separator: str) -> list[ScoredWord]:
        """Splits at white space; with an empty `separator`, also between non-ASCII characters."""
        return [
            ScoredWord(word[0], *word.span(), math.exp(min(self.log_probs[slice(*word.span())])))
            for word in re.finditer(r"\S+" if separator else r"[!-~]+|\S", self.text)
        ]


def _score_word(tokens: list[int], log_probs: Sequence[float], tokenizer: Tokenizer) -> ScoredText:
    text, by_character, pending = "", list[float](), 0.0
    for count, log_prob in enumerate(log_probs, 1):
        text, pending = tokenizer.decode(tokens[:count]), min(pending, log_prob)
        if len(text) > len(by_character):  # A lone ▁ or byte counts towards the next character.
            by_character += [pending] * (len(text) - len(by_character))
            pending = 0.0
    return ScoredText(text, by_character[: len(text)])
