"""The YAML or TOML metadata at the start of a Markdown page."""

import html
import json
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

lazy import yaml

from srcmtm.common.errors import SrcmtmError
from srcmtm.documents.document import Languages, TextEditor, TextUnit
from srcmtm.text.languages import is_same_language

_BLOCK = re.compile(r"(---|\+\+\+)[ \t]*\n(?!\s*\n)(?s:(.*?\n))??(?:\1|\.\.\.)[ \t]*(?:\n|\Z)")
_KEY = re.compile(r"""^["']?[\w-]+["']?(?::\s|[ \t]*=)""", re.M)
_TOML_FIELD = re.compile(
    r'''^(?:\w+ *= *("""(?s:.*?)"""|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')|\[(?s:.*))''', re.M
)
_VISIBLE_KEYS = ("title", "subtitle", "description", "summary", "linktitle", "sidebar_label")

type _Field = tuple[str, str, int, int]
"""A key, its string value, and the bounds of the value's literal."""


class FrontMatter:
    def __init__(self, page: str, languages: Languages) -> None:
        match = _BLOCK.match(page)
        # Without a key, `---` is a thematic break.
        self.editor = TextEditor(match[0] if match and _KEY.search(match[0]) else "")
        self.units: list[TextUnit] = []
        read_fields = _read_toml if page.startswith("+") else _read_yaml
        for field in read_fields(self.editor.text) if self.editor.text else ():
            key, value, start, _ = field
            if key.lower() in _VISIBLE_KEYS:
                line_number, setter = (
                    self.editor.get_line_number(start),
                    partial(self._set_value, field),
                )
                self.units.append(TextUnit(line_number, html.escape(value, quote=False), setter))
            elif key == "lang" and languages.target and is_same_language(value, languages.source):
                self._set_value(field, languages.target)

    def _set_value(self, field: _Field, translation: str) -> None:
        (_, value, start, end), translation = field, html.unescape(translation)
        if translation != value:
            is_plain = self.editor.text[start] not in "\"'" and _is_plain_scalar(translation)
            literal = translation if is_plain else json.dumps(translation, ensure_ascii=False)
            self.editor.replace(start, end, literal)


def _is_plain_scalar(text: str) -> bool:
    with suppress(yaml.YAMLError, ValueError, RecursionError):
        return yaml.safe_load(f"key: {text}") == {"key": text}
    return False


def _read_yaml(block: str) -> Iterator[_Field]:
    try:
        root = yaml.compose(block.rstrip()[:-3], yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        line_number = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
        raise SrcmtmError(f"line {line_number}: the front matter is not valid YAML") from None
    for key, node in root.value if isinstance(root, yaml.MappingNode) else ():
        start, end = node.start_mark.index, node.end_mark.index
        if node.tag.endswith(":str") and block[start] not in "&!" and isinstance(key.value, str):
            yield key.value, node.value, start, start + len(block[start:end].rstrip())


def _read_toml(block: str) -> Iterator[_Field]:
    for match in _TOML_FIELD.finditer(block):
        with suppress(tomllib.TOMLDecodeError):
            for key, value in tomllib.loads(match[0]).items() if match[1] else ():
                yield key, value, *match.span(1)
