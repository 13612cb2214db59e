"""Read the bodies of the requests to our own ports, within limits on each one and on all of them together."""

from __future__ import annotations

import asyncio

from starlette.requests import Request

from utilities.errors import RequestError

MAX_BODY_BYTES = 64 << 20  # DJL's default
MAX_UNFINISHED_BYTES = 4 * MAX_BODY_BYTES


class Uploads:
    """Holds the bodies that are still arriving.

    When they take too much, the one that has been silent longest is refused. Refusing the newest would let a few that
    have stalled keep every other request out.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._sizes: dict[asyncio.Future[None], int] = {}  # by the future that ends each one, longest silent first
        self._total = 0

    async def read(self, request: Request) -> bytes:
        """Return the body. One that is too large is refused as soon as its header or its bytes show that."""
        _check_size(int(request.headers.get("content-length", 0)))
        evicted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        body = bytearray()
        reading = asyncio.ensure_future(self._read_into(body, request, evicted))
        try:
            await asyncio.wait([reading, evicted], timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
                return bytes(body)
            if evicted.done():
                raise RequestError(
                    f"The bodies that are arriving have passed their limit of {MAX_UNFINISHED_BYTES} bytes together, "
                    "and this one had waited longest. Send it again",
                    429,
                )
            raise RequestError("The body did not arrive within option.request_timeout", 408)
        finally:
            reading.cancel()
            self._total -= self._sizes.pop(evicted, 0)
            body.clear()  # an error's traceback would keep it until the next garbage collection

    async def _read_into(self, body: bytearray, request: Request, evicted: asyncio.Future[None]) -> None:
        async for part in request.stream():
            body += part
            _check_size(len(body))
            if not evicted.done():
                self._count(evicted, len(body))

    def _count(self, upload: asyncio.Future[None], size: int) -> None:
        """Note that an upload has grown to this size, and evict others until all fit."""
        self._total += size - self._sizes.pop(upload, 0)
        self._sizes[upload] = size
        while self._total > MAX_UNFINISHED_BYTES:
            longest_silent = next(iter(self._sizes))
            self._total -= self._sizes.pop(longest_silent)
            longest_silent.set_result(None)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"The body has at least {size} bytes, and the limit is {MAX_BODY_BYTES}", 413)
