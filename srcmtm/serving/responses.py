"""JSON responses, also for errors."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from srcmtm.common.errors import SrcmtmError

type _Headers = Mapping[str, str] | None
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def make_json_response(content: Any, status: int = 200, headers: _Headers = None) -> Response:
    """`content` may echo a lone surrogate from a request, which must be escaped."""
    body = _encode_json(content).encode(errors="backslashreplace")
    return Response(body, status, headers, "application/json")


def make_error_response(status: int, message: str, headers: _Headers = None) -> Response:
    return make_json_response({"error": message}, status, headers)


async def _handle_exception(_: Any, error: Exception) -> Response:
    match error:
        case HTTPException():
            return make_error_response(error.status_code, error.detail, error.headers)
        case SrcmtmError() | ClientDisconnect():
            return make_error_response(400, str(error))
    return make_error_response(500, f"the server failed with {type(error).__name__}: see its log")


_HANDLED_EXCEPTIONS = HTTPException, SrcmtmError, ClientDisconnect, Exception
EXCEPTION_HANDLERS = dict.fromkeys(_HANDLED_EXCEPTIONS, _handle_exception)
