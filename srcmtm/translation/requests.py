"""Requests and their validation. This module imports no torch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import make_unknown_name_error
from srcmtm.markup.options import normalizes_whitespace
from srcmtm.text.lines import normalize_string

MAX_CONSTRAINTS = 256


@dataclass(frozen=True)
class Request:
    text: str
    partial: Sequence[str | None] | None = None
    """Fixed parts of the translation, in order, with None for each gap."""
    terms: Sequence[str] = ()
    """Each must appear in the translation."""
    id: str | int | None = None
    draft: str | None = None
    """An earlier translation for the model to review, in place of a close match from the memory."""
    draft_source: str | None = None
    """The text that `draft` translates, if it is known."""


_FIELD_NAMES = [field.name for field in fields(Request)]


def validate_request(request: str | Request, markup: str) -> Request:
    """Returns a request with normalized texts. A `partial` without any text becomes None."""
    if not isinstance(request, Request):
        return Request(_normalize_source(request, markup))
    partial = () if request.partial is None else request.partial
    terms = () if request.terms is None else request.terms
    if not isinstance(request.text, str):
        raise SrcmtmError("text must be a string")
    if not _is_list(partial, str | None):
        raise SrcmtmError("partial must be a list of strings, with null for each gap")
    if not _is_list(terms, str):
        raise SrcmtmError("terms must be a list of strings")
    if not _is_list([request.draft, request.draft_source], str | None):
        raise SrcmtmError("draft and draft_source must be strings")
    if len(partial) + len(terms) > MAX_CONSTRAINTS:
        raise SrcmtmError(f"partial and terms may have {MAX_CONSTRAINTS} entries in all")
    texts = [text and normalize_string(text) for text in partial]
    source = _normalize_source(request.text, markup)
    nonempty = [text for text in texts if text != ""] if any(texts) else None
    terms = [*filter(None, map(normalize_string, terms))]
    return replace(request, text=source, partial=nonempty, terms=terms)


def parse_request(line: str) -> tuple[Request, str | None]:
    """Returns (request, error) for a line of JSON. With an error, the request has only its id."""
    try:
        values = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Request(""), f"not valid JSON: {error}"
    if not isinstance(values, dict):
        return Request(""), "a request must be a JSON object"
    if not isinstance(values.get("id"), str | int | None):
        return Request(""), "id must be a string or an integer"
    empty = Request("", id=values.get("id"))
    if unknown_names := [name for name in values if name not in _FIELD_NAMES]:
        return empty, str(make_unknown_name_error("field", unknown_names[0][:40], _FIELD_NAMES))
    return (Request(**values), None) if "text" in values else (empty, "text is missing")


def _normalize_source(text: str, markup: str) -> str:
    """A line that may contain code keeps its inner white space, as does a text with layout."""
    line = normalize_string(text)
    if line == text or not normalizes_whitespace(text, markup):
        return text
    return text.replace("\ufeff", "").strip() if "<" in text or "`" in text else line


def _is_list(values: Any, item_type: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(item, item_type) for item in values)
