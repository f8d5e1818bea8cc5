"""A segment: the model's input for one sentence, and what to restore in its translation."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, pairwise
from typing import NamedTuple

import numpy as np

from srcmtm.common.cancellation import raise_if_cancelled
from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.numbers import NUMBER, NumberLocalizer
from srcmtm.markup.spans import (
    ANCHORS,
    CLOSE_TAG,
    MARKER,
    OPEN_TAG,
    PLACEHOLDER,
    SPACE,
    SYMBOL,
    fill_template,
)
from srcmtm.markup.words import TermFinder
from srcmtm.model.folder import SavedModel
from srcmtm.text.casing import find_original_spellings, is_upper_case, truecase_sentence
from srcmtm.text.languages import get_sentence_separator, get_word_separator
from srcmtm.text.marks import Term, encode_with_terms

_SPANS = re.compile(f"({PLACEHOLDER}|[{ANCHORS}][ {ANCHORS}]*)")
_BRACKETS = ("[", "]"), ("<", ">"), ("&lt;", "&gt;"), ("{", "}")
BEFORE, AFTER, BETWEEN, AS_SPACE = "before", "after", "between", "as space"


class Anchor(NamedTuple):
    """A span that was removed from `Segment.source` at `offset`."""

    span_index: int
    offset: int
    side: str
    """OPEN_TAG or CLOSE_TAG; BEFORE or AFTER a word; BETWEEN two spaces; or AS_SPACE."""


class Required(NamedTuple):
    """source[start:end], for which the model should write `expected`. The output gets `text`."""

    start: int
    end: int
    expected: str
    text: str
    span_index: int | None = None
    is_term: bool = False
    is_localized: bool = False
    """Whether `text` is a number whose separators the model must not change."""


@dataclass(slots=True)
class Segment:
    source: str
    tokens: list[int]
    span_texts: Sequence[str] = ()
    """Indexed by `span_index`."""
    anchors: Sequence[Anchor] = ()
    required: Sequence[Required] = ()
    template: str = ""
    """Empty if it equals `source`."""
    is_upper_case: bool = False
    spellings: dict[str, str] | None = None
    """The original spelling of the names that were recased for the model."""
    is_continued: bool = False
    """A colon or an ellipsis follows, so the translation must not end in a full stop."""
    has_term_marks: bool = False
    glossary_translation: str = ""
    """Set if `source` is a single glossary term, which needs no decoding."""
    is_verbatim: bool = False
    """Set if `source` is the user's subwords, whose translation is only merged."""

    @property
    def text(self) -> str:
        """As in the input, with its spans."""
        return fill_template(self.template or self.source, self.span_texts)

    @property
    def is_plain(self) -> bool:
        return not (self.template or self.required or self.is_upper_case or self.is_continued)


