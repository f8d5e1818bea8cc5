"""Finding the spans to protect: code, markup, addresses, placeholders, symbols and layout."""

import html
import re
import unicodedata
from collections.abc import Iterator

from srcmtm.markup.options import TextOptions, normalizes_whitespace
from srcmtm.markup.spans import (
    ANCHORS,
    BREAK,
    CLOSE_TAG,
    HYPHENATION,
    INVISIBLE,
    LETTERS,
    MARKER,
    OPEN_TAG,
    PLACEHOLDER,
    SPACE,
    SYMBOL,
    UNPARSED,
    Span,
    SpanCollector,
)
from srcmtm.markup.syntax import (
    CODE_RULES,
    TEMPLATE_RULES,
    WordTest,
    add_syntax,
    apply_rules,
    extend_placeholders,
    find_icu_syntax,
)
from srcmtm.markup.words import UNSPACED_SCRIPTS, TermFinder
from srcmtm.text.tokenizer import Tokenizer
lazy from srcmtm.markup.tags import find_markup

_CONTROL = re.compile(r"\x1b\[[\d;]*m|[\1-\10\16-\33\177]")
_ENTITY = re.compile(
    r"&lt;/?\w+/?&gt;|&(?!amp;)(?:[a-zA-Z]\w{1,31}|#\d{1,7}|#[xX][\da-fA-F]{1,6});"
)
_BETWEEN_LINKS = re.compile(rf"(?<=[a-z]){CLOSE_TAG}+(?={OPEN_TAG}+[A-Z])")
_AMPERSAND = re.compile(r"&(?:amp;)?")
_SYMBOL_RUN = re.compile(f"{SYMBOL}+(?:\u200d{SYMBOL}*)*|{INVISIBLE}+")
_SYMBOL_CATEGORIES = "S", "No", "Me", "Co", "Cn"
_EXTRA_SYMBOLS = "#%&*@[\\]_{}§¶†‡•‣‰‱※\ufe0e\ufe0f"
"""Unicode classifies these as punctuation or as combining marks."""
_WORD_OR_CHARACTER = re.compile(
    rf"[^\s\0-@\[-`{{-¿\u2000-\u303f\uff00-\uff65{UNSPACED_SCRIPTS}]+|[^\s\0-\37]"
)
_UNUSUAL_SPACE = re.compile(r"[^\S ]\s*| \s+")
_SENTENCE_CONTINUATION = re.compile(r"[^\n]{0,200}?[.,!?]")
_NO_BREAK_SPACES = "\xa0\u2007\u202f"
_MIN_WRAP_WIDTH = 40
"""In characters. A shorter line is more likely a list item."""


def protect_spans(
    text: str,
    options: TextOptions,
    glossary: TermFinder | None,
    tokenizer: Tokenizer,
    is_word: WordTest,
    include_affixes: bool,
) -> tuple[str, list[str], list[str]]:
    """Returns the template, its span texts, and those of them that are unparseable markup.

    `include_affixes` adds quotes and units to placeholders.
    """
    spans, is_html, unparsed = SpanCollector(text), options.markup == "html", []
    if not text.isprintable():
        spans.add_matches(_CONTROL, INVISIBLE)
    if options.protect:
        if options.placeholder:
            spans.add_matches(re.compile(options.placeholder), PLACEHOLDER)
        if "plural" in text or "select" in text:
            spans.add(find_icu_syntax(spans.masked))
        apply_rules(spans, TEMPLATE_RULES if is_html else CODE_RULES + TEMPLATE_RULES, is_word)
        unparsed = _add_markup(spans, is_html)
        if glossary and (terms := glossary.find_terms_with_symbols(spans.masked)):
            spans.add((start, end, LETTERS) for start, end, _ in terms)
        add_syntax(spans, is_word)
        _add_symbols(spans)
        if include_affixes and PLACEHOLDER in spans.masked:
            spans.add(extend_placeholders(spans, tokenizer.is_fine_tuned))
    if tokenizer.is_pretrained or tokenizer.reads_subwords:
        spans.add(_find_unknown_text(spans, tokenizer))
    if "  " in text or not text.isprintable():
        if normalizes_whitespace(text, options.markup):
            spans.add_matches(_UNUSUAL_SPACE, " ")
        else:
            spans.add(_find_layout(spans.masked, is_html))
    return *spans.build_template(), unparsed


