"""A request's parameters, from its query string and from a JSON, form or multipart body."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from python_multipart import create_form_parser
from python_multipart.exceptions import FormParserError

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import make_unknown_name_error

# LibreTranslate's web page sends `secret`, which has no effect on the result.
_NAMES = ("q", "file", "source", "target", "format", "alternatives", "api_key", "secret")
_MAX_FIELDS = 10_000  # Of a form, which is much slower to parse than JSON.


class Upload(NamedTuple):
    name: str
    data: bytes


class RequestParameters:
    """Starlette's form parsers guess the encoding of invalid UTF-8, so they are not used."""

    def __init__(self, query: bytes, content_type: str, body: bytes) -> None:
        media_type = content_type.partition(";")[0].strip().lower()
        try:
            fields = _parse_form(query) if query else []
            if media_type == "application/json" or media_type.endswith("+json"):
                self._values = _group_fields(fields) | _parse_json(body)
            elif media_type == "multipart/form-data":
                self._values = _group_fields(fields + _parse_multipart(content_type, body))
            else:
                self._values = _group_fields(fields + _parse_form(body))
        except UnicodeDecodeError:
            raise SrcmtmError("the request is not UTF-8 text: send it as UTF-8") from None

    def reject_unknown_names(self) -> None:
        for name in self._values:
            if name.startswith("{"):
                raise SrcmtmError("a JSON request needs Content-Type: application/json")
            if name not in _NAMES:
                raise make_unknown_name_error("parameter", name[:40], _NAMES)

    def get_string(self, name: str, default: str | None = None) -> str:
        if (value := self._values.get(name) or default) is None:
            raise SrcmtmError(f"the parameter {name} is missing")
        if not isinstance(value, str):
            raise SrcmtmError(f"{name} must be one string")
        return value

    def get_count(self, name: str) -> int:
        try:
            return max(0, int(self._values.get(name) or 0))
        except ValueError, TypeError, OverflowError:
            raise SrcmtmError(f"{name} must be an integer") from None

    def get_texts(self) -> tuple[list[str], bool]:
        """Returns the strings of `q`, and whether it is a list."""
        if not (q := self._values.get("q")):
            raise SrcmtmError("the parameter q is missing or empty")
        if isinstance(q, str):
            return [q], False
        if not isinstance(q, list) or not all(isinstance(text, str) for text in q):
            raise SrcmtmError("q must be a string or a list of strings")
        return q, True

    def get_upload(self) -> Upload:
        if not isinstance(upload := self._values.get("file"), Upload):
            raise SrcmtmError("the parameter file must be one file, sent as multipart/form-data")
        return upload


def _group_fields(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A repeated field becomes a list."""
    groups: dict[str, list[Any]] = {}
    for name, value in fields:
        groups.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in groups.items()}


def _parse_json(body: bytes) -> dict[str, Any]:
    text = body.decode().removeprefix("\ufeff")
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SrcmtmError(f"the request is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise SrcmtmError("the request must be a JSON object")
    return values


def _parse_form(data: bytes) -> list[tuple[str, Any]]:
    if data.count(b"&") >= _MAX_FIELDS:
        raise SrcmtmError(f"a form may have {_MAX_FIELDS:,} fields: send a longer list as JSON")
    return parse_qsl(data.decode(), keep_blank_values=True, errors="strict")


def _parse_multipart(content_type: str, body: bytes) -> list[tuple[str, Any]]:
    fields: list[tuple[str, Any]] = []
    end_events: list[bool] = []

    def add_field(field: Any) -> None:
        fields.append((field.field_name.decode(), (field.value or b"").decode()))

    def add_file(file: Any) -> None:
        name = file.file_name.decode(errors="replace")
        fields.append((file.field_name.decode(), Upload(name, file.file_object.getvalue())))

    config = {"MAX_MEMORY_FILE_SIZE": len(body), "MAX_FIELDS": _MAX_FIELDS}
    try:
        headers = {"Content-Type": content_type.encode("latin-1")}
        parser = create_form_parser(headers, add_field, add_file, config)
        parser.on_end = lambda: end_events.append(True)
        parser.write(body)
    except FormParserError as error:
        raise SrcmtmError(f"the request is not valid multipart/form-data: {error}") from None
    if not end_events:  # Its last field would be lost.
        raise SrcmtmError("the request is not valid multipart/form-data: its end is missing")
    return fields
