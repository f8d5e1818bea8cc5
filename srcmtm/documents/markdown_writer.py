"""Writing translated text and its inline markup as Markdown that parses as intended."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import pyromark
from pyromark import Options

from srcmtm.documents.markdown_syntax import replace_price_signs

OPTIONS = (
    Options.ENABLE_TABLES
    | Options.ENABLE_FOOTNOTES
    | Options.ENABLE_STRIKETHROUGH
    | Options.ENABLE_TASKLISTS
    | Options.ENABLE_MATH
    | Options.ENABLE_GFM
)
_SPECIAL = re.compile(r"[\\`*\[\]<|~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|(?<!\S)#(?=#*\s*\Z)")
_BLOCK_START = re.compile(
    r"\d{1,9}(?=[.)](?:\s|$))|(?=[-+=](?:[-+=\s]|$)|(?:#{1,6}|:)(?:\s|$)|>|([!?:/])\1\1)"
)
_LINE_BREAK = re.compile(r"(?<![ \t])[ \t]*+\n[ \t\n]*")


class InlineMarkup(NamedTuple):
    text: str
    html: str = ""
    """For an emphasis delimiter, the equivalent HTML tag."""


class MarkdownWriter:
    def __init__(self, labels: Collection[str]) -> None:
        """`labels` are those of the document's link definitions."""
        self._labels = {_normalize_label(label) for label in labels}

    def write(
        self,
        texts: list[str],
        markup: Sequence[InlineMarkup],
        unescaped: Collection[str],
        indent: str,
        starts_line: bool,
    ) -> str:
        """Interleaves `texts` and `markup`. Returns the first of these that parses as intended:

        1. In the style of the source, which has the `unescaped` characters without a backslash.
        2. The same with `*` for `_`, which cannot mark part of a word.
        3. On one line, with all special characters escaped.
        4. The same with HTML tags for emphasis, which work between any two characters.
        """
        _move_spaces_out_of_emphasis(texts, markup)
        original = [text for text, _ in markup]
        stars = [text.replace("_", "*") if tag else text for text, tag in markup]
        safest = _interleave(texts, [tag or text for text, tag in markup], (), " ", starts_line)
        if not markup and safest == texts[0]:
            return safest
        expected = self._render_html(safest, starts_line)
        styles = (original, unescaped, "\n"), (stars, unescaped, "\n"), (stars, (), " ")
        for marks, literals, line_break in styles:
            candidate = _interleave(texts, marks, literals, line_break, starts_line)
            if self._render_html(candidate, starts_line) == expected:
                if line_break == "\n" and indent:
                    return _interleave(texts, marks, literals, f"\n{indent}", starts_line)
                return candidate
        return safest

    def _render_html(self, markdown: str, starts_line: bool) -> list[str]:
        return pyromark.html(
            replace_price_signs(markdown if starts_line else f"a {markdown}", "\\$"),
            options=OPTIONS,
            broken_link_callback=lambda link: (
                ("", "") if _normalize_label(link["reference"]) in self._labels else None
            ),
        ).split()


def _move_spaces_out_of_emphasis(texts: list[str], markup: Sequence[InlineMarkup]) -> None:
    for index in reversed(range(len(markup))):
        if markup[index].html and not markup[index].html.startswith("</"):
            inner = texts[index + 1].lstrip()
            texts[index] += texts[index + 1].removesuffix(inner)
            texts[index + 1] = inner
    for index, (_, tag) in enumerate(markup):
        if tag.startswith("</"):
            inner = texts[index].rstrip()
            texts[index + 1] = texts[index][len(inner) :] + texts[index + 1]
            texts[index] = inner


def _interleave(
    texts: Sequence[str],
    marks: Sequence[str],
    unescaped: Collection[str],
    line_break: str,
    starts_line: bool,
) -> str:
    chunks: list[str] = []
    for index, (before, after) in enumerate(pairwise(["", *marks, ""])):
        text = texts[index]
        is_first = not index or before.rstrip(" \t>").endswith("\n")
        text = text.lstrip(" \t\n") if is_first else text
        text = text.rstrip(" \t\n") if index == len(marks) or after[:2].isspace() else text
        # Even an escaped backslash would escape the | that ends a table cell.
        last = "&#92;" if index == len(marks) and text.endswith("\\") else ""
        text = text[:-1] if last else text
        text = _SPECIAL.sub(lambda match: "\\" * (match[0] not in unescaped) + match[0], text)
        first, *lines = _LINE_BREAK.split(text + last)
        if is_first and (index or starts_line):
            first = _escape_block(first)
        text = line_break.join([first, *map(_escape_block if "\n" in line_break else str, lines)])
        if before.endswith("]") and text.startswith(("(", ":")):
            text = f"\\{text}"
        if after.startswith("[") and text.endswith("!"):
            text = f"{text[:-1]}\\!"
        chunks += text, after
    return "".join(chunks)


def _escape_block(line: str) -> str:
    match = _BLOCK_START.match(line)
    return f"{match[0]}\\{line[match.end() :]}" if match else line


def _normalize_label(label: str) -> str:
    return " ".join(label.casefold().split())
