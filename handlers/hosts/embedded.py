"""The embedded server: DJL's routes and those that it lacks, over the same services, with no Java."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from handlers.hosts import descriptions
from handlers.hosts.streaming import stream_chunks
from handlers.service import TextGenerationService
from utilities.errors import LoadError, RequestError
from utilities.exchange import Call, Route
from utilities.input_processing import ROUTE_FORMATS
from utilities.output_formatting import JSON, error_chunk

LARGEST_BODY = 64 << 20  # DJL's default
DRAIN_SECONDS = 3
GENERATING: dict[str, Route] = {
    "/invocations": "invocations",
    "/v1/chat/completions": "openai",
    "/v1/completions": "openai",
    "/": "tgi",
    "/generate": "generate",
    "/generate_stream": "generate_stream",
}


def run(service: TextGenerationService, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until SIGINT or SIGTERM."""
    server = _Server(service)
    listener.listen(server.config.backlog)
    service.failure.add_done_callback(lambda _: setattr(server, "should_exit", True))  # for a supervisor to restart us
    on_ready()
    server.run([listener])
    if service.failure.done():
        raise LoadError(str(service.failure.result()))


class _Server(uvicorn.Server):
    def __init__(self, service: TextGenerationService) -> None:
        app = create_app(service)
        super().__init__(
            uvicorn.Config(app, log_config=None, log_level="warning", timeout_graceful_shutdown=3 * DRAIN_SECONDS)
        )
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Open replies get a moment to finish, and then an error instead of a cut connection."""
        closing = RequestError("The server is shutting down", 503)
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._service.engine_thread.fail_all, closing)
        await super().shutdown(sockets)


def create_app(service: TextGenerationService) -> Starlette:
    async def generate(route: Route, request: Request) -> Response:
        return _Generation(service, Call(await _read_body(request), dict(request.headers), route))

    async def describe(description: Any, _: Request) -> Response:
        return Response(json.dumps(description) + "\n", media_type=JSON)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = f"POST {', '.join(GENERATING)}; GET {', '.join(described)}"
            error = RequestError(f"{error.detail}. The routes are {routes}", error.status_code)
        refusal = error if isinstance(error, RequestError) else RequestError("The body was cut short")
        chunk = error_chunk(refusal, ROUTE_FORMATS[GENERATING.get(request.url.path, "invocations")])
        return Response(chunk.data, chunk.status, chunk.headers)

    described = {
        "/ping": descriptions.HEALTHY,
        "/health": descriptions.HEALTHY,
        "/info": descriptions.tgi_info(service),
        "/v1/models": descriptions.openai_models(service),
    }
    return Starlette(
        routes=[
            *(routing.Route(path, partial(generate, route), methods=["POST"]) for path, route in GENERATING.items()),
            *(routing.Route(path, partial(describe, description)) for path, description in described.items()),
        ],
        exception_handlers=dict.fromkeys([HTTPException, RequestError, ClientDisconnect], refuse),
    )


class _Generation(Response):
    """A reply whose status comes with its first chunk. A client that hangs up, streaming or not, cancels it."""

    def __init__(self, service: TextGenerationService, call: Call) -> None:
        super().__init__()
        self._start = partial(service.submit, call)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying = asyncio.ensure_future(self._reply(send))
        hung_up = asyncio.ensure_future(receive())  # the body is read, so the next message is the disconnect
        try:
            await asyncio.wait([replying, hung_up], return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                replying.result()
        finally:
            replying.cancel()
            hung_up.cancel()

    async def _reply(self, send: Send) -> None:
        started = False
        async with aclosing(stream_chunks(self._start)) as chunks:
            async for chunk in chunks:
                body = chunk.data.encode()
                if not started:
                    headers = {**chunk.headers, "Content-Length": str(len(body))} if chunk.last else chunk.headers
                    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
                    await send({"type": "http.response.start", "status": chunk.status, "headers": raw_headers})
                    started = True
                await send({"type": "http.response.body", "body": body, "more_body": not chunk.last})


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > LARGEST_BODY:
            raise RequestError(f"The body is over the limit of {LARGEST_BODY} bytes", 413)
    return bytes(body)
