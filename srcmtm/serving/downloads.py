"""An in-memory cache of translated files, with a size limit and an expiry time."""

import asyncio
import secrets
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response

TTL_SECONDS = 1800.0
_ENTRY_OVERHEAD_BYTES = 1024  # So that the number of empty files is limited too.


class DownloadCache:
    def __init__(self, capacity_bytes: int) -> None:
        self._free_bytes = capacity_bytes
        self._files: dict[str, tuple[bytes, asyncio.TimerHandle]] = {}

    def add(self, name: str, data: bytes) -> str:
        """Returns an unguessable key. Evicts the oldest files if the cache is full."""
        self._free_bytes -= len(data) + _ENTRY_OVERHEAD_BYTES
        while self._free_bytes < 0 and self._files:
            self._evict(next(iter(self._files)))
        key = f"{secrets.token_hex(16)}.{name}"
        timer = asyncio.get_running_loop().call_later(TTL_SECONDS, self._evict, key)
        self._files[key] = data, timer
        return key

    def make_response(self, key: str) -> Response:
        """Sends the file as an attachment, so that a browser never executes uploaded HTML."""
        if key not in self._files:
            raise HTTPException(404, "there is no such file, or it has expired")
        name = quote(key.partition(".")[2])
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
        return Response(self._files[key][0], 200, headers, "application/octet-stream")

    def _evict(self, key: str) -> None:
        data, timer = self._files.pop(key)
        timer.cancel()
        self._free_bytes += len(data) + _ENTRY_OVERHEAD_BYTES
