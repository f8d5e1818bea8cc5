"""Markdown. pulldown-cmark gives the range of each run of text, and only those are rewritten."""

import html
import re
import sys
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, count, groupby
from typing import Any
from urllib.parse import unquote

import pyromark

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.validation import check_depth
from srcmtm.documents.attributes import AttributeTranslator, add_option_values, read_html_structure
from srcmtm.documents.document import (
    LETTER,
    Document,
    Languages,
    TextUnit,
    check_structure,
)
from srcmtm.documents.front_matter import FrontMatter
from srcmtm.documents.inline import split_at_tags
from srcmtm.documents.markdown_syntax import ATTRIBUTE_LIST, COMMAND, TEMPLATE, mask_syntax
from srcmtm.documents.markdown_writer import OPTIONS, InlineMarkup, MarkdownWriter
from srcmtm.markup.spans import UNPARSED
from srcmtm.markup.tags import find_markup
from srcmtm.text.encoding import decode_document

_EMPHASIS = {"Emphasis": "em", "Strong": "strong", "Strikethrough": "del"}
_INLINE = {
    *_EMPHASIS,
    *("Text", "Code", "InlineMath", "DisplayMath", "InlineHtml", "FootnoteReference"),
    *("Link", "Image", "SoftBreak", "HardBreak", "Template", "Command"),
}
_MAX_DEPTH = 100
_FILLER_KINDS = {TEMPLATE: "Template", COMMAND: "Command"}
_TEXT_CHUNK = re.compile(f"{TEMPLATE}+|{COMMAND}+|[^{TEMPLATE}{COMMAND}]+")
_STATEMENT = re.compile(r"\{%|<%(?![=-])|\{/\*|\{\{[-<%~ ]*(?:[#/^]|(?:if|else|end|range|with)\b)")
_SHORTCODE = re.compile(r"\{\{[<%] *(/?) *([\w-]+)")
_LINK_TITLE = re.compile(r"""(?<=\s")[^"\\]*+(?="\s*\)\Z)""")
_FRAGMENT = re.compile(r"""(?:\]\(|\]: *|href=["'])#([^\s"'<>()]+)""")
_EXPLICIT_ID = re.compile(r"""(?:\{:? *#|\b(?:id|name)=["'])([^\s"'<>}]+)""")
_ANCHOR = re.compile('<a id="[^"]*"></a>')
_INDENT = re.compile(rb"[ \t>]*")


@dataclass(slots=True)
class _AstNode:
    kind: str
    data: Any
    start: int
    end: int
    """Offsets in bytes."""
    children: Any = ()


@dataclass(slots=True)
class _Run:
    """A run of inline nodes or of HTML lines. It is converted again when its translation is set,
    since a large table has too many to keep their conversions."""

    source: _MarkdownSource
    nodes: tuple[_AstNode, ...]
    block_kind: str
    starts_line: bool = True
    anchor: str = ""

    def __call__(self, translation: str) -> None:
        self.source.write_run(self, translation)


def parse_markdown(document: str | bytes, languages: Languages) -> Document:
    page = decode_document(document).replace("\r", "\n")
    front_matter = FrontMatter(page, languages)
    head = front_matter.editor.text
    body = _MarkdownSource(page[len(head) :], head.count("\n") + 1, languages)

    def read_structure(text: str) -> list[str]:
        masked = mask_syntax(text[len(FrontMatter(text, languages).editor.text) :])
        page = _ANCHOR.sub("", pyromark.html(masked, options=OPTIONS))
        return [item for item in read_html_structure(page) if not item.startswith("<option")]

    units = front_matter.units + body.units
    return Document(
        units, "html", lambda: front_matter.editor.serialize() + body.serialize(), read_structure
    )


def _iter_blocks(masked: str, data: bytes) -> Iterator[tuple[list[_AstNode], _AstNode]]:
    """Yields each run of inline nodes or of HTML lines, with its block. `data` is not masked."""
    stack, text_end, masked_data = (
        [_AstNode("Document", None, 0, len(data), [])],
        0,
        masked.encode(),
    )
    for event, span in pyromark.events_with_range(masked, options=OPTIONS):
        (kind, payload), parent = _unpack_event(event), stack[-1]
        start, end, is_start = span["start"], span["end"], kind == "Start"
        if kind in ("Start", "End"):
            kind, payload = _unpack_event(payload)
            if kind not in _INLINE and parent.children:
                yield parent.children, parent
                parent.children = []
            if not is_start:
                stack.pop()
                continue
        if kind == "Text":
            if parent.kind not in ("CodeBlock", "HtmlBlock"):
                is_literal = payload.encode() == masked_data[start:end]
                nodes = (
                    list(_split_text(payload, start, data))
                    if is_literal
                    else [_AstNode(kind, payload, start, end)]
                )
                # The range of an escaped character excludes the backslash.
                nodes[0].start -= start > text_end and data[start - 1] == ord("\\")
                _append_nodes(parent.children, nodes, data)
            text_end = end
            continue
        node = _AstNode(kind, payload, start, end, [] if is_start else ())
        if kind in _INLINE or kind == "Html":
            parent.children.append(node)
        elif kind == "Rule" and parent.children:
            yield parent.children, parent
            parent.children = []
        if is_start:
            check_depth(len(stack), _MAX_DEPTH)
            stack.append(node)
            if _is_shortcut_link(node):
                node.end += 2 * data.startswith(b"[]", end)  # The range excludes these.


