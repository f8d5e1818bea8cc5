"""What TMX, XLIFF and TBX share: parsing, and the text of a segment with inline codes."""

import re
from collections.abc import Iterator
from typing import Any

lazy from lxml import etree

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.validation import check_depth

type Element = Any
XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
CONTAINERS = ("hi", "g", "mrk", "pc")  # Other inline elements hold the original format's codes.
_FORMATTING_CODE = re.compile(r"\s*(?:$|<|\{?\\|&#?\w+;)")  # Empty, HTML, XML or RTF.
_CODE_MARKER = "\0"
_MAX_DEPTH = 256


def parse_xml(document: str | bytes) -> Element:
    encoding = "utf-8" if isinstance(document, str) else None
    # `huge_tree` admits the embedded original file, which may exceed libxml2's 10 MB per text.
    parser = etree.XMLParser(
        encoding=encoding, resolve_entities="internal", strip_cdata=False, huge_tree=True
    )
    data = document.encode(errors="surrogatepass") if isinstance(document, str) else document
    try:
        root, depth = etree.fromstring(data, parser), 0
    except etree.XMLSyntaxError as error:
        if "Excessive depth" in error.msg:
            check_depth(_MAX_DEPTH + 1, _MAX_DEPTH)
        raise SrcmtmError(f"not well-formed XML: {error.msg}") from None
    for event, _ in etree.iterwalk(root, events=("start", "end")):
        check_depth(depth := depth + (1 if event == "start" else -1), _MAX_DEPTH)
    return root


def get_name(element: Element) -> str:
    """Returns the local name, or "" for a comment, an entity or a processing instruction."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def extract_text(segment: Element, keep_placeholders: bool = True) -> str:
    """Formatting codes are removed, and a placeholder becomes its original text."""
    text, *rest = "".join(_iter_text(segment, keep_placeholders)).split(_CODE_MARKER)
    fragments = [text]
    for fragment in filter(None, rest):
        # A code such as <br/> may be the only separator of two words.
        fragments += " " * (fragments[-1][-1:].isalnum() and fragment[0].isalnum()), fragment
    return "".join(fragments)


def _iter_text(element: Element, keep_placeholders: bool) -> Iterator[str]:
    yield element.text or ""
    for child in element:
        if (name := get_name(child)) in CONTAINERS:
            yield from _iter_text(child, keep_placeholders)
        elif keep_placeholders and name in ("ph", "ut", "x") and (code := _read_placeholder(child)):
            yield code
        elif name in ("ph", "x"):
            yield _CODE_MARKER
        yield child.tail or ""


def _read_placeholder(element: Element) -> str:
    """Returns "" for formatting. XLIFF may have the code in an attribute, or in <originalData>."""
    if reference := element.get("dataRef"):
        path = "ancestor::*/*[local-name()='originalData']/*[@id=$id]"
        element = next(iter(element.xpath(path, id=reference)), element)
    code = element.text or element.get("equiv-text") or element.get("disp") or ""
    return "" if _FORMATTING_CODE.match(code) else "".join(element.itertext()) or code
