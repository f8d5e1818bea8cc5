"""Reading a glossary from a termbase in TBX, version 2 or 3."""

import logging
import re
from collections import defaultdict
from pathlib import Path

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.tmx import choose_languages, find_tag, normalize_tag
from srcmtm.data.xml import XML_LANG, Element, extract_text, parse_xml
from srcmtm.text.languages import Languages
from srcmtm.text.lines import normalize_line, read_file
from srcmtm.text.tables import Table, TablePair

_STATUS_TYPES = "administrativeStatus", "normativeAuthorization", "usageStatus"
_FORBIDDEN = re.compile("deprecated|superseded|notRecommended|obsolete|forbidden", re.IGNORECASE)


def read_tbx(path: Path, languages: Languages) -> Table:
    """Each source term of a concept gets the preferred target term, or else the first allowed."""
    content = read_file(path)
    try:
        root = parse_xml(content)
    except SrcmtmError as error:
        raise SrcmtmError(f"{path}: {error}") from None
    concepts = [
        {normalize_tag(s.get(XML_LANG, "")): s for s in entry.iter("{*}langSet", "{*}langSec")}
        for entry in root.iter("{*}termEntry", "{*}conceptEntry")
    ]
    if not (tags := list(dict.fromkeys(tag for concept in concepts for tag in concept))):
        raise SrcmtmError(f"{path} has no terms")
    languages = choose_languages(path, languages, tags, normalize_tag(root.get(XML_LANG, "")))
    pairs = defaultdict[str, dict[str, TablePair]](dict)
    for concept in concepts:
        sources, targets = (
            _list_terms(concept.get(find_tag(path, concept, language, flag) or ""))
            for language, flag in zip(languages, ("--src-lang", "--tgt-lang"), strict=True)
        )
        allowed = [term for term in targets if not _FORBIDDEN.search(term[1])]
        if best := max(allowed, key=lambda term: "preferred" in term[1], default=None):
            for term, _, line_number in sources:
                pairs[term][best[0]] = TablePair(line_number, term, best[0])
    if not pairs:
        raise SrcmtmError(f"{path} has {', '.join(tags)}, but no term in {' and '.join(languages)}")
    if homonyms := [term for term, translations in pairs.items() if len(translations) > 1]:
        logging.getLogger("srcmtm").warning(
            f"{path}: skipped {len(homonyms):,} ambiguous terms, such as {homonyms[0]!r}"
        )
    unique = (pair for row in pairs.values() if len(row) == 1 for pair in row.values())
    return Table(languages, True, unique)


def _list_terms(section: Element | None) -> list[tuple[str, str, int]]:
    """Returns the text, the status and the line number of each term of one language."""
    terms = []
    for term in () if section is None else section.iter("{*}term"):
        notes = term.getparent().iter(tag="{*}*")
        status = " ".join(
            note.text or ""
            for note in notes
            if note.get("type", "").endswith(_STATUS_TYPES) or note.tag.endswith(_STATUS_TYPES)
        )
        if text := normalize_line(extract_text(term)):
            terms.append((text, status, term.sourceline))
    return terms
