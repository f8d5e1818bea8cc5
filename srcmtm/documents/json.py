"""JSON and ARB locale files. The json module parses them, and only the messages are rewritten."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.validation import check_depth
from srcmtm.documents.document import (
    LETTER,
    Document,
    Languages,
    TextEditor,
    TextUnit,
)
from srcmtm.text.encoding import decode_document
from srcmtm.text.languages import is_same_language

_MAX_DEPTH = 256
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_METADATA_KEY = re.compile(r"@|\$schema$|//|_+comment")
_MESSAGE_KEYS = {"message", "defaultMessage"}
_DESCRIPTOR_KEYS = {*_MESSAGE_KEYS, "description", "placeholders", "id"}
_LOCALE_KEYS = ("@@locale", "locale", "lang", "language")
_DIRECTIONS = ("ltr", "rtl")

type _Path = tuple[str, ...]


def parse_json(document: str | bytes, languages: Languages) -> Document:
    editor, units = TextEditor(decode_document(document)), []
    root = _load_json(editor.text)
    has_descriptors = _has_descriptors(root)

    def set_translation(match: re.Match[str], value: str, translation: str) -> None:
        if translation != value:
            editor.replace(*match.span(), json.dumps(translation, ensure_ascii=False))

    for match, (path, value) in zip(
        _STRING.finditer(editor.text), _iter_strings(root), strict=True
    ):
        if path is None:
            continue
        if path == ("@@locale",):
            languages.check_declared("source", value, "@@locale")
        is_locale = (
            len(path) == 1 and path[0] in _LOCALE_KEYS and re.match(r"[a-z]{2,3}\b|.._", value)
        )
        if is_locale and (path[0] == "@@locale" or is_same_language(value, languages.source)):
            separator = "_" if path[0] == "@@locale" else "-"
            set_translation(match, value, languages.target.replace("-", separator) or value)
        elif (
            _is_message(path, has_descriptors) and LETTER.search(value) and value not in _DIRECTIONS
        ):
            line_number = editor.get_line_number(match.start())
            units.append(TextUnit(line_number, value, partial(set_translation, match, value)))
    return Document(units, "text", editor.serialize, _read_structure)


parse_arb = parse_json


def _load_json(text: str) -> Any:
    """An object is a tuple of pairs, which keeps repeated keys."""
    try:
        return json.loads(text, object_pairs_hook=tuple, parse_int=float)
    except RecursionError:
        check_depth(_MAX_DEPTH + 1, _MAX_DEPTH)
    except json.JSONDecodeError as error:
        advice = "; for one request on each line, give --format jsonl" * (error.msg == "Extra data")
        raise SrcmtmError(f"line {error.lineno}: not valid JSON: {error.msg}{advice}") from None


def _iter_strings(node: Any, path: _Path = ()) -> Iterator[tuple[_Path | None, str]]:
    """Yields each string in the file's order, with its path if it is a value, or else None."""
    if isinstance(node, str):
        yield path, node
    elif isinstance(node, tuple | list):
        check_depth(len(path) + 1, _MAX_DEPTH)
        for key, child in node if isinstance(node, tuple) else (("", item) for item in node):
            if isinstance(node, tuple):
                yield None, key
            yield from _iter_strings(child, (*path, key))


def _has_descriptors(root: Any) -> bool:
    """Browser extensions and FormatJS store each message in an object, beside its metadata."""
    if isinstance(root, tuple):
        root = [value for key, value in root if not _METADATA_KEY.match(key)]
    return isinstance(root, list) and all(
        isinstance(value, tuple)
        and (keys := dict(value).keys()) <= _DESCRIPTOR_KEYS
        and keys & _MESSAGE_KEYS
        for value in root
    )


def _is_message(path: _Path, has_descriptors: bool) -> bool:
    if has_descriptors:
        return len(path) == 2 and path[1] in _MESSAGE_KEYS
    return not any(map(_METADATA_KEY.match, path))


def _read_structure(text: str) -> Iterator[str]:
    return (f"the key {key}" for path, key in _iter_strings(_load_json(text)) if path is None)
