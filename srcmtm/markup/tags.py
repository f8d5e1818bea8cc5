"""Finding HTML and XML tags, and classifying each as a kind of span."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from html.parser import HTMLParser
from itertools import pairwise
from typing import Any, override

from srcmtm.markup.spans import (
    BREAK,
    CLOSE_TAG,
    INVISIBLE,
    OPEN_TAG,
    PLACEHOLDER,
    SYMBOL,
    UNPARSED,
    Span,
)

_BLOCK_ELEMENTS = frozenset(
    """address area article aside audio base blockquote body br button canvas caption center col
    colgroup datalist dd details dialog dir div dl dt fieldset figcaption figure footer form frame
    frameset h1 h2 h3 h4 h5 h6 head header hgroup hr html iframe label legend li link main map menu
    meta nav noscript object ol optgroup option p param picture pre script search section select
    source style summary table tbody td template textarea tfoot th thead title tr track ul
    video""".split()  # noqa: SIM905
)
_PROTECTED_ELEMENTS = frozenset(
    "code kbd math pre samp script style svg textarea tt var".split()  # noqa: SIM905
)
_MISPARSED = re.compile(
    r"""(?P<name> (?<=<)\d(?=\d*/?>) | (?<=</)\d(?=\d*>) | (?<=<!)\[(?!CDATA\[) )
    | <(?=[a-zA-Z][^<>"=]*+(?:<|\Z)|[a-zA-Z][^<>"']*+(?:<|\Z)) | [\n&]""",
    re.VERBOSE,
)
_UNFINISHED = re.compile(r"""<!--|<!\[CDATA\[|<[a-zA-Z][\w:-]*+\s[^<>=]*+=""")
_LETTER = re.compile(r"[^\W\d_]")
_BLANK = re.compile(r"\s*+")
_ICON_FONT = re.compile(r"(?<![a-z])(?:icons?|material-symbols)(?![a-z])")
_ICON_NAME = re.compile(r"\s*+[a-z\d_-]++\s*+")
_RUBY_ANNOTATIONS = "rp", "rt", "rtc"


@dataclass(slots=True, eq=False)
class _Tag:
    start: int
    kind: str
    name: str = ""
    attributes: tuple[tuple[str, str | None], ...] = ()
    end: int = -1
    partner: _Tag | None = None
    text_count: int = 0
    """The number of texts with letters before this tag."""


def find_markup(text: str, is_html: bool) -> Iterator[Span]:
    """Unless `is_html`, an unpaired tag may be a placeholder or plain text."""
    parser, offset = _TagParser(text, is_html), 0
    tags = parser.tags
    for index, tag in enumerate(tags):
        if tag.start < offset:
            continue
        kind, end, closing = _classify_tag(tag, text, is_html), tag.end, tag.partner
        later = (tags[n] for n in range(index + 1, len(tags)))
        if _has_unclosed_quote(tag):
            kind = UNPARSED
        elif tag.kind == OPEN_TAG and tag.name in _RUBY_ANNOTATIONS:  # Its end tag is optional.
            last = next((t for t in later if t.name in ("ruby", "rb", *_RUBY_ANNOTATIONS)), tag)
            kind, end = SYMBOL, last.end if last in (closing, tag) else last.start
        elif tag.kind == OPEN_TAG and closing:
            if tag.name in _PROTECTED_ELEMENTS or _is_marked_untranslatable(tag):
                kind, end = BREAK if kind == BREAK else PLACEHOLDER, closing.end
            elif kind == OPEN_TAG and _is_decoration(tag, closing, text):
                kind, end = SYMBOL if tag.end < closing.start else INVISIBLE, closing.end
        elif kind == BREAK and tag.kind == OPEN_TAG and _is_marked_untranslatable(tag):
            end = next((block.start for block in later if block.name in _BLOCK_ELEMENTS), len(text))
        if kind:
            offset = end
            yield tag.start, end, kind
    start = len(text) - len(parser.rawdata)  # The parser waits for the end of a tag or a script.
    if offset <= start < len(text) and (parser.cdata_elem or _UNFINISHED.match(text, start)):
        yield start, len(text), UNPARSED


def _classify_tag(tag: _Tag, text: str, is_html: bool) -> str:
    """Returns the span kind, or "" for `<some words in brackets>`."""
    if tag.name in ("", "wbr"):
        return INVISIBLE
    is_unpaired = tag.kind == OPEN_TAG and not (tag.partner or tag.name in ("br", "hr", "li", "p"))
    if is_unpaired and not any(value for _, value in tag.attributes):
        before, after = text[max(0, tag.start - 2) : tag.start], text[tag.end : tag.end + 1]
        follows_word = before[:1].isalpha() and before[1:] == " "
        is_inline = tag.name not in _BLOCK_ELEMENTS or (follows_word and not is_html)
        if len(tag.attributes) > 1 and not is_html and tag.name not in _BLOCK_ELEMENTS:
            return ""
        if is_inline and not (after.isalnum() and after.isascii()):
            return PLACEHOLDER
    if tag.name in _BLOCK_ELEMENTS:
        return BREAK
    return PLACEHOLDER if tag.name in ("embed", "img", "input") else tag.kind


def _is_marked_untranslatable(tag: _Tag) -> bool:
    return any(
        (name, value.lower()) == ("translate", "no")
        or (name == "class" and "notranslate" in value.split())
        for name, value in tag.attributes
        if value
    )


def _has_unclosed_quote(tag: _Tag) -> bool:
    """Such a value ends at the opening quote of a later tag's attribute."""
    pairs = pairwise(tag.attributes)
    return any('"' in name and ">" in (value or "") for (_, value), (name, _) in pairs)


def _is_decoration(tag: _Tag, closing: _Tag, text: str) -> bool:
    """True for an icon, an empty element, or a footnote number."""
    if tag.text_count < closing.text_count:
        is_icon = _ICON_FONT.search(f"{tag.name} {dict(tag.attributes).get('class')}")
        return bool(is_icon and _ICON_NAME.fullmatch(text, tag.end, closing.start))
    is_attached = text[tag.start - 1 : tag.start].isalpha()
    is_blank = _BLANK.fullmatch(text, tag.end, closing.start)
    return bool(is_attached or is_blank or tag.name in ("sub", "sup"))


class _TagParser(HTMLParser):
    """Parses a copy of the text in which a column is an offset, and `<0>` is a tag."""

    def __init__(self, text: str, is_html: bool) -> None:
        super().__init__()
        self.tags: list[_Tag] = []
        self._text, self._text_count = text, 0
        self._raw_elements = [
            name for name in ("script", "style") if is_html or f"</{name}" in text
        ]
        self._open_tags: dict[str, list[_Tag]] = defaultdict(list)
        # An unfinished tag at the end counts as text. `close` would take quadratic time on it.
        self.feed(_MISPARSED.sub(lambda match: "n" if match["name"] else " ", text))
        self._end_last_tag()

    @override
    def set_cdata_mode(self, elem: str, **options: Any) -> None:
        """HTMLParser also reads `title`, `iframe` and others as raw text, and misses their tags."""
        if elem in self._raw_elements:
            super().set_cdata_mode(elem, **options)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open_tags[self._add_tag(OPEN_TAG, tag, attrs).name].append(self.tags[-1])

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._add_tag(PLACEHOLDER, tag, attrs)

    def handle_endtag(self, tag: str) -> None:
        closing = self._add_tag(CLOSE_TAG, tag, [])
        if self._open_tags[closing.name]:
            opening = self._open_tags[closing.name].pop()
            opening.partner, closing.partner = closing, opening

    def handle_data(self, data: str) -> None:
        self._end_last_tag()
        self._text_count += bool(_LETTER.search(data))

    def handle_comment(self, data: str) -> None:
        self._add_tag(INVISIBLE, "", [])

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

    def _add_tag(self, kind: str, name: str, attributes: list[tuple[str, str | None]]) -> _Tag:
        start = self._end_last_tag()
        first = self._text[start + 1 + (kind == CLOSE_TAG)]
        name = first + name[1:] if name and first.isdigit() else name
        self.tags.append(_Tag(start, kind, name, tuple(attributes), text_count=self._text_count))
        return self.tags[-1]

    def _end_last_tag(self) -> int:
        offset = self.getpos()[1]
        if self.tags and self.tags[-1].end < 0:
            self.tags[-1].end = offset
        return offset
