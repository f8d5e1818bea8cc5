"""A translation during restoration: a mutable list of fragments."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from srcmtm.markup.numbers import NUMBER
from srcmtm.markup.segment import Required, Segment
from srcmtm.markup.soft_alignment import SoftAlignment, SubwordLexicon
from srcmtm.markup.words import UNSPACED_SCRIPTS

_LETTERS = rf"[^\s!-/:-@\[-`{{-¿\u2000-\u303f\uff00-\uff65{UNSPACED_SCRIPTS}]+"
_WORD = re.compile(rf"( ?)({_LETTERS}(?:['’-]{_LETTERS})*|\S)")
_ALL_WORDS = re.compile(r"( ?)(\S(?:.*\S)?)")


@dataclass(slots=True)
class Fragment:
    """Words, a symbol or a span, with its leading `space`."""

    space: str
    text: str
    start: int = 0
    end: int = 0
    """Offsets in the model's text. They are equal for an inserted fragment."""
    required: Required | None = None
    is_fixed: bool = False
    """Whether the text comes from the source or the user, and not from the model."""
    span_index: int | None = None

    @property
    def is_user_text(self) -> bool:
        return self.is_fixed and bool(self.text) and not self.required and self.span_index is None

    def assign(self, required: Required, text: str) -> Fragment:
        self.text, self.is_fixed = text, True
        self.required, self.span_index = required, required.span_index
        return self


@dataclass
class OutputBuffer:
    segment: Segment
    text: str
    tokens: list[int]
    """The model's output, as `text` and as `tokens`."""
    lexicon: SubwordLexicon
    word_separator: str
    fragments: list[Fragment]

    @cached_property
    def alignment(self) -> SoftAlignment:
        segment, tokenizer = self.segment, self.lexicon.tokenizer
        has_marks = max(segment.tokens) >= tokenizer.piece_count
        source = tokenizer.encode_line(segment.source) if has_marks else segment.tokens
        return SoftAlignment(self.lexicon, source, self.tokens)

    @cached_property
    def has_number_word(self) -> bool:
        """Whether the lexicon allows digits as the translation of a source word."""
        words = NUMBER.sub("", self.segment.source)
        return self.lexicon.can_give_digits(self.lexicon.tokenizer.encode_line(words))

    def split_text(self, fixed: Iterable[Fragment], into_words: bool) -> None:
        """Fills `fragments` with `fixed` and with the text between them."""
        pattern, offset = _WORD if into_words else _ALL_WORDS, 0
        for fragment in sorted(fixed, key=lambda fragment: fragment.start):
            self._add_matches(pattern, offset, fragment.start)
            fragment.space = " " if self.text[fragment.start - 1 : fragment.start] == " " else ""
            self.fragments.append(fragment)
            offset = fragment.end
        self._add_matches(pattern, offset, len(self.text))

    def find_replaceable_words(self) -> list[int]:
        return [n for n, f in enumerate(self.fragments) if not f.is_fixed and f.text[0].isalnum()]

    def compute_shares(self, start: int, end: int) -> list[float]:
        """For each fragment, the share that is aligned with source[start:end]."""
        bounds = [(fragment.start, fragment.end) for fragment in self.fragments]
        shares = self.alignment.compute_shares(start, end, bounds)
        for index, fragment in enumerate(self.fragments):
            if required := fragment.required:
                shares[index] = float(required.start < end and start < required.end)
        return shares

    def _add_matches(self, pattern: re.Pattern[str], start: int, end: int) -> None:
        matches = pattern.finditer(self.text, start, end)
        self.fragments += [Fragment(match[1], match[2], *match.span(2)) for match in matches]
