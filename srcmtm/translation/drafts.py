"""Translating lines from a memory's matches, or from the drafts of their requests."""

import html
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from srcmtm.markup.drafts import QUOTED, ConvertedDraft, convert_draft, replace_quotes
from srcmtm.markup.segment import Segment
from srcmtm.markup.segmentation import Segmenter
from srcmtm.runtime.batching import iter_batches
from srcmtm.runtime.runtime import Runtime
from srcmtm.search.interface import TokenHypothesis
from srcmtm.search.revision import revise_drafts
from srcmtm.translation.line import Line, LineContext, SegmentTask
from srcmtm.translation.memory import Match, MemoryIndex, compute_similarity

MIN_SIMILARITY, MAX_INEXACT_SIMILARITY = 0.49, 0.99


class _SentenceMatch(NamedTuple):
    source: Segment | None
    target: str
    similarity: float | None = None


class _SentencePairs(NamedTuple):
    pairs: list[tuple[Segment, str]]
    literals: dict[str, str]
    """The target's form of the text around a single sentence."""


def apply_drafts(
    runtime: Runtime, context: LineContext, memory: MemoryIndex | None, lines: Sequence[Line]
) -> None:
    """Translates the tasks that have a usable draft. The others stay without hypotheses."""
    pending, drafted_lines = list[tuple[SegmentTask, ConvertedDraft]](), list[Line]()
    for line in lines:
        if line.user_texts or not (text := line.request.text.strip()):
            continue
        match = memory.find_match(text) if memory else None
        if match and match.similarity == 1:
            line.set_text(line.request.text.replace(text, _escape_target(match, context)))
            line.origin, line.similarity = "memory", 1.0
            continue
        tasks = [task for task in line.tasks if not task.hypotheses]
        matches = _match_sentences(line, tasks, match, memory, context)
        for task, (source, target, _) in matches:
            if source and source.text == task.segment.text:
                line.set_text(target, task)
            elif draft := convert_draft(
                task.segment, source, target, context.builder, context.options
            ):
                pending.append((task, draft))
        if matches and len(matches) == len(tasks):
            line.similarity = min(sentence.similarity or 0 for _, sentence in matches) or None
            if line.similarity == 1 and (len(tasks) == 1 or line.request.draft):
                line.similarity = MAX_INEXACT_SIMILARITY  # The text around the sentence differs.
            drafted_lines.append(line)
    _revise_tasks(runtime, pending)
    if memory and (quotes := memory.quotes):
        for line in lines:
            if line.origin == "model" and not line.user_texts:
                _replace_line_quotes(line, quotes)
    for line in drafted_lines:  # A line has the origin of its least certain sentence.
        if line.is_translated:
            line.origin = "memory" if line.similarity == 1 else "draft"
        else:
            line.similarity = None


def _replace_line_quotes(line: Line, quotes: tuple[str, str]) -> None:
    """The model does not see the quotation marks of a placeholder, so it cannot translate them."""
    for task in line.tasks:
        task.segment = replace_quotes(task.segment, quotes)
    if suffix := re.search(f": {QUOTED.pattern}$", line.request.text):
        line.replace_literals({suffix[0]: f": {suffix[1].join(quotes)}"})


def _revise_tasks(runtime: Runtime, pending: list[tuple[SegmentTask, ConvertedDraft]]) -> None:
    """A draft needs no review if only placeholders, numbers or tags have changed."""
    changed = []
    for task, draft in pending:
        if draft.source_tokens == draft.segment.tokens and not draft.stale_indices:
            _set_hypothesis(runtime, task, draft, TokenHypothesis(draft.tokens))
        elif runtime.saved.metadata.decoding != "mask-predict":
            changed.append((task, draft))
    for batch in iter_batches(changed, lambda item: 2 * len(item[1].tokens), runtime):
        hypotheses = revise_drafts(runtime, [draft for _, draft in batch])
        for (task, draft), hypothesis in zip(batch, hypotheses, strict=True):
            _set_hypothesis(runtime, task, draft, hypothesis)


def _set_hypothesis(
    runtime: Runtime, task: SegmentTask, draft: ConvertedDraft, hypothesis: TokenHypothesis
) -> None:
    if text := runtime.tokenizer.decode(hypothesis.tokens):
        task.segment, task.hypotheses = draft.segment, {text: hypothesis}
    else:  # The model translates alone, and may write a word of the draft that it cannot spell.
        task.segment.spellings = draft.segment.spellings
        task.segment.template = draft.segment.template


def _match_sentences(
    line: Line,
    tasks: list[SegmentTask],
    match: Match | None,
    memory: MemoryIndex | None,
    context: LineContext,
) -> list[tuple[SegmentTask, _SentenceMatch]]:
    """Pairs a task with the closest sentence of `match`, which is the line's, or of its own."""
    draft, draft_source = line.request.draft, line.request.draft_source
    if draft and draft_source:
        match = Match(draft_source, draft, 0.0)
    elif draft and len(targets := _split_text(draft, context, len(tasks))[0]) == len(tasks):
        return [(a, _SentenceMatch(None, b.text)) for a, b in zip(tasks, targets, strict=True)]
    (line_pairs, literals), matches = _pair_sentences(match, context), []
    line.replace_literals(literals if len(tasks) == 1 else {})
    for task in tasks:
        text, pairs = task.segment.text, line_pairs
        if (
            memory
            and text != line.request.text
            and (sentence_match := memory.find_match(text)) != match
        ):
            pairs = pairs + _pair_sentences(sentence_match, context).pairs
        scores = [compute_similarity(text, source.text) for source, _ in pairs]
        if (best := max(scores, default=0)) >= MIN_SIMILARITY:
            matches.append((task, _SentenceMatch(*pairs[scores.index(best)], best)))
    return matches


def _pair_sentences(match: Match | None, context: LineContext) -> _SentencePairs:
    """There are no pairs if the sides differ in their sentence count or their literal text."""
    if match:
        sources, source_literals = _split_text(match.source, context)
        targets, literals = _split_text(_escape_target(match, context), context, len(sources))
        contents = [[re.sub(r"\W", "", t) for t in side] for side in (source_literals, literals)]
        if contents[0] == contents[1]:
            pairs = [(a, b.text) for a, b in zip(sources, targets, strict=True)]
            replacements = zip(source_literals, literals, strict=True) if len(pairs) == 1 else ()
            return _SentencePairs(pairs, {a: b for a, b in replacements if a and b})
    return _SentencePairs([], {})


def _split_text(
    text: str, context: LineContext, expected_count: int = 0
) -> tuple[list[Segment], list[str]]:
    """Returns the segments, and the literal text before, between and after them."""
    options = replace(context.options, split=False) if expected_count == 1 else context.options
    segments, literals = list[Segment](), [""]
    for chunk in Segmenter(context.builder, options, None).split_text(text, (), ()):
        if isinstance(chunk, str):
            literals[-1] += chunk
        else:
            segments.append(chunk)
            literals.append("")
    return segments, literals


def _escape_target(match: Match, context: LineContext) -> str:
    """A pair whose source has no tags may be plain text."""
    is_plain = context.options.markup == "html" and "<" not in match.source
    return html.escape(html.unescape(match.target), quote=False) if is_plain else match.target
