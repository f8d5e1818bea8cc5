"""The results of `Translator.translate_detailed`. Field names are also JSON keys."""

from dataclasses import dataclass, field
from typing import Literal

type Origin = Literal["model", "memory", "draft"]


@dataclass(frozen=True)
class ScoredWord:
    word: str
    start: int
    end: int
    confidence: float
    """The lowest probability among its tokens; 1 for a constraint or a protected span."""


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float
    """The search's ranking score: approximately the mean log-probability of the tokens."""
    words: list[ScoredWord]


@dataclass(frozen=True)
class HistoryStep:
    """A sentence after one iteration."""

    pieces: list[str]
    predicted: list[bool]
    probabilities: list[float]


@dataclass(frozen=True)
class Translation:
    id: str | int | None = None
    text: str = ""
    hypotheses: list[Hypothesis] = field(default_factory=list)
    """Distinct, and best first."""
    history: list[list[HistoryStep]] = field(default_factory=list)
    """With `history=True`, the steps of each sentence of the best hypothesis."""
    error: str | None = None
    origin: Origin = "model"
    """`memory` is an exact match, and `draft` is a close match that the model has reviewed."""
    similarity: float | None = None
    """From 0 to 1, between the source and the match's source. None if there is no such source."""
