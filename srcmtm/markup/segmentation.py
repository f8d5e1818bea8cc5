"""Splitting a text into segments for the model, and the literal text between them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.options import TextOptions
from srcmtm.markup.protection import protect_spans
from srcmtm.markup.segment import Segment, SegmentBuilder
from srcmtm.markup.spans import (
    ANCHORS,
    BREAK,
    CLOSE_TAG,
    MARKER,
    OPEN_TAG,
    PLACEHOLDER,
    SPACE,
    SYMBOL,
    fill_template,
)
from srcmtm.markup.verification import FailedCheck
from srcmtm.markup.words import TermFinder
from srcmtm.text.sentences import split_evenly, split_sentences
from srcmtm.text.subwords import merge_subwords

_LETTER = re.compile(r"[^\W\d_]")
_GAP = f"[ {ANCHORS}]"
_LIST_ITEM = r"\(?(?:\d{1,3}(?:\.\d{1,3})*[.)]|[a-z]\))"
_SENTENCE_PREFIX = re.compile(
    rf"(?:{_GAP}|(?:[-–—:,;.)/]++|{_LIST_ITEM}|{PLACEHOLDER}:)(?={_GAP})"
    rf"|{PLACEHOLDER}(?={_GAP}++[A-ZÀ-ÞА-Я]))*+"
)
_REVERSED_SUFFIX = re.compile(rf"(?:[ {ANCHORS}:：…]|\.{{2,}}|{PLACEHOLDER}(?={_GAP}++[.!?:]))*+")
_BLANK_SPANS = str.maketrans(PLACEHOLDER + ANCHORS, "_" + " " * len(ANCHORS))
_MAX_CHARACTERS_PER_TOKEN = 32
"""Bounds the length of a template before it is tokenized."""
_UNPARSED_DETAIL = "a tag, a comment or a quoted attribute is not closed"
type _Partial = Sequence[str | None]


class Segmenter:
    """Splits one text."""

    def __init__(
        self, builder: SegmentBuilder, options: TextOptions, glossary: TermFinder | None
    ) -> None:
        self._builder, self._options, self._glossary = builder, options, glossary
        self._chunks: list[str | Segment] = []
        self._span_index = 0
        self.failures: list[FailedCheck] = []

    def split_text(self, text: str, partial: _Partial, terms: Sequence[str]) -> list[str | Segment]:
        """`partial` and `terms` are the constraints. With `partial`, `text` is one segment."""
        if self._builder.tokenizer.reads_subwords:
            if not partial and (segment := self._build_verbatim_segment(text)):
                return [segment]
            if (merged := merge_subwords(text)) != text:
                text, self._options = merged, replace(self._options, split=False)
        is_constrained = bool(partial or terms)
        vocabulary = self._builder.tokenizer, self._builder.is_one_token
        template, texts, unparsed = protect_spans(
            text, self._options, self._glossary, *vocabulary, not is_constrained
        )
        self.failures += [FailedCheck("parsing", markup, _UNPARSED_DETAIL) for markup in unparsed]
        self._span_texts = _clear_supplied_spans(texts, partial, terms) if is_constrained else texts
        if partial:
            self._add_unsplit(template.replace(BREAK, SPACE).strip(" "), partial)
            return self._chunks
        for index, block in enumerate(template.split(BREAK)):
            if index:
                self._add_literal(BREAK)
            if not _LETTER.search(block):  # Without source words, a model would hallucinate.
                self._add_literal(block)
                continue
            for sentence, separator in self._split_block(block):
                self._add_sentence(sentence)
                self._chunks.append(separator)
        return self._chunks

    def _build_verbatim_segment(self, text: str) -> Segment | None:
        """None if `text` must be merged: for an option, its length or an unknown character."""
        tokenizer, options = self._builder.tokenizer, self._options
        is_raw_text = options.markup == "text" and merge_subwords(text) == text
        if self._glossary or options.placeholder or options.markup == "html" or is_raw_text:
            return None
        tokens = tokenizer.encode_line(text)
        fits = 0 < len(tokens) <= self._builder.metadata.trained_length and "\n" not in text
        if fits and not tokenizer.has_unknown_text(text):
            return Segment(text, tokens, is_verbatim=True)
        return None

    def _split_block(self, block: str) -> Iterator[tuple[str, str]]:
        """Yields (sentence, target separator). An opening tag belongs to the next sentence."""
        builder, plain = self._builder, block.translate(_BLANK_SPANS)
        language, start, words_end = builder.metadata.source_language, 0, 0
        sentences = split_sentences(plain, language) if self._options.split else []
        for first, second in pairwise(sentences):
            words_end = plain.index(first, words_end) + len(first)
            next_start = plain.index(second, words_end)
            if (space := block.rfind(" ", words_end, next_start)) >= 0:
                yield block[start:space], builder.sentence_separator
                start = space + 1
            else:
                end = words_end + len(block[words_end:next_start].rstrip(OPEN_TAG))
                adds_space = not (builder.source_has_spaces or SPACE in block[words_end:end])
                yield block[start:end], builder.sentence_separator * adds_space
                start = end
        yield block[start:], ""

    def _add_sentence(self, sentence: str) -> None:
        """A prefix or a suffix without words, such as a bullet or an emoji, becomes a literal."""
        start = _get_match_length(_SENTENCE_PREFIX, sentence)
        end = len(sentence) - _get_match_length(_REVERSED_SUFFIX, sentence[::-1])
        if not _LETTER.search(sentence, start, end):
            self._add_literal(sentence)
            return
        prefix = sentence[:start].rstrip(OPEN_TAG + SYMBOL)
        suffix = sentence[end:].lstrip(CLOSE_TAG + SYMBOL)
        self._add_literal(prefix)
        is_continued = bool(suffix.strip(f" {ANCHORS}{PLACEHOLDER}"))
        self._add_words(sentence[len(prefix) : len(sentence) - len(suffix)], is_continued)
        self._add_literal(suffix)

    def _add_words(self, template: str, is_continued: bool) -> None:
        """Adds segments of at most `trained_length` tokens."""
        limit, size = self._builder.metadata.trained_length, len(template)
        if (count := -(-size // (limit * _MAX_CHARACTERS_PER_TOKEN))) == 1:
            segment = self._build_segment(template, self._options.protect)
            segment.is_continued = is_continued
            if (count := -(-len(segment.tokens) // limit)) <= 1 or size == 1:
                self._add_segment(segment)
                return
        for index, (follows_space, chunk) in enumerate(split_evenly(template, count)):
            if index and (follows_space or not self._builder.source_has_spaces):
                self._chunks.append(self._builder.sentence_separator)
            self._add_sentence(chunk)

    def _add_unsplit(self, template: str, partial: _Partial) -> None:
        if not template.strip(f" {ANCHORS}"):
            return
        max_length = self._builder.max_length
        max_characters = max_length * _MAX_CHARACTERS_PER_TOKEN
        segment = self._build_segment(template[:max_characters], keep_numbers=False)
        if len(segment.tokens) > max_length or len(template) > max_characters:
            raise SrcmtmError(f"with partial, a source may have at most {max_length} tokens")
        segment.required = [  # `partial` takes precedence over the glossary.
            item
            for item in segment.required
            if not item.is_term
            or (None in partial and not any(item.text in (text or "") for text in partial))
        ]
        self._add_segment(segment)

    def _build_segment(self, template: str, keep_numbers: bool) -> Segment:
        span_texts = self._peek_spans(template)
        return self._builder.build(template, span_texts, self._glossary, keep_numbers)

    def _peek_spans(self, template: str) -> Sequence[str]:
        end = self._span_index + len(MARKER.findall(template))
        return self._span_texts[self._span_index : end]

    def _add_segment(self, segment: Segment) -> None:
        self._chunks.append(segment)
        self._span_index += len(segment.span_texts)

    def _add_literal(self, template: str) -> None:
        if template:
            span_texts = self._peek_spans(template)
            self._span_index += len(span_texts)
            if self._options.protect:
                template = self._builder.numbers.localize_text(template)
            self._chunks.append(fill_template(template, span_texts))


def _get_match_length(pattern: re.Pattern[str], text: str) -> int:
    return match.end() if (match := pattern.match(text)) else 0


def _clear_supplied_spans(
    span_texts: list[str], partial: _Partial, terms: Sequence[str]
) -> list[str]:
    """Empties each span that `partial` or `terms` contain, so that the output has it only once."""
    partial_text = " ".join(filter(None, partial))
    supplied = " ".join([partial_text, *(term for term in terms if term not in partial_text)])
    counts, cleared = {text: supplied.count(text) for text in set(span_texts)}, []
    for text in span_texts:
        counts[text] -= 1
        cleared.append(text if counts[text] < 0 else "")
    return cleared
