"""One input line: its segments, their hypotheses, and the assembly of its translation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from srcmtm.markup.options import TextOptions
from srcmtm.markup.plain import has_syntax_or_digits
from srcmtm.markup.segment import Segment, SegmentBuilder
from srcmtm.markup.verification import FailedCheck, VerificationError
from srcmtm.search.interface import TokenHypothesis
from srcmtm.search.lexical_constraints import LexicalConstraints
from srcmtm.translation.glossary import Glossary
from srcmtm.translation.requests import Request
lazy from srcmtm.markup.output import Fragment
lazy from srcmtm.markup.restoration import Restorer
lazy from srcmtm.markup.segmentation import Segmenter
lazy from srcmtm.translation.results import HistoryStep, Hypothesis, Origin, Translation
lazy from srcmtm.translation.scored import ScoredText

type RestorerFactory = Callable[[], Restorer]


class LineContext(NamedTuple):
    """What the lines of one call share."""

    builder: SegmentBuilder
    get_restorer: RestorerFactory
    """A function, so that plain sentences do not import the restoration modules."""
    options: TextOptions
    glossary: Glossary | None


@dataclass(slots=True)
class SegmentTask:
    segment: Segment
    hypotheses: dict[str, TokenHypothesis]
    """By their text, best first."""
    constraints: LexicalConstraints | None = None

    @property
    def best_text(self) -> str:
        return next(iter(self.hypotheses), "")

    @property
    def best_tokens(self) -> list[int]:
        return self.hypotheses[self.best_text].tokens if self.hypotheses else []

    def get_hypothesis(self, rank: int) -> TokenHypothesis:
        """Returns the last hypothesis if `rank` is out of range."""
        return [*self.hypotheses.values()][: rank + 1][-1]


class Line:
    origin: Origin = "model"
    similarity: float | None = None

    def __init__(self, request: Request, context: LineContext) -> None:
        """`request` is a result of `validate_request`."""
        self.request, self._context = request, context
        partial, (builder, _, options, glossary) = request.partial or (), context
        self.user_texts = [text for text in (*partial, *request.terms) if text]
        segmenter = Segmenter(builder, options, glossary)
        chunks = segmenter.split_text(request.text, partial, request.terms)
        self._chunks = [c if isinstance(c, str) else self._create_task(c) for c in chunks]
        self._parsing_failures = segmenter.failures
        self.tasks = [chunk for chunk in self._chunks if isinstance(chunk, SegmentTask)]

    @property
    def is_translated(self) -> bool:
        return all(task.hypotheses for task in self.tasks)

    def set_text(self, text: str, task: SegmentTask | None = None) -> None:
        """Makes `text` the final translation of `task`, or else of the whole line."""
        if task:
            self._chunks = [text if chunk is task else chunk for chunk in self._chunks]
            self.tasks = [other for other in self.tasks if other is not task]
        else:
            self._chunks, self._parsing_failures, self.tasks = [text], [], []

    def replace_literals(self, texts: Mapping[str, str]) -> None:
        """`texts` maps text between segments, such as `: %s`, to its form in the target."""
        self._chunks = [texts.get(c, c) if isinstance(c, str) else c for c in self._chunks]

    def to_text(self) -> str | VerificationError:
        texts, failures = list[str](), [*self._parsing_failures]
        for chunk in self._chunks:
            if isinstance(chunk, str):
                texts.append(chunk)
            elif self._is_final(chunk.segment, chunk.best_text):
                texts.append(chunk.best_text)
            else:
                fragments = self._restore(chunk, chunk.best_text, chunk.best_tokens, failures)
                texts += [fragment.space + fragment.text for fragment in fragments]
        text = "".join(texts)
        return VerificationError.from_failures(text, failures) if failures else text

    def to_translation(self) -> Translation:
        builder, hypotheses = self._context.builder, dict[str, Hypothesis]()
        best_failures = [*self._parsing_failures]
        for rank in range(max([1, *(len(task.hypotheses) for task in self.tasks)])):
            failures = list[FailedCheck]()
            scored = ScoredText.join(self._score_chunk(c, rank, failures) for c in self._chunks)
            if failures and rank:
                continue
            best_failures += failures
            scores = [task.get_hypothesis(rank).score for task in self.tasks] or [0.0]
            score, words = sum(scores) / len(scores), scored.split_words(builder.word_separator)
            hypotheses.setdefault(scored.text, Hypothesis(scored.text, score, words))
        get_piece = builder.tokenizer.get_piece
        history = [
            [
                HistoryStep([*map(get_piece, tokens)], predicted, [*map(math.exp, log_probs)])
                for tokens, predicted, log_probs in steps
            ]
            for task in self.tasks
            for steps in [best.history for best in task.hypotheses.values() if best.history][:1]
        ]
        text = next(iter(hypotheses))
        error = str(VerificationError.from_failures(text, best_failures)) if best_failures else None
        details = [*hypotheses.values()], history, error, self.origin, self.similarity
        return Translation(self.request.id, text, *details)

    def _is_final(self, segment: Segment, text: str) -> bool:
        return segment.is_plain and not has_syntax_or_digits(text)

    def _restore(
        self, task: SegmentTask, text: str, tokens: list[int], failures: list[FailedCheck]
    ) -> list[Fragment]:
        """Appends the checks that fail to `failures`."""
        restorer, options = self._context.get_restorer(), self._context.options
        fragments, failed = restorer.restore(task.segment, text, tokens, self.user_texts, options)
        failures += failed
        return fragments

    def _create_task(self, segment: Segment) -> SegmentTask:
        if text := segment.glossary_translation:
            (tokens,) = self._context.builder.tokenizer.encode_targets([text])
            return SegmentTask(segment, {text: TokenHypothesis(tokens)})
        return SegmentTask(segment, {})

    def _score_chunk(
        self, chunk: str | SegmentTask, rank: int, failures: list[FailedCheck]
    ) -> ScoredText:
        if isinstance(chunk, str):
            return ScoredText.from_literal(chunk)
        hypothesis = chunk.get_hypothesis(rank)
        text, log_probs = ScoredText.from_hypothesis(hypothesis, self._context.builder.tokenizer)
        if self._is_final(chunk.segment, text):
            return ScoredText(text, log_probs)
        restored = list[ScoredText]()
        for fragment in self._restore(chunk, text, hypothesis.tokens, failures):
            scores = [0.0] if fragment.is_fixed else log_probs[fragment.start : fragment.end]
            if len(scores) != len(fragment.text):
                scores = [min(scores)] * len(fragment.text)
            restored += ScoredText.from_literal(fragment.space), ScoredText(fragment.text, scores)
        return ScoredText.join(restored)
