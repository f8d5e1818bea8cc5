"""gettext catalogs. polib parses them, and only the lines of new translations are rewritten."""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import polib

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.po import decode_catalog, parse_catalog, split_domains
from srcmtm.documents.directives import Directives
from srcmtm.documents.document import Document, Languages, TextUnit
from srcmtm.text.encoding import is_utf_8
from srcmtm.text.mnemonics import add_mnemonic, detect_marker, remove_mnemonic
from srcmtm.text.plurals import PluralForms, get_plural_rule
from srcmtm.translation.requests import Request
lazy from srcmtm.documents.report import Assessment

_MSGSTR = re.compile(r'(^[ \t]*+msgstr.*(?:\n\s*+(?:msgstr|").*)*+)', re.M)
_HEADER = re.compile(r'(?:\s*+#.*+)*+\s*+msgid(?:\s*+"")++\s*+')
_FLAGS = re.compile(r"^[ \t]*+#,(.*)", re.M)
_AFTER_FLAGS = re.compile(r"^(?=[ \t]*+(?:#\||msg))", re.M)
_UP_TO_OBSOLETE = re.compile(r"(?:(?s:.*)^[ \t]*+#~.*\n)?", re.M)
_NOTE = re.compile(r"^# srcmtm: .*\n", re.M)
_PREVIOUS = re.compile(r"^[ \t]*+#\|(.*\n)", re.M)


class _Entry:
    """The raw text of an entry: the lines `before` its msgstr, and its `msgstr` lines."""

    def __init__(self, before: str, msgstr: str, line_number: int) -> None:
        end = _UP_TO_OBSOLETE.match(before).end()  # type: ignore[union-attr]
        self._obsolete, self._head = before[:end], before[end:]
        self.msgstr, self.line_number = msgstr, line_number
        self.is_header = bool(_HEADER.fullmatch(self._head))
        self.flags = [
            flag.strip() for flags in _FLAGS.findall(self._head) for flag in flags.split(",")
        ]

    def mark_fuzzy(self) -> None:
        if not self.flags:
            self._head = _AFTER_FLAGS.sub("#, fuzzy\n", self._head, count=1)
        elif "fuzzy" not in self.flags:
            self._head = _FLAGS.sub(r"#, fuzzy,\1", self._head)

    def set_note(self, checksum: str, fields: str = "") -> None:
        """msgmerge keeps a translator comment, also where it changes the msgid."""
        head = _PREVIOUS.sub("", _NOTE.sub("", self._head)) if "fuzzy" in self.flags else self._head
        body = _NOTE.sub("", head).lstrip()
        indent = head[: len(head) - len(head.lstrip())]
        self._head = f"{indent}# srcmtm: {fields}{' ' * bool(fields)}{checksum}\n{body}"

    def is_stale(self, checksum: str) -> bool:
        """Whether it is fuzzy, and not srcmtm's translation of the source with `checksum`."""
        return "fuzzy" in self.flags and checksum not in "".join(_NOTE.findall(self._head))

    def read_previous_sources(self) -> list[str]:
        """The msgid and the msgid_plural that `msgmerge --previous` records."""
        if lines := "".join(_PREVIOUS.findall(self._head)):
            msgstr = 'msgstr[0] ""' if re.search(r"^\s*msgid_plural", lines, re.M) else 'msgstr ""'
            with suppress(SrcmtmError, ValueError):
                (parsed,) = parse_catalog(lines + msgstr, 1)
                return [parsed.msgid, parsed.msgid_plural or parsed.msgid]
        return ["", ""]

    def __str__(self) -> str:
        return self._obsolete + self._head + self.msgstr


