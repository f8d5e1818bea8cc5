"""Protected spans: ranges of a text that the model does not see, and that are copied unchanged.

Each kind of span is a control character. A *template* is a text with each span replaced by that.
"""

import re
from collections.abc import Iterable, Sequence
lazy import html

from srcmtm.text.lines import normalize_nfc

PLACEHOLDER = "\1"
"""A placeholder, an address or code. It acts as a noun, so the model reads a substitute number."""
OPEN_TAG, CLOSE_TAG = "\2", "\3"
"""An inline tag. A pair encloses the translation of the words that it enclosed."""
INVISIBLE = "\4"
"""Stays next to its word's translation, and is no word boundary: `<wbr>`, a comment."""
SYMBOL = "\5"
"""Stays next to its word's translation, and is a word boundary: `€`, an emoji."""
SPACE = "\6"
"""White space in a sentence other than a single space, such as a line break."""
BREAK = "\7"
"""Ends a sentence, and keeps its position: a block tag, an empty line."""
UNPARSED = "\10"
"""Markup that cannot be parsed. It becomes a BREAK, and is reported."""
LETTERS = "x"
"""Decoded into the word, and not protected: `&eacute;`, a soft hyphen."""

ANCHORS = OPEN_TAG + CLOSE_TAG + INVISIBLE + SYMBOL + SPACE
"""The kinds that are removed from a sentence, and reinserted into its translation."""
MARKER = re.compile(f"([{PLACEHOLDER}{ANCHORS}{BREAK}])")
HYPHENATION = "\xad\u200b\u2060"

type Span = tuple[int, int, str]
"""(start, end, kind). The kind " " replaces the span with a space."""


class SpanCollector:
    """Collects the spans of a text. A span that lies inside another is merged into it."""

    def __init__(self, text: str) -> None:
        self.text = self.masked = text
        """`masked` has each character of each span replaced by the span's kind."""
        self._spans: list[Span] = []

    def add(self, spans: Iterable[Span]) -> None:
        """`spans` must be sorted and must not overlap."""
        chunks, offset = list[str](), 0
        for start, end, kind in spans:
            chunks += self.masked[offset:start], kind * (end - start)
            offset = end
            self._spans.append((start, end, kind))
        self.masked = "".join(chunks) + self.masked[offset:]

    def add_matches(self, pattern: re.Pattern[str], kind: str) -> None:
        self.add((*match.span(), kind) for match in pattern.finditer(self.masked) if match[0])

    def build_template(self) -> tuple[str, list[str]]:
        """Returns the template and the text of each of its spans."""
        chunks, span_texts, offset = [], [], 0
        latest_first = reversed(self._spans)  # Of equal ranges, the latest wins.
        for start, end, kind in sorted(latest_first, key=lambda span: (span[0], -span[1])):
            if end <= offset:
                continue
            chunks.append(self.text[offset:start])
            span_text, offset = self.text[max(start, offset) : end], end
            if kind == LETTERS:
                chunks.append(html.unescape(span_text).strip(HYPHENATION))
            else:
                chunks.append(kind)
                span_texts += [span_text] * (kind != " ")
        return normalize_nfc("".join(chunks) + self.text[offset:]), span_texts


def fill_template(template: str, span_texts: Sequence[str]) -> str:
    chunks = MARKER.split(template)
    chunks[1::2] = span_texts
    return "".join(chunks)
