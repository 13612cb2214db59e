"""Send a service's chunks as the response to one of the embedded server's requests."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from handlers.hosts.streaming import HttpPart, stream_chunks
from handlers.services.base import BaseService
from utilities.output_formatting import CONTENT_TYPES
from utilities.types import Chunk, RawRequest

MAX_WRITE_BYTES = 1 << 20


class ServiceResponse(Response):
    """A response whose status comes with its first chunk. A client that hangs up cancels it, streaming or not."""

    def __init__(
        self,
        service: BaseService,
        raw_request: RawRequest,
        encode: Callable[[Sequence[Chunk]], HttpPart],
        open_replies: set[Response],
    ) -> None:
        super().__init__()
        self._submit = partial(service.submit, raw_request)
        self._client_left = raw_request.client_left
        self._encode = encode
        self._open_replies = open_replies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._open_replies.add(self)
        replying = asyncio.ensure_future(self._send_chunks(send))
        hung_up = asyncio.ensure_future(receive())  # the body is read, so the next message is the disconnect
        try:
            await asyncio.wait([replying, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                replying.result()
        finally:
            self._open_replies.remove(self)
            self._client_left.set()
            replying.cancel()
            hung_up.cancel()

    async def _send_chunks(self, send: Send) -> None:
        """Send the response. When the server falls behind, it catches up by joining events into one write.

        A record of JSON Lines always has a write of its own, since LMI's clients parse each one as it comes.
        """
        started = may_join = False
        async with aclosing(stream_chunks(self._submit)) as arrivals:
            async for chunks in arrivals:
                if not started:
                    may_join = chunks[0].headers.get("Content-Type") == CONTENT_TYPES["sse"]
                for group in [chunks] if may_join else ([chunk] for chunk in chunks):
                    part = self._encode(group)
                    if not started:
                        await send(_response_start(part, is_whole=group[0].last))
                        started = True
                    await _send_body(send, part.body, is_last=group[-1].last)


async def _send_body(send: Send, body: bytes, is_last: bool) -> None:
    """Write some of a response. A large part goes in slices, since the server copies what it is given several times."""
    for start in range(0, max(len(body), 1), MAX_WRITE_BYTES):
        end = start + MAX_WRITE_BYTES
        await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body) or not is_last})


def _response_start(part: HttpPart, is_whole: bool) -> dict[str, Any]:
    headers = part.headers | {"Content-Length": str(len(part.body))} if is_whole else part.headers
    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    return {"type": "http.response.start", "status": part.status, "headers": raw_headers}


def encode_unchanged(chunks: Sequence[Chunk]) -> HttpPart:
    return HttpPart(chunks[0].status, dict(chunks[0].headers), "".join([chunk.data for chunk in chunks]).encode())


def encode_each(encode: Callable[[Chunk], HttpPart], chunks: Sequence[Chunk]) -> HttpPart:
    parts = [encode(chunk) for chunk in chunks]
    return parts[0]._replace(body=b"".join(part.body for part in parts))