class _PendingMessage:
    """An entry that lacks a translation, or one of its plural forms, or is stale."""

    def __init__(self, entry: _Entry, parsed: Any, forms: PluralForms | None, marker: str) -> None:
        self._entry, self._parsed, self._forms, self._marker = entry, parsed, forms, marker
        texts = [parsed.msgid, parsed.msgid_plural] if forms else [parsed.msgid]
        self._sources = [Directives(text, entry.flags) for text in texts]
        self._translations: dict[int, str] = {}
        self._assessments: list[Assessment] = []
        self._checksum = f"source={zlib.crc32(ascii(texts).encode()):08x}"
        self._is_stale = entry.is_stale(self._checksum)

    def iter_units(self) -> Iterator[TextUnit]:
        """Yields none if the entry is up to date."""
        parsed, form_count = self._parsed, self._forms.count if self._forms else 0
        existing = [parsed.msgstr_plural.get(n, "") for n in range(form_count)] or [parsed.msgstr]
        if all(existing) and not self._is_stale:
            return
        previous = self._entry.read_previous_sources()
        for index, source in enumerate(self._sources):
            texts = source.masked, source.mask(existing[:2][-index]), source.mask(previous[index])
            text, draft, draft_source = (remove_mnemonic(text, self._marker) for text in texts)
            request = Request(text, draft=draft, draft_source=draft_source or None)
            yield TextUnit(
                self._entry.line_number,
                text,
                partial(self._set_translation, index),
                request if self._is_stale and draft else None,
                self._annotate,
            )

    def _annotate(self, assessment: Assessment) -> None:
        """Of a singular and a plural, the note describes the worse."""
        self._assessments.append(assessment)
        if len(self._assessments) == len(self._sources):
            worst = min(self._assessments, key=lambda item: item.score or 0)
            self._entry.set_note(self._checksum, worst.format_note())

    def _set_translation(self, index: int, translation: str) -> None:
        source = self._sources[index]
        translation = add_mnemonic(translation, source.masked, self._marker)
        self._translations[index] = source.restore(translation)
        if len(self._translations) < len(self._sources):
            return
        self._entry.mark_fuzzy()
        self._entry.set_note(self._checksum)
        if not self._forms:
            self._entry.msgstr = _format_field("msgstr", self._translations[0])
            return
        singular = self._forms.find_singular_form(*(source.directives for source in self._sources))
        forms = {n: self._translations[int(n != singular)] for n in range(self._forms.count)}
        if not self._is_stale:
            forms |= {n: text for n, text in self._parsed.msgstr_plural.items() if text}
        fields = (_format_field(f"msgstr[{n}]", text) for n, text in forms.items())
        self._entry.msgstr = "\n".join(fields)


def parse_po(document: str | bytes, languages: Languages) -> Document:
    text = decode_catalog(document)
    chunks, units, line_number = list[_Entry | str](), list[TextUnit](), 1
    for index, section in enumerate(sections := split_domains(text)):
        if index % 2 or (len(sections) > 1 and not _MSGSTR.search(section)):
            chunks.append(section)
        else:
            chunks += _parse_domain(section, line_number, languages, units)
        line_number += section.count("\n")
    return Document(units, "text", lambda: "".join(map(str, chunks)), _read_structure)


def _read_structure(text: str) -> Iterator[str]:
    for section in split_domains(text)[::2]:
        yield from (f"the msgid {entry.msgid!r}" for entry in parse_catalog(section, 1))


def _parse_domain(
    text: str, line: int, languages: Languages, units: list[TextUnit]
) -> list[_Entry | str]:
    """Returns the chunks of `text`, which starts at `line`, and appends to `units`."""
    catalog = parse_catalog(text, line)
    *chunks, trailer = _MSGSTR.split(text)
    entries = []
    for before, msgstr in zip(chunks[::2], chunks[1::2], strict=True):
        entries.append(_Entry(before, msgstr, line := line + before.count("\n")))
        line += msgstr.count("\n")
    messages = [entry for entry in entries if not entry.is_header]
    if len(messages) != len(catalog):
        raise SrcmtmError("not a gettext catalogue: each msgid needs one msgstr")

    has_plurals = any(parsed.msgid_plural for parsed in catalog)
    header = _complete_header(catalog.metadata, languages, has_plurals)
    if len(messages) == len(entries):
        entries.insert(0, _Entry('msgid ""\n', "", 1))
    if header != catalog.metadata:
        entry = next(entry for entry in entries if entry.is_header)
        fields = "".join(f"{name}: {value}\n" for name, value in header.items())
        entry.msgstr = _format_field("msgstr", fields) + ("" if entry.msgstr else "\n\n")

    forms = PluralForms(header["Plural-Forms"]) if has_plurals else None
    marker = detect_marker(parsed.msgid for parsed in catalog)
    for entry, parsed in zip(messages, catalog, strict=True):
        if parsed.msgid or parsed.msgid_plural:
            entry_forms = forms if parsed.msgid_plural else None
            units += _PendingMessage(entry, parsed, entry_forms, marker).iter_units()
    return [*entries, trailer or "\n"]


def _complete_header(
    header: dict[str, str], languages: Languages, has_plurals: bool
) -> dict[str, str]:
    """Fills in the fields that a template leaves blank and that msgfmt requires."""
    header = dict(header)
    if not is_utf_8(header.get("Content-Type", "").rpartition("charset=")[2]):
        header["Content-Type"] = "text/plain; charset=UTF-8"
    languages.check_declared("source", header.get("X-Source-Language"), "X-Source-Language")
    languages.check_declared("target", header.get("Language"), "the header's Language")
    if languages.target and not header.get("Language"):
        header["Language"] = languages.target.replace("-", "_")
    if "INTEGER" in header.get("Plural-Forms", ""):
        del header["Plural-Forms"]
    if has_plurals and not header.get("Plural-Forms"):
        header["Plural-Forms"] = get_plural_rule(header.get("Language", ""))
    return header


def _format_field(keyword: str, text: str) -> str:
    """Formats `text` as gettext does, with one string per line."""
    lines = re.findall(".*\n|.+", text)
    strings = lines if len(lines) == 1 else ["", *lines]
    return f"{keyword} " + "\n".join(f'"{polib.escape(string)}"' for string in strings)