def _add_markup(spans: SpanCollector, is_html: bool) -> list[str]:
    """Returns the markup that cannot be parsed."""
    if "&" in spans.masked:
        spans.add(_find_entities(spans.masked))
    if "<" not in spans.masked:  # Avoids importing the parser.
        return []
    markup = list(find_markup(spans.masked, is_html))
    spans.add((start, end, kind.replace(UNPARSED, BREAK)) for start, end, kind in markup)
    if CLOSE_TAG + OPEN_TAG in spans.masked:
        spans.add_matches(_BETWEEN_LINKS, BREAK)
    return [
        spans.text[start:end]
        for start, end, kind in markup
        if kind == UNPARSED and any(map(str.isalpha, spans.text[start:end]))
    ]


def _find_entities(text: str) -> Iterator[Span]:
    for match in _ENTITY.finditer(text):
        (start, end), decoded = match.span(), html.unescape(match[0])
        before = text[start - 1 : start]  # A `;` ends another entity.
        in_word = (before.isalpha() or before == ";") and text[end : end + 1].isalpha()
        if decoded.isalpha() or (in_word and decoded in ("'", "’", "-", *HYPHENATION)):
            yield start, end, LETTERS
        else:
            yield start, end, SPACE if decoded.isspace() else PLACEHOLDER if decoded[1:] else SYMBOL


class _CharacterKinds(dict[int, str]):
    """A lazily filled mapping for `str.translate`. Letters and punctuation map to `a`."""

    def __missing__(self, code_point: int) -> str:
        character, kind = chr(code_point), "a"
        category = unicodedata.category(character)
        if character in "\u200c\u200d´":  # Some languages spell words with these.
            kind = character
        elif category == "Cf":
            kind = INVISIBLE
        elif category.startswith(_SYMBOL_CATEGORIES) or character in _EXTRA_SYMBOLS:
            kind = SYMBOL
        self[code_point] = kind
        return kind


_CHARACTER_KINDS = _CharacterKinds()


def _add_symbols(spans: SpanCollector) -> None:
    if "&" in spans.masked:
        spans.add(_find_ampersands(spans.masked))
    kinds = spans.masked.translate(_CHARACTER_KINDS)
    if SYMBOL in kinds or INVISIBLE in kinds:
        spans.add(_find_symbols(spans.masked, kinds))


def _find_ampersands(text: str) -> Iterator[Span]:
    """An ampersand between spaces is a conjunction, which `SegmentBuilder` shows to the model."""
    for match in _AMPERSAND.finditer(text):
        start, end = match.span()
        is_word = text[start - 1 : start] == text[end : end + 1] == " "
        yield start, end, PLACEHOLDER if is_word else SYMBOL


def _find_symbols(text: str, kinds: str) -> Iterator[Span]:
    for match in _SYMBOL_RUN.finditer(kinds):
        start, end = match.span()
        symbols, kind = text[start:end], match[0][0]
        if text[start - 1 : start].isalpha() and text[end : end + 1].isalpha():
            kind = kind if symbols.strip(HYPHENATION) else LETTERS
        yield start, end, kind


def _find_unknown_text(spans: SpanCollector, tokenizer: Tokenizer) -> list[Span]:
    """The words and characters that the vocabulary lacks. Adjacent words become one span."""
    unknown: list[Span] = []
    for match in _WORD_OR_CHARACTER.finditer(spans.masked):
        start, end = match.span()
        text = html.unescape(spans.text[start:end])
        if tokenizer.has_unknown_text(text):
            kind = PLACEHOLDER if any(map(str.isalnum, text)) else SYMBOL
            if unknown and unknown[-1][2] == kind and spans.masked[unknown[-1][1] : start] in " ":
                start = unknown.pop()[0]
            unknown.append((start, end, kind))
    return unknown


def _find_layout(text: str, is_html: bool) -> Iterator[Span]:
    for match in _UNUSUAL_SPACE.finditer(text):
        start, end = match.span()
        in_sentence = is_html or not match[0].strip(_NO_BREAK_SPACES) or _is_wrap(text, start, end)
        yield start, end, SPACE if in_sentence else BREAK


def _is_wrap(text: str, start: int, end: int) -> bool:
    """Whether text[start:end] is a line break in the middle of a sentence."""
    line = text[max(0, start - 4 * _MIN_WRAP_WIDTH) : start].rpartition("\n")[2]
    last = line.rstrip(ANCHORS)[-1:]
    if text.count("\n", start, end) != 1 or not (last.isalnum() or last in (",", PLACEHOLDER)):
        return False
    is_long = len(MARKER.sub("", line)) >= _MIN_WRAP_WIDTH and "  " not in line.strip()
    following = text[end : end + _MIN_WRAP_WIDTH].lstrip(OPEN_TAG)[:1]
    return following.islower() and (is_long or bool(_SENTENCE_CONTINUATION.match(text, end)))