def _split_text(masked: str, start: int, data: bytes) -> Iterator[_AstNode]:
    for chunk in _TEXT_CHUNK.findall(masked) or [""]:
        end = start + len(chunk.encode())
        yield _AstNode(_FILLER_KINDS.get(chunk[:1], "Text"), data[start:end].decode(), start, end)
        start = end


def _append_nodes(siblings: list[_AstNode], nodes: list[_AstNode], data: bytes) -> None:
    """An attribute list such as `{target="_blank"}` becomes part of the element before it."""
    is_element = siblings and siblings[-1].kind in ("Link", "Image", "Code", *_EMPHASIS)
    if is_element and nodes[0].kind == "Template" and re.match(ATTRIBUTE_LIST, nodes[0].data):
        siblings[-1].end = nodes.pop(0).end
    siblings += nodes


def _unpack_event(event: Any) -> tuple[str, Any]:
    return (event, None) if isinstance(event, str) else next(iter(event.items()))


def _split_at_commands(nodes: list[_AstNode]) -> Iterator[list[_AstNode]]:
    """Splits at each command, and around each line that has a command or only template code."""
    run, line = list[_AstNode](), list[_AstNode]()
    for node in (*nodes, None):
        if node and node.kind not in ("SoftBreak", "HardBreak"):
            line.append(node)
            continue
        kinds = {item.kind for item in line if item.kind != "Text" or item.data.strip()}
        if "Command" in kinds or kinds == {"Template"}:
            yield run[:-1]
            groups = groupby(line, lambda item: item.kind == "Command")
            yield from (
                _strip_spaces(list(group)) for is_command, group in groups if not is_command
            )
            run = []
        else:
            run += filter(None, (*line, node))
        line = []
    yield run


def _strip_spaces(nodes: list[_AstNode]) -> list[_AstNode]:
    first, last = nodes[0], nodes[-1]
    if first.kind == "Text":
        first.start += len(first.data) - len(stripped := first.data.lstrip(" "))
        first.data = stripped
    if last.kind == "Text":
        last.end -= len(last.data) - len(stripped := last.data.rstrip(" "))
        last.data = stripped
    return nodes


def _has_words(nodes: Any) -> bool:
    return any(
        LETTER.search(node.data)
        if node.kind in ("Text", "Html", "InlineHtml")
        else _has_words(node.children)
        for node in nodes
    )


def _filter_translatable(runs: list[_Run]) -> Iterator[_Run]:
    """Drops the runs inside an element, such as `<div translate="no">`, that spans blocks."""
    groups = [
        list(group)
        for _, group in groupby(runs, lambda run: run.block_kind == "HtmlBlock" and id(run))
    ]
    texts = [
        "".join(line.data for line in run.nodes) if run.block_kind == "HtmlBlock" else "<p>a</p>"
        for run, *_ in groups
    ]
    ends, protected = list(accumulate(map(len, texts))), set[int]()
    for start, end, kind in find_markup("".join(texts), is_html=True):
        first, last = bisect_left(ends, start + 1), bisect_left(ends, end)
        if last > first and kind != UNPARSED:  # The translator reports that in its own block.
            protected.update(range(first, last + 1))
    return (run for index, group in enumerate(groups) if index not in protected for run in group)