class SegmentBuilder:
    def __init__(self, model: SavedModel, mark_terms: bool) -> None:
        if mark_terms and not model.metadata.term_marks:
            raise SrcmtmError("mark_terms needs a model that was trained on marks, as `build` does")
        self.tokenizer, self.metadata = model.tokenizer, model.metadata
        self.max_length, self._mark_terms = model.config.max_length, mark_terms
        self.sentence_separator = get_sentence_separator(model.metadata.target_language)
        self.source_has_spaces = bool(get_sentence_separator(model.metadata.source_language))
        self.word_separator = get_word_separator(model.metadata.target_language)
        self.numbers = NumberLocalizer(self.metadata.source_language, self.metadata.target_language)
        is_unseen = model.lexicon.probabilities[:, 0] == 0 if model.lexicon else []
        self._unseen_tokens = set(np.flatnonzero(is_unseen).tolist())
        self._digits = [digit for digit in "45693872" if self.is_one_token(digit)] or ["4"]
        # A vocabulary without two-digit numbers comes from a corpus that had hardly any.
        has_numbers = self.tokenizer.is_pretrained or self.is_one_token("23")
        self._copies_numbers = model.metadata.term_marks or has_numbers

    def reads_verbatim(self, sentence: str) -> bool:
        """Whether the model reads the numbers and the letter case of `sentence` unchanged."""
        if not self._copies_numbers and NUMBER.search(sentence):
            return False
        language, unseen = self.metadata.source_language, self._unseen_tokens
        return sentence[1:].islower() or (
            not is_upper_case(sentence)
            and truecase_sentence(sentence, self.tokenizer, language, unseen) == sentence
        )

    def build(
        self, template: str, texts: Sequence[str], glossary: TermFinder | None, keep_numbers: bool
    ) -> Segment:
        """`texts` are the template's span texts. `keep_numbers` makes each number `Required`."""
        raise_if_cancelled()
        source, anchors, required, span_index = "", list[Anchor](), list[Required](), 0
        chunks, substitutes = _SPANS.split(template), self._iter_substitutes(template)
        for index, chunk in enumerate(chunks):
            following = chunks[index + 1][:1] if index + 1 < len(chunks) else ""
            if chunk == PLACEHOLDER:
                substitute = "&" if texts[span_index] in ("&", "&amp;") else next(substitutes)
                source += " " * source[-1:].isdigit()
                bounds = len(source), len(source) + len(substitute)
                required.append(Required(*bounds, substitute, texts[span_index], span_index))
                source += substitute + " " * following.isdigit()
                span_index += 1
            elif index % 2:
                following = following or "0" * (index + 2 < len(chunks))  # A substitute follows.
                source = _append_anchors(source, chunk, following, span_index, anchors)
                span_index += len(chunk) - chunk.count(" ")
            else:
                source += " " * (source[-1:].isdigit() and chunk[:1].isdigit())
                offset = 0
                for match, localized in self.numbers.find_numbers(chunk) if keep_numbers else ():
                    is_known = self._copies_numbers or self.is_one_token(match[0])
                    number = match[0] if is_known else next(substitutes)
                    start = len(source := source + chunk[offset : match.start()])
                    item = Required(start, start + len(number), number, localized or match[0])
                    required.append(item._replace(is_localized=True) if localized else item)
                    source, offset = source + number, match.end()
                source += chunk[offset:]
        segment = Segment(source, [], texts, _pair_symbols(anchors, texts))
        segment.template = template if template != source else ""
        return self._encode(segment, required, glossary)

    def _encode(
        self, segment: Segment, required: list[Required], glossary: TermFinder | None
    ) -> Segment:
        """Recases the source, adds its glossary terms to `required`, and sets `tokens`."""
        source = segment.source
        terms = _find_terms(source, required, glossary) if glossary else []
        if not source[1:].islower():
            self._recase_source(segment)
        if terms:
            required = [r for r in required if not any(a <= r.start < b for a, b, _ in terms)]
            required += [Required(a, b, text, text, is_term=True) for a, b, text in terms]
        segment.required = sorted(required, key=lambda item: item.start)
        if terms and self._mark_terms:
            segment.tokens = encode_with_terms(self.tokenizer, segment.source, terms)
        segment.has_term_marks = 0 < len(segment.tokens) <= self.max_length
        if not segment.has_term_marks:
            segment.tokens = self.tokenizer.encode_line(segment.source)
        if len(terms) == 1 and not source[: terms[0].start] + source[terms[0].end :].rstrip(".!?"):
            segment.glossary_translation = terms[0].translation + source[terms[0].end :]
        return segment

    def _recase_source(self, segment: Segment) -> None:
        source, language = segment.source, self.metadata.source_language
        segment.is_upper_case = is_upper_case(source)
        if self.tokenizer.is_fine_tuned and not segment.is_upper_case:
            return
        segment.source = truecase_sentence(source, self.tokenizer, language, self._unseen_tokens)
        if segment.source != source:
            segment.template = segment.template or source
            segment.spellings = find_original_spellings(source, segment.source, self.tokenizer)

    def _iter_substitutes(self, template: str) -> Iterator[str]:
        """Yields numbers that the model copies or spells out, and that `template` lacks."""
        used = set(NUMBER.findall(MARKER.sub("", template)))
        if self._copies_numbers:
            yield from (str(n) for n in count(23) if n % 5 and str(n) not in used)
        yield from cycle([digit for digit in self._digits if digit not in used] or ["4"])

    def is_one_token(self, text: str) -> bool:
        return len(self.tokenizer.encode_line(text)) == 1


def _find_terms(source: str, required: list[Required], glossary: TermFinder) -> list[Term]:
    """Skips a term that contains a placeholder's substitute."""
    starts = {item.start for item in required if item.span_index is not None}
    return [term for term in glossary.find_terms(source) if starts.isdisjoint(range(*term[:2]))]


def _append_anchors(
    source: str, run: str, following: str, span_index: int, anchors: list[Anchor]
) -> str:
    """Appends those of `run` to `anchors`, and returns `source` with one trailing space or none."""
    run = " " * source.endswith(" ") + run
    source = source.removesuffix(" ")
    in_word = source[-1:].isalnum() and following.isalnum()
    spaces = [index for index, kind in enumerate(run) if kind in (" ", SPACE)]
    needs_space = bool(source and following and (spaces or (in_word and SYMBOL in run)))
    needs_space &= run[-1] in (" ", SPACE) or following not in ".,;:!?)"
    first_space = -1 if not source else spaces[0] if spaces else len(run)
    last_space = len(run) if not following else spaces[-1] if spaces else -1
    for index, kind in enumerate(run):
        if kind == " ":
            continue
        if kind in (OPEN_TAG, CLOSE_TAG):
            side = kind
        elif kind == SPACE or (kind == SYMBOL and in_word and not spaces):
            side = AS_SPACE
        elif first_space < index < last_space:
            side = BETWEEN
        else:
            is_before = index > first_space or (index > last_space and following.isalnum())
            side = BEFORE if is_before else AFTER
        offset = len(source) + (needs_space and side in (OPEN_TAG, BEFORE))
        anchors.append(Anchor(span_index, offset, side))
        span_index += 1
    return source + " " * needs_space


def _pair_symbols(anchors: list[Anchor], span_texts: Sequence[str]) -> list[Anchor]:
    """Treats the symbols of `**a car**` and `<x/>a car<y/>` as tags, which survive reordering."""
    for n, (first, second) in enumerate(pairwise(anchors)):
        symbols = span_texts[first.span_index], span_texts[second.span_index]
        is_pair = symbols[0] == symbols[1] or symbols in _BRACKETS or min(map(len, symbols)) > 1
        if is_pair and (first.side, second.side) == (BEFORE, AFTER):
            anchors[n : n + 2] = first._replace(side=OPEN_TAG), second._replace(side=CLOSE_TAG)
    return anchors
