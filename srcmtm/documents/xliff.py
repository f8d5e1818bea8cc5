"""XLIFF 1.2 and 2.x, read and written by lxml."""

import copy
import logging
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from lxml import etree

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.xliff import find_sentences, get_inherited, parse_root
from srcmtm.data.xml import CONTAINERS, Element, get_name, parse_xml
from srcmtm.documents.document import LETTER, Document, Languages, TextUnit
from srcmtm.documents.inline import iter_tag_ids, split_at_tags
lazy from srcmtm.documents.report import Assessment

_CLOSING_NAMES = {"bpt": "ept", "bx": "ex", "sc": "ec", "sm": "em"}
_UNTRANSLATED = ("new", "needs-translation", "initial")
_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
_NOT_XML = re.compile("[\0-\b\v\f\x0e-\x1f\ufffe\uffff]")
_ANGULAR_CODE = re.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")
_VARIABLE = re.compile(r"\{|%|\$|INTERPOLATION|\b(?:PH|ICU)(?:_\d+)?\b")
_SIZE_RESTRICTION = "{urn:oasis:names:tc:xliff:sizerestriction:2.0}sizeRestriction"
_QUALIFIER_BY_ORIGIN = {"memory": "exact-match", "draft": "fuzzy-match", "model": "mt-suggestion"}
_log = logging.getLogger("srcmtm")

type _ProtectedTexts = set[tuple[Element, str]]
"""Pairs of an element and "text" or "tail"."""


def parse_xliff(document: str | bytes, languages: Languages) -> Document:
    root, is_version_2 = parse_root(document)
    units = list((_find_v2_units if is_version_2 else _find_v1_units)(root, languages))
    tree = root.getroottree()
    return Document(
        units,
        "text",
        lambda: f"{_DECLARATION}{etree.tostring(tree, encoding='unicode')}\n",
        _read_structure,
    )


def _read_structure(text: str) -> Iterator[str]:
    sources = parse_xml(text).iter("{*}source", "{*}seg-source")
    return (f"the source {_get_text(source)!r}" for source in sources)


def _find_v1_units(root: Element, languages: Languages) -> Iterator[TextUnit]:
    for file in root.iterfind("{*}file"):
        _declare_languages(file, "source-language", "target-language", languages)
    for unit in root.iter("{*}trans-unit"):
        source, target = unit.find("{*}seg-source"), unit.find("{*}target")
        source = unit.find("{*}source") if source is None else source
        if source is None or unit.get("approved") == "yes" or _is_locked(unit):
            continue
        sentences, existing = find_sentences(source), find_sentences(target)
        if existing.keys() != sentences.keys():
            existing = dict.fromkeys(sentences, target)
        state = None if target is None else target.get("state")
        get_targets = cache(partial(_prepare_v1_targets, source))
        protected = _find_protected_texts(unit, [source])
        locked = {seg.get("id") for seg in unit.iterfind("{*}seg-defs/*") if _is_locked(seg)}
        for key, sentence in sentences.items():
            if key not in locked and _is_untranslated(sentence, existing[key], state):
                yield from _create_units(
                    sentence, protected, lambda get=get_targets, key=key: get()[key]
                )


def _prepare_v1_targets(source: Element) -> dict[str | None, Element]:
    target = _ensure_target(source)
    if find_sentences(target).keys() != find_sentences(source).keys():
        target.text, target[:] = source.text, list(map(copy.deepcopy, source))
    target.attrib.update({"state": "needs-review-translation", "state-qualifier": "mt-suggestion"})
    return find_sentences(target)


def _find_v2_units(root: Element, languages: Languages) -> Iterator[TextUnit]:
    _declare_languages(root, "srcLang", "trgLang", languages)
    root.set("trgLang", root.get("trgLang") or "und")  # A file with targets must have one.
    for unit in root.iter("{*}unit"):
        protected = _find_protected_texts(unit, unit.findall("*/{*}source"))
        for source in unit.iterfind("{*}segment/{*}source"):
            state, target = source.getparent().get("state"), source.getparent().find("{*}target")
            if state not in ("reviewed", "final") and _is_untranslated(source, target, state):
                yield from _create_units(source, protected, partial(_prepare_v2_target, source))


def _prepare_v2_target(source: Element) -> Element:
    source.getparent().attrib.update({"state": "translated", "subState": "srcmtm:needs-review"})
    return _ensure_target(source)


def _declare_languages(element: Element, source: str, target: str, languages: Languages) -> None:
    """`source` and `target` are the names of the attributes."""
    languages.check_declared("source", element.get(source), source)
    languages.check_declared("target", element.get(target), target)
    if languages.target and not element.get(target):
        element.set(target, languages.target)


