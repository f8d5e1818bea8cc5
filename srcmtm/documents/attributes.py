"""The attributes of HTML tags: those that a reader sees, and those that a translation must keep."""

import re
from collections.abc import Iterator
from functools import partial
from html.parser import HTMLParser
from typing import NamedTuple, override

from srcmtm.documents.document import LETTER, Languages, TextEditor, TextUnit
from srcmtm.markup.spans import UNPARSED
from srcmtm.markup.tags import find_markup
from srcmtm.text.languages import is_same_language

_TAG_NAME = re.compile(r"<([a-zA-Z][^\s/<>]*+)")
_ATTRIBUTE = re.compile(
    r"""[\s/]*+([^\s/>][^\s/>=]*+)(?:\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s>]*+)))?"""
)
_VISIBLE = re.compile(
    "alt|title|placeholder|label|abbr|summary|aria-(?:label|placeholder|valuetext|.*description)"
)
_VISIBLE_META = re.compile(r"description|(?:og|twitter):(?:title|description|image:alt)")
_OPTION_TEXT = re.compile(r"[^<]*+(?=</?(?:option|optgroup|select|datalist|hr)\b|\Z)", re.I)


class Attribute(NamedTuple):
    value: str
    start: int
    end: int


class StartTag(NamedTuple):
    name: str
    attributes: dict[str, Attribute]
    end: int
    """The offset after the last attribute."""

    def get_value(self, name: str) -> str:
        return self.attributes[name].value.lower() if name in self.attributes else ""


def iter_start_tags(page: str) -> Iterator[StartTag]:
    """Skips the tags inside comments, code and elements with `translate="no"`."""
    for start, end, kind in find_markup(page, is_html=True):
        if kind != UNPARSED and (name := _TAG_NAME.match(page, start, end)):
            attributes, offset = dict[str, Attribute](), name.end()
            while match := _ATTRIBUTE.match(page, offset, end):
                if (group := match.lastindex or 1) > 1:
                    attribute = Attribute(match[group], *match.span(group))
                    attributes.setdefault(match[1].lower(), attribute)
                offset = match.end()
            yield StartTag(name[1].lower(), attributes, offset)


class AttributeTranslator:
    """Translates attributes apart from their tags, which move with the words of a sentence."""

    def __init__(self, languages: Languages) -> None:
        self._languages = languages
        self.translations: dict[str, str] = {}

    def create_unit(self, line_number: int, text: str) -> TextUnit:
        return TextUnit(line_number, text, partial(self.translations.__setitem__, text))

    def iter_units(self, page: str, first_line_number: int = 1) -> Iterator[TextUnit]:
        editor = TextEditor(page)
        for tag in iter_start_tags(page) if "=" in page else ():
            for text, start, _ in _iter_visible(tag):
                yield self.create_unit(first_line_number - 1 + editor.get_line_number(start), text)

    def apply(self, page: str) -> str:
        """Returns `page` with the translations of its attributes, and with the target's `lang`."""
        editor, (source, target) = TextEditor(page), self._languages
        for tag in iter_start_tags(page) if "=" in page else ():
            for text, start, end in _iter_visible(tag):
                if (translation := self.translations.get(text, text)) != text:
                    quote = page[start - 1] if page[start - 1] in "\"'" else ""
                    translation = translation.replace(
                        quote or '"', "&#39;" if quote == "'" else "&quot;"
                    )
                    editor.replace(start, end, translation if quote else f'"{translation}"')
            for name in ("lang", "xml:lang"):
                if target and re.fullmatch(r"[\w-]+", value := tag.get_value(name)):
                    is_translated = is_same_language(value, source) and not _is_excluded(tag)
                    if is_translated or tag.name == "html":
                        editor.replace(*tag.attributes[name][1:], target)
        return editor.serialize()


def _iter_visible(tag: StartTag) -> Iterator[Attribute]:
    if tag.name in ("link", "script", "style") or _is_excluded(tag):
        return
    for name, attribute in tag.attributes.items():
        if name == "content":
            meta_name = tag.get_value("name") or tag.get_value("property")
            is_visible = tag.name == "meta" and bool(_VISIBLE_META.fullmatch(meta_name))
        elif name == "value":  # A form submits the value of a named submit button.
            types = (
                ("button", "reset") if "name" in tag.attributes else ("button", "reset", "submit")
            )
            is_visible = tag.name == "input" and tag.get_value("type") in types
        else:
            is_visible = bool(_VISIBLE.fullmatch(name))
        # A quote inside template code ends the value early: `alt="{% trans "A dog" %}"`.
        is_cut = re.search(r"(?:\{[{%]|<[%?])[^{}>]*\Z", attribute.value)
        if is_visible and not is_cut and LETTER.search(attribute.value):
            yield attribute


def _is_excluded(tag: StartTag) -> bool:
    return tag.get_value("translate") == "no" or "notranslate" in tag.get_value("class").split()


def add_option_values(page: str) -> str:
    """A form submits the text of an `<option>` that has no `value`, so that text must be kept."""
    editor = TextEditor(page)
    for tag in iter_start_tags(page) if re.search("<option", page, re.I) else ():
        if tag.name == "option" and "value" not in tag.attributes and not _is_excluded(tag):
            match = _OPTION_TEXT.match(page, page.find(">", tag.end) + 1)
            if match and LETTER.search(match[0]) and not re.search(r"\{[{%]", match[0]):
                value = re.sub("[ \t\n\f\r]+", " ", match[0]).strip(" ").replace('"', "&quot;")
                editor.replace(tag.end, tag.end, f' value="{value}"')
    return editor.serialize()


def read_html_structure(page: str) -> list[str]:
    """Returns the tags and comments of `page`, without the attributes that may be translated."""
    parser = _StructureParser()
    parser.feed(page)
    is_unfinished = parser.rawdata[1:2].isalpha() and parser.rawdata[0] == "<"
    return parser.items + ["an unfinished tag"] * is_unfinished


class _StructureParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.items: list[str] = []

    @override
    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = (
            f" {name}"
            if name in ("content", "value", "lang", "xml:lang") or _VISIBLE.fullmatch(name)
            else f' {name}="{value}"'
            for name, value in attrs
            if value is not None
        )
        self.items.append(f"<{tag}{''.join(attributes)}>")

    @override
    def handle_endtag(self, tag: str) -> None:
        self.items.append(f"</{tag}>")

    @override
    def handle_comment(self, data: str) -> None:
        self.items.append("a comment")