def _normalize_slug(text: str) -> str:
    """Renderers differ in the accents and the punctuation that a heading's anchor keeps."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).lower()))


def _get_plain_text(nodes: Any) -> str:
    return "".join(
        node.data if node.kind in ("Text", "Code") else _get_plain_text(node.children)
        for node in nodes
    )


def _is_shortcut_link(node: _AstNode) -> bool:
    """True for `[text]` and `[text][]`, whose text is also their label."""
    return node.kind in ("Link", "Image") and node.data["link_type"] in ("Shortcut", "Collapsed")


class _MarkdownSource:
    def __init__(self, text: str, first_line_number: int, languages: Languages) -> None:
        self.data, masked = text.encode(), mask_syntax(text)
        self.units: list[TextUnit] = []
        self.attributes = AttributeTranslator(languages)
        """Also holds the translations of link titles and image descriptions."""
        self.paired_shortcodes = {name for slash, name in _SHORTCODE.findall(text) if slash}
        self.writer = MarkdownWriter(
            pyromark.Markdown(options=OPTIONS).reference_definitions(masked)
        )
        self._edits: list[tuple[int, int, str]] = []
        line_number, offset = first_line_number, 0
        for run in _filter_translatable(list(self._iter_runs(text, masked))):
            line_number += self.data.count(b"\n", offset, offset := run.nodes[0].start)
            if run.block_kind == "HtmlBlock":
                content = self._get_html(run)
                self.units += self.attributes.iter_units(content, line_number)
            else:
                inline = _InlineRun(self, run.nodes, run.starts_line)
                self.units += (
                    self.attributes.create_unit(line_number, text) for text in inline.titles
                )
                content = inline.text
            self.units.append(TextUnit(line_number, content, run))

    def get_text(self, start: int, end: int) -> str:
        return self.data[start:end].decode()

    def get_indent(self, node: _AstNode) -> str:
        """Returns the prefix that keeps the next line in its quote or list, such as `> `."""
        return _INDENT.match(self.data, node.end)[0].decode()  # type: ignore[index]

    def serialize(self) -> str:
        chunks, offset = list[str](), 0
        for start, end, replacement in self._edits:
            chunks += self.get_text(offset, start), replacement
            offset = end
        return "".join(chunks) + self.get_text(offset, len(self.data))

    def write_run(self, run: _Run, translation: str) -> None:
        start, end = run.nodes[0].start, run.nodes[-1].end
        if run.block_kind == "HtmlBlock":
            check_structure(self._get_html(run), translation, read_html_structure)
            translation = self.attributes.apply(translation)
            blocks = [block.kind for _, block in _iter_blocks(translation, translation.encode())]
            if blocks != ["HtmlBlock"] and translation != self._get_html(run):
                raise SrcmtmError("the translation would no longer be a block of HTML")
            indent = self.get_text(run.nodes[0].end, run.nodes[1].start) if run.nodes[1:] else ""
            if translation != "".join(self.get_text(line.start, line.end) for line in run.nodes):
                self._edits.append((start, end, re.sub("\n(?!\\Z)", f"\n{indent}", translation)))
        elif markdown := _InlineRun(self, run.nodes, run.starts_line).to_markdown(translation):
            self._edits.append((start, end, run.anchor + markdown))

    def _get_html(self, run: _Run) -> str:
        return add_option_values("".join(self.get_text(line.start, line.end) for line in run.nodes))

    def _iter_runs(self, text: str, masked: str) -> Iterator[_Run]:
        """A heading that the page links to gets an anchor with the id from before translation."""
        ids, slug_counts = {*_EXPLICIT_ID.findall(text)}, Counter[str]()
        fragments: dict[str, list[str]] = {}
        for fragment in sorted({*map(unquote, _FRAGMENT.findall(text))} - ids):
            fragments.setdefault(_normalize_slug(fragment), []).append(html.escape(fragment))
        for nodes, block in _iter_blocks(masked, self.data):
            anchor = ""
            if block.kind == "Heading":
                slug = _normalize_slug(_get_plain_text(nodes))
                names = fragments.pop(f"{slug}{slug_counts[slug] or ''}", ())
                anchor = "".join(f'<a id="{name}"></a>' for name in names)
                slug_counts[slug] += 1
            is_inner = block.kind == "TableCell" or (
                block.kind == "Heading" and block.start < nodes[0].start
            )
            for run in [nodes] if block.kind == "HtmlBlock" else _split_at_commands(nodes):
                if _has_words(run) or (run and block.kind == "HtmlBlock"):
                    yield _Run(self, tuple(run), sys.intern(block.kind), not is_inner, anchor)
                    anchor = ""


class _InlineRun:
    """Converts inline nodes to an HTML fragment with numbered tags, and a translation back."""

    def __init__(self, source: _MarkdownSource, nodes: Any, starts_line: bool) -> None:
        self._source, self._starts_line, self._tag_ids = source, starts_line, count()
        self._markup: dict[str, InlineMarkup] = {}
        self._unescaped: set[str] = set()
        self._indents: list[str] = []
        self._shortcut_links: list[tuple[str, str, InlineMarkup]] = []
        """For each link whose text is its label: (tagged text, closing tag, original ending)."""
        self._has_changed_markup = False
        self.titles: list[str] = []
        """The texts inside the markup. They are no part of the sentence, so each is a unit."""
        self.text = "".join(self._iter_tagged(nodes))

    def to_markdown(self, translation: str) -> str:
        """Returns "" if nothing changes."""
        if translation == self.text and not self._has_changed_markup:
            return ""
        chunks = split_at_tags(translation, self.text, self._markup)
        ends = dict(zip(chunks, accumulate(map(len, chunks)), strict=True))
        for tagged, tag, ending in self._shortcut_links:
            if translation.endswith(tagged, 0, ends[tag]):
                self._markup[tag] = ending
        indent = self._indents[0] if self._indents else ""
        texts, markup = map(html.unescape, chunks[::2]), map(self._markup.__getitem__, chunks[1::2])
        return self._source.writer.write(
            list(texts), list(markup), self._unescaped, indent, self._starts_line
        )

    def _iter_tagged(self, nodes: list[_AstNode]) -> Iterator[str]:
        for node in nodes:
            raw, tag_id = self._source.get_text(node.start, node.end), next(self._tag_ids)
            if node.kind == "Text":
                if raw.endswith(node.data):
                    self._unescaped |= {*node.data[raw != node.data :]}
                yield html.escape(node.data, quote=False)
            elif node.kind == "SoftBreak":
                self._indents.append(self._source.get_indent(node))
                yield "\n"
            elif node.kind == "HardBreak":
                indent = self._source.get_indent(node)
                yield self._add_tag(f'<br id="{tag_id}">', raw + indent)
            elif node.kind == "Template" and self._is_statement(raw):
                yield self._add_tag(f'<br id="{tag_id}">', raw)
            elif node.kind == "InlineHtml":
                self.titles += (unit.text for unit in self._source.attributes.iter_units(raw))
                translation = self._source.attributes.apply(raw)
                self._has_changed_markup |= translation != raw
                is_masked = TEMPLATE in node.data or COMMAND in node.data
                yield self._add_tag(
                    re.sub(f"[{TEMPLATE}{COMMAND}]+", f"x{tag_id}", node.data)
                    if is_masked
                    else node.data,
                    translation,
                )
            elif node.kind == "FootnoteReference":  # Unlike code, it represents no word.
                yield self._add_tag(f"<{tag_id}>", raw) + self._add_tag(f"</{tag_id}>", "")
            elif not node.children or raw.startswith("<"):
                yield self._add_tag(f'<img id="{tag_id}">', raw)
            elif node.kind == "Image":
                yield self._add_tag(f'<img id="{tag_id}">', self._translate_image(node))
            else:
                opening, closing = self._get_delimiters(node)
                first = self._add_tag(f"<{tag_id}>", *opening)
                last = self._add_tag(f"</{tag_id}>", *closing)
                yield (tagged := "".join([first, *self._iter_tagged(node.children), last]))
                if _is_shortcut_link(node):
                    ending = self._source.get_text(node.children[-1].end, node.end)
                    self._shortcut_links.append((tagged, last, InlineMarkup(ending)))

    def _is_statement(self, code: str) -> bool:
        """A statement such as `{% if a %}` keeps its position, and an expression is a noun."""
        shortcode = _SHORTCODE.match(code)
        return bool(
            _STATEMENT.match(code) or (shortcode and shortcode[2] in self._source.paired_shortcodes)
        )

    def _add_tag(self, tag: str, text: str, html_tag: str = "") -> str:
        self._markup[tag] = InlineMarkup(text, html_tag)
        return tag

    def _get_delimiters(self, node: _AstNode) -> tuple[InlineMarkup, InlineMarkup]:
        opening = self._source.get_text(node.start, node.children[0].start)
        closing = self._source.get_text(node.children[-1].end, node.end)
        suffix = match[0] if (match := re.search(rf"{ATTRIBUTE_LIST}\Z", closing)) else ""
        if name := _EMPHASIS.get(node.kind):
            return InlineMarkup(opening, f"<{name}>"), InlineMarkup(
                opening + suffix, f"</{name}>{suffix}"
            )
        closing = closing.removesuffix(suffix)
        if _is_shortcut_link(node):
            closing = f"][{node.data['id']}]"
        elif node.data["title"] and (match := _LINK_TITLE.search(closing)):
            title = self._translate_title(match[0]).replace('"', "&quot;").replace("\\", "&#92;")
            closing = closing[: match.start()] + title + closing[match.end() :]
        return InlineMarkup(opening), InlineMarkup(closing + suffix)

    def _translate_title(self, title: str) -> str:
        self.titles.append(title)
        translation = self._source.attributes.translations.get(title, title)
        self._has_changed_markup |= translation != title
        return translation

    def _translate_image(self, image: _AstNode) -> str:
        run = _InlineRun(self._source, image.children, starts_line=False)
        self.titles += run.titles
        description = run.to_markdown(self._translate_title(run.text))
        self._has_changed_markup |= bool(description)
        opening, closing = self._get_delimiters(image)
        start, end = image.children[0].start, image.children[-1].end
        if not description and _is_shortcut_link(image):
            return self._source.get_text(image.start, image.end)
        return opening.text + (description or self._source.get_text(start, end)) + closing.text
