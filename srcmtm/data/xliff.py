"""Parsing XLIFF 1.2 and 2.x, and reading its approved translations."""

from collections.abc import Iterator

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.xml import Element, extract_text, get_name, parse_xml
from srcmtm.text.languages import Languages

_APPROVED_STATES = ("final", "signed-off", "reviewed")
_UNAPPROVED_MARKS = ("mt", "needs-", "fuzzy", "rejected", "too-long")
"""Parts of a state qualifier, such as `mt-suggestion`, or of a `subState`."""


def parse_root(document: str | bytes) -> tuple[Element, bool]:
    """Also returns whether the version is 2."""
    root = parse_xml(document)
    if get_name(root) != "xliff":
        raise SrcmtmError(f"not XLIFF: the root element is <{get_name(root)}>")
    return root, root.get("version", "").startswith("2") or ":document:2." in root.tag


def read_xliff(content: bytes) -> Iterator[tuple[Languages, list[tuple[str, str]]]]:
    """Yields the declared languages and the approved pairs of each <file>."""
    root, is_version_2 = parse_root(content)
    for file in root.iterfind("{*}file"):
        source = file.get("source-language") or root.get("srcLang", "")
        target = file.get("target-language") or root.get("trgLang", "")
        segments = (_iter_v2_segments if is_version_2 else _iter_v1_segments)(file)
        pairs = [(extract_text(first), extract_text(second)) for first, second in segments]
        yield (source, target), pairs


def _iter_v1_segments(file: Element) -> Iterator[tuple[Element, Element]]:
    for unit in file.iter("{*}trans-unit"):
        source, target = unit.find("{*}source"), unit.find("{*}target")
        if source is None or target is None or unit.get("approved") == "no":
            continue
        state = "final" if unit.get("approved") == "yes" else target.get("state")
        if not _is_approved(unit, state, target.get("state-qualifier", "")):
            continue
        sources, targets = find_sentences(unit.find("{*}seg-source")), find_sentences(target)
        if None in sources or sources.keys() != targets.keys():
            sources, targets = {None: source}, {None: target}
        for definition in unit.iterfind("{*}seg-defs/*"):  # Trados has a state for each sentence.
            if definition.get("conf", "Draft").startswith(("Draft", "Rejected")):
                sources.pop(definition.get("id"), None)
        yield from ((sentence, targets[key]) for key, sentence in sources.items())


def _iter_v2_segments(file: Element) -> Iterator[tuple[Element, Element]]:
    for segment in file.iterfind(".//{*}unit/{*}segment"):
        source, target = segment.find("{*}source"), segment.find("{*}target")
        is_approved = _is_approved(segment, segment.get("state"), segment.get("subState", ""))
        if is_approved and source is not None and target is not None:
            yield source, target


def _is_approved(element: Element, state: str | None, qualifier: str) -> bool:
    """Many tools write no state, or stop at `translated`."""
    qualifier = qualifier.rpartition(":")[2]
    is_translated = state in (None, "translated") and not any(
        mark in qualifier for mark in _UNAPPROVED_MARKS
    )
    is_approved = is_translated or state in _APPROVED_STATES
    return is_approved and get_inherited(element, "translate") != "no"


def find_sentences(element: Element) -> dict[str | None, Element]:
    """Returns the <mrk mtype="seg"> descendants by id, or else {None: element}."""
    marks = [] if element is None else element.iterfind(".//{*}mrk[@mtype='seg']")
    return {mark.get("mid"): mark for mark in marks} or {None: element}


def get_inherited(element: Element, attribute: str) -> str:
    values = (node.get(attribute) for node in (element, *element.iterancestors()))
    return next(filter(None, values), "")
