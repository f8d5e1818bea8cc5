"""HTML. A page is split at its block elements, and the translator handles the inline markup."""

import re
from collections.abc import Iterator
from functools import partial

from srcmtm.documents.attributes import (
    AttributeTranslator,
    add_option_values,
    iter_start_tags,
    read_html_structure,
)
from srcmtm.documents.document import (
    LETTER,
    Document,
    Languages,
    TextEditor,
    TextUnit,
    check_structure,
)
from srcmtm.markup.spans import BREAK, CLOSE_TAG, OPEN_TAG, UNPARSED
from srcmtm.markup.tags import find_markup
from srcmtm.text.encoding import decode_document, is_utf_8

_MAX_INLINE_LENGTH = 20_000
"""In characters. An inline element that is open for longer may never be closed."""
_XML_DECLARATION = re.compile(r"""<\?xml\b[^<>]*?\bencoding\s*=\s*["']([\w:.-]+)""")
_CHARSET_PARAMETER = re.compile(r"""charset\s*=\s*["']?([\w:.-]+)""", re.I)
_LABEL = re.compile(r"\s*([\w:.-]+)")
_HEAD_LENGTH = 4096
"""The length of the prefix that is searched for the encoding declaration."""
_BROWSER_ENCODINGS = {
    **dict.fromkeys(["iso-8859-1", "latin1", "us-ascii", "ascii"], "cp1252"),
    **dict.fromkeys(["utf-16", "utf-16le", "utf-16be"], "utf-8"),
    "gb2312": "gb18030",
    "shift_jis": "cp932",
}


def parse_html(document: str | bytes, languages: Languages) -> Document:
    head = document[:_HEAD_LENGTH]
    declarations = _find_declarations(head if isinstance(head, str) else head.decode("latin-1"))
    declared = next((match[1].lower() for match in declarations), "utf-8")
    page = add_option_values(decode_document(document, _BROWSER_ENCODINGS.get(declared, declared)))
    editor, attributes = TextEditor(page), AttributeTranslator(languages)

    def set_translation(start: int, end: int, translation: str) -> None:
        check_structure(page[start:end], translation, read_html_structure)
        editor.replace(start, end, translation)

    def serialize() -> str:
        result = TextEditor(attributes.apply(editor.serialize()))
        for match in _find_declarations(result.text[: 2 * _HEAD_LENGTH]):
            if not is_utf_8(match[1]):
                result.replace(*match.span(1), "utf-8")
        return result.serialize()

    units = [
        TextUnit(
            editor.get_line_number(start), page[start:end], partial(set_translation, start, end)
        )
        for start, end in _find_text_blocks(page)
    ]
    return Document([*units, *attributes.iter_units(page)], "html", serialize, read_html_structure)


def _find_declarations(head: str) -> Iterator[re.Match[str]]:
    """Yields each declaration of the encoding, whose name is group 1."""
    matches = [_XML_DECLARATION.match(head)]
    for tag in iter_start_tags(head):
        if tag.name == "meta" and (charset := tag.attributes.get("charset")):
            matches.append(_LABEL.match(head, charset.start, charset.end))
        elif tag.get_value("http-equiv") == "content-type" and "content" in tag.attributes:
            matches.append(_CHARSET_PARAMETER.search(head, *tag.attributes["content"][1:]))
    return filter(None, matches)


def _find_text_blocks(page: str) -> Iterator[tuple[int, int]]:
    """Yields the bounds of each block with words. An inline element is not split at a `<br>`."""
    block_start, offset, depth, has_words = 0, 0, 0, False
    for start, end, kind in find_markup(page, is_html=True):
        has_words, offset = has_words or bool(LETTER.search(page, offset, start)), end
        has_words |= kind == UNPARSED  # The translator copies it, and reports an error.
        depth = max(0, depth + (kind == OPEN_TAG) - (kind == CLOSE_TAG))
        if kind == BREAK and not (depth and end - block_start < _MAX_INLINE_LENGTH):
            if has_words:
                yield block_start, start
            block_start, depth, has_words = end, 0, False
    if has_words or LETTER.search(page, offset):
        yield block_start, len(page)
