"""Admission control: the request size limit, the queue capacity and the API key."""

import asyncio
import hmac
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from srcmtm.serving.parameters import RequestParameters
from srcmtm.serving.responses import make_error_response

SMALL_REQUEST_BYTES = 4096
MAX_LARGE_REQUESTS = 16  # The capacity for bodies, as a multiple of max_bytes.
BODY_TIMEOUT_SECONDS = 60.0

type Handler = Callable[[Request, RequestParameters], Awaitable[Response]]


@dataclass(frozen=True)
class AdmissionRules:
    max_bytes: int
    max_queue: int
    api_key: str | None = field(default=None, repr=False)


class _RejectedBodyError(Exception):
    """Its arguments are an HTTPException, and whether the client has more of the body to send."""


class AdmissionController:
    def __init__(self, rules: AdmissionRules) -> None:
        self._rules = rules
        self._request_count = 0  # Queued or running.
        self._large_bytes = 0  # Of the bodies of those requests, and of partly received bodies.

    def guard(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        """Returns an endpoint that calls `handler` only for requests that satisfy the rules."""

        async def respond(request: Request) -> Response:
            try:
                with ExitStack() as reservations:
                    body = await self._read_body(request, reservations)
                    if self._request_count >= self._rules.max_queue:
                        raise _make_queue_error()
                    self._request_count += 1
                    try:
                        work = self._call_handler(handler, request, body)
                        return await _cancel_on_disconnect(request, work)
                    finally:
                        self._request_count -= 1
            except _RejectedBodyError as rejection:
                error, more_body = rejection.args
                response = make_error_response(error.status_code, error.detail, error.headers)
                return _EarlyResponse(response) if more_body else response
            except asyncio.CancelledError:  # uvicorn would log a traceback, and respond with 500.
                return make_error_response(503, "the server is shutting down")

        return respond

    async def _read_body(self, request: Request, reservations: ExitStack) -> bytes:
        """Starlette's size limit responds in plain text, but clients expect JSON."""
        body, more_body, max_bytes = bytearray(), True, self._rules.max_bytes
        declared_size, reserved_size = int(request.headers.get("content-length", 0)), 0

        @reservations.callback
        def release_bytes() -> None:
            self._large_bytes -= reserved_size

        with suppress(TimeoutError):
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while more_body and max(declared_size, len(body)) <= max_bytes:
                    message = await request.receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body += message["body"]
                    more_body = message["more_body"]
                    if len(body) > SMALL_REQUEST_BYTES:
                        self._large_bytes += len(body) - reserved_size
                        reserved_size = len(body)
                        if self._large_bytes > MAX_LARGE_REQUESTS * max_bytes:
                            raise _RejectedBodyError(_make_queue_error(), more_body)
            if max(declared_size, len(body)) > max_bytes:
                detail = f"the request is larger than the limit of {max_bytes:,} bytes"
                raise _RejectedBodyError(HTTPException(413, detail), more_body)
            return bytes(body)
        detail = f"the request took over {BODY_TIMEOUT_SECONDS:g} s to send"
        raise HTTPException(408, detail, {"Connection": "close"})

    async def _call_handler(self, handler: Handler, request: Request, body: bytes) -> Response:
        arguments = request.scope["query_string"], request.headers.get("content-type", ""), body
        if len(body) > SMALL_REQUEST_BYTES:
            parameters = await asyncio.to_thread(RequestParameters, *arguments)
        else:
            parameters = RequestParameters(*arguments)
        if self._rules.api_key is not None:
            _check_api_key(parameters.get_string("api_key", ""), self._rules.api_key)
        parameters.reject_unknown_names()
        return await handler(request, parameters)


def _make_queue_error() -> HTTPException:
    return HTTPException(429, "the queue is full: try again later", {"Retry-After": "1"})


def _check_api_key(actual: str, expected: str) -> None:
    if not actual:
        raise HTTPException(400, "this server needs an API key, in the parameter api_key")
    if not hmac.compare_digest(*(key.encode(errors="surrogatepass") for key in (actual, expected))):
        raise HTTPException(403, "the API key is wrong")


async def _cancel_on_disconnect(request: Request, work: Awaitable[Response]) -> Response:
    """A disconnect is the only message that can follow the body."""

    async def expire_on_disconnect() -> None:
        await request.receive()
        timeout.reschedule(0)

    watcher = asyncio.create_task(expire_on_disconnect())
    try:
        async with asyncio.timeout(None) as timeout:
            return await work
    except TimeoutError:
        raise ClientDisconnect from None
    finally:
        watcher.cancel()


class _EarlyResponse(Response):
    """Is sent immediately, and then drains the request body.

    Many clients read nothing until they have sent the body, and would see only a closed connection.
    """

    def __init__(self, response: Response) -> None:
        super().__init__(response.body, response.status_code, response.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [*self.raw_headers, (b"connection", b"close")]
        await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})
