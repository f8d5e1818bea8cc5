"""Enforcing the `partial` and the `terms` of a request.

A segment is decoded without constraints first, and again with them if the result violates one.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.words import is_whole_words
from srcmtm.runtime.batching import iter_batches
from srcmtm.runtime.runtime import Runtime
from srcmtm.search.interface import Hypotheses, Iteration, Search, TokenHypothesis
from srcmtm.search.lexical_constraints import LexicalConstraints, score_placements
from srcmtm.text.languages import get_word_separator
from srcmtm.translation.line import Line, SegmentTask

_NO_SPACE_BEFORE = ".,;:!?)]}…”»"


class ConstraintEnforcer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._tokenizer = runtime, runtime.tokenizer
        self._separator = get_word_separator(runtime.saved.metadata.target_language)

    def constrain_tasks(self, line: Line, search: Search) -> list[SegmentTask]:
        """Returns the tasks to decode again. The others lose their hypotheses that lack a term."""
        if not search.supports_constraints:
            raise SrcmtmError("an autoregressive or custom search supports no partial or terms")
        if not line.tasks:
            raise SrcmtmError("there is no text to translate")
        if line.request.partial is not None:
            return self._constrain_partial(line)
        constrained = []
        for task, terms in zip(line.tasks, self._distribute_terms(line), strict=True):
            valid = [text for text in task.hypotheses if all(_has_term(text, t) for t in terms)]
            if task.best_text in valid or not terms:
                task.hypotheses = {text: task.hypotheses[text] for text in valid}
            else:
                self._set_constraints(task, LexicalConstraints(unordered=self._encode(terms)))
                constrained.append(task)
        return constrained

    def postprocess(self, hypotheses: Hypotheses, constraints: LexicalConstraints) -> Hypotheses:
        """Removes the unconstrained tokens that repeat a constraint or extend its last word."""
        for hypothesis in hypotheses:
            hypothesis = hypothesis.trim_ends(constraints)
            hypothesis = _remove_repeats(hypothesis, constraints.unconstrained)
            hypothesis = self._remove_suffixes(hypothesis)
            yield _expand_words(hypothesis, constraints) if constraints.elided else hypothesis

    def _remove_suffixes(self, hypothesis: TokenHypothesis) -> TokenHypothesis:
        removed, follows_constraint = set(), False
        for index, is_fixed in enumerate(hypothesis.constrained):
            if follows_constraint and not (is_fixed or self._is_boundary(hypothesis.tokens, index)):
                removed.add(index)
            else:
                follows_constraint = is_fixed
        return hypothesis.remove_tokens(removed)

    def _is_boundary(self, tokens: list[int], index: int) -> bool:
        kind = unicodedata.category(self._tokenizer.decode([tokens[index]])[:1] or "\0")[0]
        boundary_kinds = "PS" if self._separator else "PSL"
        return self._tokenizer.starts_word_at(tokens, index) or kind in boundary_kinds

    def _constrain_partial(self, line: Line) -> list[SegmentTask]:
        (task,) = line.tasks
        required = [item for item in task.segment.required if item.text and not item.is_term]
        partial = [
            None if is_gap else self._separator.join(filter(None, run))
            for is_gap, run in groupby(line.request.partial or (), lambda text: text is None)
        ]
        texts = [text for text in partial if text]
        terms = [term for term in line.request.terms if not any(_has_term(t, term) for t in texts)]
        ordered = self._encode(texts)
        unordered = self._encode([*(item.expected for item in required), *terms])
        if None not in partial:
            if missing := [*terms, *(item.text for item in required)]:
                raise SrcmtmError(f"the partial translation has no gap for {missing[0][:40]!r}")
            task.hypotheses = {texts[0]: TokenHypothesis(ordered[0])}
            return []
        anchored = bool(partial[0]), bool(partial[-1])
        self._set_constraints(task, LexicalConstraints(ordered, unordered, *anchored))
        return [task]

    def _distribute_terms(self, line: Line) -> list[list[str]]:
        """A term goes to the first segment that has it, or else to the one where it scores best."""
        tasks, terms = line.tasks, list(dict.fromkeys(line.request.terms))
        if len(tasks) == 1 or not terms:
            return [terms for _ in tasks]
        indices = {
            term: next((n for n, task in enumerate(tasks) if _has_term(task.best_text, term)), -1)
            for term in terms
        }
        if missing := [term for term in terms if indices[term] < 0]:
            for term, *scores in zip(missing, *self._score_terms(tasks, missing), strict=True):
                indices[term] = scores.index(max(scores))
        return [[term for term in terms if indices[term] == n] for n in range(len(tasks))]

    def _score_terms(self, tasks: list[SegmentTask], terms: list[str]) -> Iterator[list[float]]:
        """For each task, yields the log-probability of each term at its best position."""
        constraints, runtime = LexicalConstraints(unordered=self._encode(terms)), self._runtime
        self._check_length(min_length := max(map(len, constraints.unordered)))
        for batch in iter_batches(tasks, lambda t: min_length + len(t.segment.tokens), runtime):
            source = runtime.encode([task.segment.tokens for task in batch])
            lengths = [[max(min_length, len(task.best_tokens))] for task in batch]
            placements = score_placements(runtime, source, [constraints] * len(batch), lengths)
            yield from ([float(s.max()) for s in scores.by_start] for (scores,) in placements)

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return list(map(self._encode_phrase, texts))

    def _encode_phrase(self, text: str) -> list[int]:
        tokens, after_digit, digit = self._tokenizer.encode([text, f"0{text}", "0"])
        is_punctuation = text[0] in _NO_SPACE_BEFORE and not text[1:2].isalnum()
        is_attached = is_punctuation or not (self._separator or text[0].isascii())
        if is_attached and after_digit[: len(digit)] == digit:
            tokens = after_digit[len(digit) :]
        if self._tokenizer.decode(tokens) != text:
            raise SrcmtmError(f"this model's vocabulary cannot spell {text[:40]!r}")
        return tokens

    def _set_constraints(self, task: SegmentTask, constraints: LexicalConstraints) -> None:
        self._check_length(constraints.token_count)
        constraints = constraints._replace(unconstrained=task.best_tokens)
        has_slots = self._runtime.saved.metadata.slot_ratio > 0
        task.constraints = constraints.shorten_words(self._tokenizer) if has_slots else constraints

    def _check_length(self, token_count: int) -> None:
        if token_count > (limit := self._runtime.saved.config.max_length):
            raise SrcmtmError(f"constraints have {token_count} tokens, but max_length is {limit}")


def _has_term(text: str, term: str) -> bool:
    starts = (match.start() for match in re.finditer(f"(?={re.escape(term)})", text))
    return term in text and any(is_whole_words(text, start, start + len(term)) for start in starts)


def _remove_repeats(hypothesis: TokenHypothesis, unconstrained: Sequence[int]) -> TokenHypothesis:
    """If a constraint is placed slightly off, the model generates its tokens again next to it."""
    tokens, fixed, removed = hypothesis.tokens, hypothesis.constrained, set[int]()
    bigrams = set(pairwise(unconstrained))
    for edge in range(1, len(tokens)):
        if fixed[edge - 1] == fixed[edge] or (tokens[edge - 1], tokens[edge]) in bigrams:
            continue
        for size in range(min(edge, len(tokens) - edge), 0, -1):
            indices = range(edge, edge + size) if fixed[edge - 1] else range(edge - size, edge)
            is_duplicate = tokens[edge - size : edge] == tokens[edge : edge + size]
            if is_duplicate and not any(fixed[index] for index in indices):
                removed.update(indices)
                break
    return hypothesis.remove_tokens(removed)


def _expand_words(hypothesis: TokenHypothesis, constraints: LexicalConstraints) -> TokenHypothesis:
    """Inverts `LexicalConstraints.shorten_words`."""

    def expand(tokens: list[int], values: Sequence[Any], fill_value: Any = None) -> list[Any]:
        result = list(values)
        for n in range(len(result) - 1, 0, -1):
            is_fixed = tokens is not hypothesis.tokens or all(hypothesis.constrained[n - 1 : n + 1])
            if is_fixed and (elided := constraints.elided.get((tokens[n - 1], tokens[n]))):
                result[n:n] = elided if fill_value is None else [fill_value] * len(elided)
        return result

    tokens, log_probs, score, fixed, history = hypothesis
    steps = [
        Iteration(expand(ids, ids), expand(ids, flags, False), expand(ids, values, 0.0))
        for ids, flags, values in history
    ]
    log_probs, fixed = expand(tokens, log_probs, 0.0), expand(tokens, fixed, True)
    return TokenHypothesis(expand(tokens, tokens), log_probs, score, fixed, steps)
