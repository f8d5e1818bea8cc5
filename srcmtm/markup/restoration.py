"""Restoring the spans, terms and letter case of a segment in the model's translation."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from srcmtm.markup.anchors import (
    has_positional_order,
    has_same_tag_tree,
    restore_anchors,
    restore_order,
)
from srcmtm.markup.options import TextOptions
from srcmtm.markup.output import Fragment, OutputBuffer
from srcmtm.markup.required import find_missing_numbers, restore_required
from srcmtm.markup.segment import Segment
from srcmtm.markup.soft_alignment import SubwordLexicon
from srcmtm.markup.verification import CheckName, FailedCheck
from srcmtm.runtime.runtime import Runtime
from srcmtm.text.languages import get_word_separator

_SYNTAX = re.compile(r"\\|[_|^@][^\W_]|[%$#][a-zA-Z]|&[a-z#]|\w_")
_SIGILS = tuple("<%$&@#\\")


class Restorer:
    def __init__(self, runtime: Runtime) -> None:
        self._lexicon = SubwordLexicon(runtime)
        self._separator = get_word_separator(runtime.saved.metadata.target_language)

    def restore(
        self,
        segment: Segment,
        text: str,
        tokens: list[int],
        user_texts: list[str],
        options: TextOptions,
    ) -> tuple[list[Fragment], list[FailedCheck]]:
        """`text` and `tokens` are the model's output. If a check fails, the source is returned."""
        if segment.is_verbatim:
            return [Fragment("", text, 0, len(text))], []
        source = segment.text
        if text == segment.source and not any(
            r.is_term or r.is_localized for r in segment.required
        ):
            return [Fragment("", source, 0, len(text))], []
        text = (text.rstrip(".。: ") or text) if segment.is_continued else text
        output = OutputBuffer(segment, text, tokens, self._lexicon, self._separator, [])
        restore_required(output, user_texts, options)
        _normalize_spaces(output)
        if not output.fragments:
            failure = FailedCheck("words", source, f"the model wrote only {text!r}")
            return [Fragment("", source, is_fixed=True)], [failure]
        if segment.anchors:
            restore_anchors(output)
        if len(segment.span_texts) > 1:
            restore_order(output)
        if segment.anchors:
            _separate_sigils(output, source)
        if options.protect and (checks := list(_verify_output(output))):
            failures = [FailedCheck(name, source, detail) for name, detail in checks]
            return [Fragment("", source, is_fixed=True)], failures
        escape = options.markup == "html"
        for fragment in output.fragments:
            if fragment.span_index is None and not fragment.is_user_text:
                if segment.spellings and not fragment.is_fixed:
                    fragment.text = restore_spellings(fragment.text, segment.spellings)
                fragment.text = fragment.text.upper() if segment.is_upper_case else fragment.text
                fragment.text = html.escape(fragment.text, quote=False) if escape else fragment.text
        output.fragments[0].space = ""
        return output.fragments, []


def _verify_output(output: OutputBuffer) -> Iterator[tuple[CheckName, str]]:
    """Yields the name and the detail of each check that fails."""
    fragments, span_texts = output.fragments, output.segment.span_texts
    if span_texts:
        actual = Counter(fragment.text for fragment in fragments if fragment.span_index is not None)
        actual.subtract(span_texts)
        if changed := [text for text, excess in actual.items() if text and excess]:
            yield "tokens", f"the translation lacks or repeats {changed[0]!r}"
        if not (has_same_tag_tree(output) and has_positional_order(output)):
            yield "tags", "the translation has another nesting or order of tags and placeholders"
    if numbers := find_missing_numbers(output):
        yield "numbers", f"the translation lacks the number {numbers[0]}"
    prose = (f for f in fragments if f.required or f.span_index is None)
    words = "".join(" " if f.is_fixed else f.space + f.text for f in prose).split()
    if invented := next(filter(_SYNTAX.search, words), None):
        yield "syntax", f"the model wrote {invented!r}, which is not prose"


def _separate_sigils(output: OutputBuffer, source: str) -> None:
    """Adds a space where a symbol and a word would form a tag or a placeholder, as `<` and `b`."""
    for left, right in pairwise(output.fragments):
        is_joined = left.text.endswith(_SIGILS) and right.text[:1].isalpha() and not right.space
        if is_joined and not re.search(rf"{re.escape(left.text[-1])}[^\W\d]", source):
            right.space = " "


def _normalize_spaces(output: OutputBuffer) -> None:
    """Drops empty fragments, and separates a placeholder or a term from adjacent letters."""
    kept, space = list[Fragment](), ""
    for fragment in output.fragments:
        if not fragment.text:
            space = space or fragment.space
            continue
        if kept and not fragment.space:
            last, is_word = kept[-1], fragment.is_fixed or fragment.text[0].isalnum()
            is_joined = _is_standalone(fragment) and (last.is_fixed or last.text[-1].isalnum())
            if is_joined or (is_word and _is_standalone(last)):
                fragment.space = output.word_separator
            elif is_word:
                fragment.space = space
        kept.append(fragment)
        space = ""
    output.fragments = kept


def _is_standalone(fragment: Fragment) -> bool:
    required = fragment.required
    return bool(required and (required.is_term or fragment.span_index is not None))


def restore_spellings(text: str, spellings: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: spellings.get(word[0].lower(), word[0]), text)
