"""Parsing a gettext catalog with polib, and reading its approved translations."""

import re
from collections.abc import Iterator
from typing import Any

import polib

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.encoding import decode_document
from srcmtm.text.languages import Languages
from srcmtm.text.mnemonics import detect_marker, remove_mnemonics
from srcmtm.text.plurals import PluralForms

_CHARSET = re.compile(rb"^(?!#).*?Content-Type:[^\n]{0,80}?charset=(?!CHARSET)([\w:.-]+)", re.M)
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_KEYWORD = r"msg(?:ctxt|id_plural|id|str\s*\[\s*\d\s*\]|str)"
_LINE = re.compile(rf"({_KEYWORD})?((?:\s*+{_STRING})*+)\s*+(?:#.*)?")
_SHARED_LINE = re.compile(rf"(#.*)|({_STRING})(?:([ \t]*+)(?=msg|domain))?|\".*")
_DOMAIN = re.compile(rf"(^[ \t]*+domain\s*+{_STRING}.*\n?)", re.M)
_RARE_ESCAPES = re.compile(r"((?:\\(?:a|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}))+)|\\.")
_RARE_LINE_ENDS = re.compile("[\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_FUZZY_FLAG = re.compile(r"#,.*\bfuzzy\b")
_DEFAULT_RULE = "nplurals=2; plural=n != 1;"


def read_po(content: bytes) -> Iterator[tuple[Languages, list[tuple[str, str]]]]:
    """Yields the declared languages and the pairs of each domain. Fuzzy entries are skipped."""
    line_number = 1
    for index, section in enumerate(split_domains(decode_catalog(content))):
        if index % 2 == 0:
            header = (catalog := parse_catalog(section, line_number)).metadata
            languages = header.get("X-Source-Language", ""), header.get("Language", "")
            marker = detect_marker(entry.msgid for entry in catalog)
            yield languages, [remove_mnemonics(*pair, marker) for pair in _iter_pairs(catalog)]
        line_number += section.count("\n")


def _iter_pairs(catalog: Any) -> Iterator[tuple[str, str]]:
    rule = catalog.metadata.get("Plural-Forms", "")
    is_used = any(entry.msgid_plural for entry in catalog) and "INTEGER" not in rule
    forms = PluralForms(rule if rule and is_used else _DEFAULT_RULE)
    for entry in catalog:
        if entry.fuzzy:
            continue
        if not entry.msgid_plural:
            yield entry.msgid, entry.msgstr
            continue
        if forms.singular_form != forms.plural_form:  # A language's only form is its plural.
            yield entry.msgid, entry.msgstr_plural.get(forms.singular_form, "")
        yield entry.msgid_plural, entry.msgstr_plural.get(forms.plural_form, "")


def decode_catalog(document: str | bytes) -> str:
    declared = _CHARSET.search(document) if isinstance(document, bytes) else None
    return decode_document(document, declared[1].decode() if declared else "utf-8")


def split_domains(text: str) -> list[str]:
    """Returns messages and `domain` lines alternately, with each keyword at the start of a line."""
    return _DOMAIN.split(
        _SHARED_LINE.sub(lambda match: match[0] if match[3] is None else f"{match[2]}\n", text)
    )


def parse_catalog(text: str, first_line_number: int) -> Any:
    """polib gets only strings and `fuzzy`, since it misparses comments, escapes and line ends."""
    lines, is_fuzzy = list[str](), False
    for line_number, line in enumerate(map(str.strip, text.split("\n")), first_line_number):
        if not line or line.startswith("#"):
            lines.append("")
            # The flags before an obsolete entry are that entry's.
            is_fuzzy = not line.startswith("#~") and (is_fuzzy or bool(_FUZZY_FLAG.match(line)))
        elif match := _LINE.fullmatch(line):
            strings = (string[1:-1] for string in re.findall(_STRING, match[2]))
            string = "".join(_RARE_ESCAPES.sub(_normalize_escape, string) for string in strings)
            keyword = re.sub(r"\s", "", match[1] or "")
            if is_fuzzy and keyword in ("msgctxt", "msgid"):
                lines[-1] = "#, fuzzy"
            is_fuzzy = False
            lines.append(f'{keyword} "{_RARE_LINE_ENDS.sub(" ", string)}"')
        else:
            raise SrcmtmError(f"not a gettext catalogue: syntax error (line {line_number})")
    try:
        # The last LF also keeps polib from treating the text as a file name.
        return polib.pofile("\n".join([*lines, ""]), encoding="utf-8")
    except OSError as error:
        line_number = first_line_number - 1 + int(re.findall(r"\d+", f"1 {error}")[-1])
        raise SrcmtmError(f"not a gettext catalogue: syntax error (line {line_number})") from None


def _normalize_escape(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    data = match[1].encode().decode("unicode_escape").encode("latin-1")
    return polib.escape(data.decode(errors="replace"))