def _is_locked(element: Element) -> bool:
    """Trados and memoQ lock a segment with attributes of their own."""
    names = (name for name, value in element.items() if value in ("true", "locked"))
    return any(name.rpartition("}")[2] == "locked" for name in names)


def _find_protected_texts(unit: Element, sources: list[Element]) -> _ProtectedTexts:
    """The innermost `translate` decides. The range from <sm> to <em> may cross segments."""
    scopes: dict[Any, bool] = {unit: get_inherited(unit, "translate") == "no"}
    protected: _ProtectedTexts = set()

    def visit_element(parent: Element) -> None:
        if next(reversed(scopes.values())):
            protected.add((parent, "text"))
        for child in parent:
            name = get_name(child)
            if name in ("sm", *CONTAINERS) and (child.get("translate") or _is_protected(child)):
                scopes[child.get("id", "") if name == "sm" else child] = _is_protected(child)
            if name in CONTAINERS:
                visit_element(child)
            scopes.pop(child.get("startRef") if name == "em" else child, None)
            if next(reversed(scopes.values())):
                protected.add((child, "tail"))

    for source in sources:
        visit_element(source)
    return protected


def _is_untranslated(source: Element, target: Element, state: str | None) -> bool:
    """Some tools fill a new target with a copy of its source."""
    text = _get_text(target).strip()
    if not text:
        has_codes = target is not None and any(child.get("mtype") != "seg" for child in target)
        return bool(_get_text(source).strip()) and not (has_codes and state not in _UNTRANSLATED)
    return state in _UNTRANSLATED and text == _get_text(source).strip()


def _ensure_target(source: Element) -> Element:
    target = source.getparent().find("{*}target")
    if target is None:
        target = source.makeelement(etree.QName(etree.QName(source).namespace, "target"))
        if space := source.get(name := "{http://www.w3.org/XML/1998/namespace}space"):
            target.set(name, space)
        previous = source.getprevious()
        indent = source.getparent().text if previous is None else previous.tail
        target.tail, source.tail = source.tail, indent
        source.addnext(target)
    return target


def _create_units(
    source: Element, protected: _ProtectedTexts, get_target: Callable[..., Element]
) -> Iterator[TextUnit]:
    """Yields one unit, or none if `source` is excluded from translation as a whole."""
    content = _InlineContent(source, protected)

    def set_translation(translation: str) -> None:
        built, target = content.build_target(_NOT_XML.sub("", translation)), get_target()
        target.text, target[:] = built.text, list(built)
        _mark_if_too_long(source, target)

    annotate = partial(_add_note, source)
    if content.has_words or not content.is_excluded:
        yield TextUnit(source.sourceline, content.text, set_translation, None, annotate)


def _add_note(source: Element, assessment: Assessment) -> None:
    """Adds a <note> to the unit of `source`, where the schema allows it."""
    unit = next(source.iterancestors("{*}trans-unit", "{*}unit"))
    namespace = etree.QName(unit).namespace
    note = unit.makeelement(etree.QName(namespace, "note"))
    if get_name(unit) == "unit":
        segment_id = source.getparent().get("id")
        if (notes := unit.find("{*}notes")) is None:
            notes = unit.makeelement(etree.QName(namespace, "notes"))
            names = "originalData", "segment", "ignorable"
            next(child for child in unit if get_name(child) in names).addprevious(notes)
            notes.tail = unit.text
        note.set("category", "srcmtm")
        notes.append(note)
    else:
        segment_id, target = source.get("mid"), unit.find("{*}target")
        if target.get("state-qualifier") == "mt-suggestion" and not segment_id:
            target.set("state-qualifier", _QUALIFIER_BY_ORIGIN[assessment.origin])
        note.set("from", "srcmtm")
        target.addnext(note)
        note.tail, target.tail = target.tail, unit.text
    note.text = f"segment={segment_id} " * bool(segment_id) + assessment.format_note()


def _mark_if_too_long(source: Element, target: Element) -> None:
    """A width in pixels, the default unit, is exceeded at least if the character count is."""
    names = ("maxwidth", "maxbytes", _SIZE_RESTRICTION)
    limits = [get_inherited(target, name).rpartition(",")[2] for name in names]
    if not any(limits):
        return
    target = next(target.iterancestors("{*}target"), target)
    text = "".join(
        text
        for text in target.xpath(".//text()")
        if text.is_tail or get_name(text.getparent()) in ("target", *CONTAINERS)
    )
    byte_count = len(text.encode())
    width = byte_count if get_inherited(target, "size-unit") == "byte" else len(text)
    for limit, size in zip(limits, (width, byte_count, width), strict=True):
        if re.fullmatch("[0-9]{1,9}", limit) and size > int(limit):
            if get_name(segment := target.getparent()) == "segment":
                segment.set("subState", "srcmtm:too-long")
            else:
                target.set("state-qualifier", "rejected-length")
            _log.warning(
                "line %s: the target's length is %d, over its limit of %s",
                source.sourceline,
                size,
                limit,
            )


