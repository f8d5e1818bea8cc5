"""Running the app: the socket, the signals and the log."""

import asyncio
import logging
import os
import resource
import signal
import socket
import threading
import time
import traceback
from contextlib import nullcontext
from typing import Any, override

import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from srcmtm.common.errors import SrcmtmError

MAX_HEADER_BYTES = 1 << 16
MAX_CONNECTIONS = 1024
FIRST_HEADER_SECONDS = 10
KEEP_ALIVE_SECONDS = 75  # Above a proxy's usual 60, so no request hits a closing connection.
GRACE_SECONDS = 7
EXIT_SECONDS = 9  # Docker sends SIGKILL after 10.


class _RedactingFormatter(logging.Formatter):
    def formatException(self, exception: Any) -> str:
        """Omits the exception's message, which may quote a request."""
        exception_type, _, frames = exception
        return "".join([*traceback.format_tb(frames), exception_type.__name__])


_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"redacting": {"()": _RedactingFormatter}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "redacting"}},
    "loggers": {
        "uvicorn": {"handlers": ["stderr"], "level": "ERROR", "propagate": False},
        "python_multipart": {"level": "CRITICAL"},  # Its warnings quote the request.
    },
}


def open_listener(host: str, port: int) -> socket.socket:
    if not host:
        raise SrcmtmError("--host is empty: give 0.0.0.0 to listen on all addresses")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise SrcmtmError(f"cannot listen at --host and --port: {error.strerror}") from None


def get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _BoundedProtocol(H11Protocol):
    """Adds the limits for which uvicorn has no setting.

    Its keep-alive timeout starts only after a response, and any byte cancels it. Its
    `limit_concurrency` keeps every connection open, and lets idle ones block /health.
    """

    _timer: asyncio.TimerHandle | None = None

    @override
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer(FIRST_HEADER_SECONDS)
        max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if len(self.connections) > min(MAX_CONNECTIONS, max_files * 3 // 4):
            peers = (peer for peer in self.connections if isinstance(peer, _BoundedProtocol))
            waiting = (peer for peer in peers if peer._is_idle() or peer.cycle.more_body)
            oldest = min(waiting, key=lambda peer: peer._timer_start)
            self.connections.discard(oldest)
            oldest.transport.abort()

    @override
    def on_response_complete(self) -> None:
        self._start_timer(KEEP_ALIVE_SECONDS)
        super().on_response_complete()

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer:
            self._timer.cancel()

    def _is_idle(self) -> bool:
        """True until a request's header is complete, and while the client reads no response."""
        return self.cycle is None or self.cycle.response_complete or self.flow.write_paused

    def _start_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_start = time.monotonic()
        self._timer = self.loop.call_later(seconds, self._abort_if_idle)

    def _abort_if_idle(self) -> None:
        if self._is_idle():
            self.transport.abort()  # `close` would wait for the client to read the response.


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            # httptools has no header limit, and drops the body of a request with `Upgrade: h2c`.
            http=_BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=_LOGGING,
            access_log=False,  # A query string may contain text and the API key.
            server_header=False,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        super().__init__(config)
        self._listener = listener

    def run_until_stopped(self) -> None:
        """After `stop`, requests have GRACE_SECONDS to finish. Then they are cancelled."""
        uvloop.run(self.serve([self._listener]))

    def stop(self) -> None:
        self.should_exit = True

    def stop_on_signals(self) -> None:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, self._handle_signal)

    @override
    def capture_signals(self) -> Any:
        """uvicorn would re-raise the signal after shutdown, which gives a nonzero exit code."""
        return nullcontext()

    def _handle_signal(self, signal_number: int, frame: Any) -> None:
        self.handle_exit(signal_number, frame)
        # Python waits at exit for threads, and a parser's thread cannot be cancelled.
        timer = threading.Timer(EXIT_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()