class _InlineContent:
    """Converts a source to a text with numbered tags, and its translation to a target."""

    def __init__(self, source: Element, protected: _ProtectedTexts) -> None:
        self._protected, self._tag_ids = protected, iter_tag_ids(_get_text(source))
        self._nodes: dict[str, Element | str] = {}
        """For each tag, an element to copy or a literal text."""
        self._unpaired: dict[str, None] = {}
        """The tags that must keep their order, since one may open what another closes."""
        self.is_excluded, self.has_words = get_inherited(source, "translate") == "no", False
        self.text = self._convert_element(source)

    def build_target(self, translation: str) -> Element:
        chunks = split_at_tags(translation, self.text, self._nodes)
        parent = root = etree.Element("target")
        root.text, last, stack = chunks[0], None, list[tuple[str, Element]]()
        unpaired = iter(self._unpaired)
        for tag, text in zip(chunks[1::2], chunks[2::2], strict=True):
            node = self._nodes[next(unpaired) if tag in self._unpaired else tag]
            if tag.startswith("</"):
                if not stack or stack[-1][0] != tag.replace("/", ""):
                    raise SrcmtmError(
                        "the translation's inline markup is not nested as its source's"
                    )
                if (outer := stack.pop()[1]) is not parent:
                    parent, last = outer, parent
            elif tag[1:-1].isdigit():
                stack.append((tag, parent))
            if isinstance(node, str):
                text = node + text
            else:
                parent.append(last := copy.deepcopy(node))
                last.tail = None
                if get_name(last) in CONTAINERS:
                    last.text, last[:] = None, []
                    parent, last = last, None
            if last is None:
                parent.text = (parent.text or "") + text
            else:
                last.tail = (last.tail or "") + text
        return root

    def _convert_element(self, parent: Element) -> str:
        chunks, stack = [self._convert_text(parent, "text")], list[tuple[int, int, str, Any]]()
        for child in parent:
            name, tag_id = get_name(child), next(self._tag_ids)
            is_opening, key = _classify_code(child)
            opening, closing = f"<{tag_id}>", f"</{tag_id}>"
            if stack and not is_opening and key == stack[-1][3]:
                index, tag_id, tag, _ = stack.pop()
                self._unpaired.pop(tag, None)
                chunks[index], chunk = f"<{tag_id}>", f"</{tag_id}>"
                self._nodes |= {chunks[index]: self._nodes.pop(tag), chunk: child}
            elif name in CONTAINERS:
                self._nodes |= {opening: child, closing: ""}
                chunk = opening + self._convert_element(child) + closing
            else:
                if name in ("x", "ph", "cp") and not key:
                    is_variable = _VARIABLE.search(" ".join([*child.values(), child.text or ""]))
                    chunk = tag = f'<img id="{tag_id}">' if is_variable else f"<{tag_id}/>"
                else:  # It represents no word: a comment, or one end of a span.
                    is_variable, tag, chunk, self._nodes[closing] = (
                        None,
                        opening,
                        opening + closing,
                        "",
                    )
                self._nodes[tag] = child
                if not is_variable:
                    self._unpaired[tag] = None
                if is_opening:
                    stack.append((len(chunks), tag_id, tag, key))
            chunks += chunk, self._convert_text(child, "tail")
        return "".join(chunks)

    def _convert_text(self, element: Element, field: str) -> str:
        text = getattr(element, field) or ""
        if (element, field) not in self._protected:
            self.has_words |= bool(LETTER.search(text))
        elif words := text.strip():
            # A protected term is part of a sentence, but the rest of an excluded unit is not.
            tag = f'<{"br" if self.is_excluded else "img"} id="{next(self._tag_ids)}">'
            self._nodes[tag] = words
            return text.replace(words, tag)
        return text


def _classify_code(element: Element) -> tuple[bool, Any]:
    """Returns whether `element` opens a span, and a key that is equal for both ends, or None."""
    name = get_name(element)
    if name in ("x", "ph"):
        match = _ANGULAR_CODE.fullmatch(element.get("equiv") or element.get("id", ""))
        return (match[1] == "START", match[2]) if match else (False, None)
    if name not in (*_CLOSING_NAMES, *_CLOSING_NAMES.values()):
        return False, None
    span_id = element.get("startRef") or element.get("rid") or element.get("id")
    return name in _CLOSING_NAMES, (_CLOSING_NAMES.get(name, name), span_id)


def _is_protected(element: Element) -> bool:
    return element.get("translate") == "no" or element.get("mtype") == "protected"


def _get_text(element: Element) -> str:
    return "" if element is None else "".join(element.itertext(etree.Element))
