"""The embedded server: DJL's routes and those that it lacks, over the same services, with no Java."""

from __future__ import annotations

import asyncio
import math
import re
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from handlers.hosts import connections, sagemaker_runtime
from handlers.hosts.adapter_manager import AdapterManager
from handlers.hosts.adapter_routes import AdapterRoutes
from handlers.hosts.addresses import Address, unusable_port
from handlers.hosts.garbage import settle_garbage_collector
from handlers.hosts.management import create_management_app, json_response, status_routes
from handlers.hosts.metrics_port import serve_metrics
from handlers.hosts.response_routes import response_routes
from handlers.hosts.streaming import HttpPart, stream_chunks
from handlers.hosts.uploads import Uploads
from handlers.services.base import BaseService, ModelService
from handlers.services.generation import TextGenerationService, text_service
from handlers.services.router import Router
from utilities.errors import LoadError, RequestError
from utilities.formats.models import SERVER_NAME
from utilities.formats.parameters import MAX_SEQUENCES, MAX_STOPS
from utilities.formats.pooling.base import MAX_TEXTS
from utilities.formats.registry import POST_ROUTES, ROUTE_RENDERERS
from utilities.formats.request import MAX_PROMPTS
from utilities.kernels.batch import PAGE_TOKENS
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import CONTENT_TYPES, refuse
from utilities.system.api_key import check_api_key
from utilities.system.timeline import START
from utilities.types import COMPONENT_HEADER, Chunk, RawRequest, Route

BACKLOG = 2048  # connections that the system holds until we accept them
MAX_WRITE_BYTES = 1 << 20
TICKS_PER_SECOND = 10  # of uvicorn's main loop
MAX_DRAIN_SECONDS_ON_INTERRUPT = 3  # whoever presses Ctrl-C is waiting
ERROR_DELIVERY_SECONDS = 5  # after the drain, for unfinished requests to receive their error
GET_PATHS = ("/ping", "/health", "/info", "/v1/models", "/metrics")
BELOW_INVOCATIONS = re.compile(r"/invocations(/.+)")
SAGEMAKER_ROUTES = {
    "/endpoints/{name}/invocations": sagemaker_runtime.encode_reply,
    "/endpoints/{name}/invocations-response-stream": sagemaker_runtime.encode_stream,
}


def run(
    service: BaseService, listener: socket.socket, on_ready: Callable[[], None], management: socket.socket | None = None
) -> None:
    """Serve until SIGINT or SIGTERM, or until the model fails for good. `management` is the management port's."""
    server = Server(service, Address.of(management) if management else None)
    listeners = {"--port": listener} | ({"--management-port": management} if management else {})
    for flag, bound in listeners.items():
        try:
            bound.listen(BACKLOG)
        except OSError as error:  # another server bound it too, and loaded its model first
            raise unusable_port(Address.of(bound).port, error, flag) from error
    service.failure.add_done_callback(lambda _: server.request_exit())  # so that a supervisor can restart us
    serve_metrics(service.registry, service.settings)
    START.begin("warm-up")
    service.warm_up()
    settle_garbage_collector()
    START.report()
    on_ready()
    server.run(list(listeners.values()))
    if service.failure.done():
        raise LoadError(str(service.failure.result()))


class Server(uvicorn.Server):
    """uvicorn's server, with bounded connections, and a shutdown that drains open requests."""

    def __init__(self, service: BaseService, management: Address | None = None) -> None:
        limit = connections.connection_limit(service.settings.max_open_sequences)
        config = uvicorn.Config(
            create_app(service, connections.reply_limit(limit), management),
            http=partial(connections.Connection, limit=limit),  # type: ignore[arg-type]
            ws="none",
            backlog=connections.ACCEPT_BATCH,
            log_config=None,
            log_level="warning",
        )
        super().__init__(config)
        self._service = service
        self._drain_seconds = service.settings.shutdown_timeout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has one number for this and for `ACCEPT_BATCH`

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SECOND == 0:
            connections.close_stalled(self.server_state.connections, self._service.settings.request_timeout)
        return await super().on_tick(counter)

    def request_exit(self) -> None:
        self.should_exit = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = min(self._drain_seconds, MAX_DRAIN_SECONDS_ON_INTERRUPT)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close the port. Open requests get time to finish, and then an error instead of a cut connection."""
        error = RequestError("The server is shutting down", 503)
        asyncio.get_running_loop().call_later(self._drain_seconds, self._service.fail_all, error)
        self.config.timeout_graceful_shutdown = math.ceil(self._drain_seconds) + ERROR_DELIVERY_SECONDS
        await super().shutdown(sockets)


def create_app(service: BaseService, max_replies: int = sys.maxsize, management: Address | None = None) -> Starlette:
    """Return the ASGI application that serves every route from this service, with at most `max_replies` open.

    A request that arrives at the `management` address gets that port's routes instead.
    """
    uploads = Uploads(service.settings.request_timeout)
    open_replies: set[Response] = set()

    def reply(raw_request: RawRequest, encode: Callable[[Sequence[Chunk]], HttpPart]) -> Response:
        if len(open_replies) >= max_replies:
            raise RequestError(f"The server has {max_replies} open replies, which is its limit. Try again later", 429)
        return _ServiceResponse(service, raw_request, encode, open_replies)

    async def answer(route: Route, request: Request) -> Response:
        return reply(await read_request(request, request.headers, route), _encode_unchanged)

    async def invoke_endpoint(encode: Callable[[Chunk], HttpPart], request: Request) -> Response:
        headers = sagemaker_runtime.container_headers(request.headers)
        named = service.find_model(headers.get(COMPONENT_HEADER)) if isinstance(service, Router) else None
        if isinstance(generator := named or text_service(service), TextGenerationService):
            check_api_key(headers)  # before an error can list the models
            headers = sagemaker_runtime.component_headers(headers, generator.adapters) | headers
        raw_request = await read_request(request, headers, "invocations")
        return reply(raw_request, partial(_encode_each, encode))

    async def read_request(request: Request, headers: Mapping[str, str], route: Route) -> RawRequest:
        check_api_key(headers)  # before any of the body is read
        return RawRequest(await uploads.read(request), dict(headers), route)

    async def get_info(request: Request) -> Response:
        check_api_key(request.headers)
        return json_response(tgi_info(service.services[0]))

    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            paths = f"POST {', '.join([*POST_ROUTES, *SAGEMAKER_ROUTES])}; GET {', '.join(GET_PATHS)}"
            error = RequestError(f"{error.detail}. The routes are {paths}", error.status_code)
        elif isinstance(error, ClientDisconnect):
            error = RequestError("The body was cut short")
        path = request.url.path
        route = POST_ROUTES.get(path, "openai" if path.startswith("/v1/") else "invocations")
        chunk = refuse(error, ROUTE_RENDERERS[route], RequestRecord(service.metrics, request.headers))
        is_from_aws_client = path.startswith(sagemaker_runtime.PATH_PREFIX)
        part = sagemaker_runtime.encode_refusal(chunk) if is_from_aws_client else _encode_unchanged([chunk])
        return Response(part.body, part.status, part.headers)

    routes = [routing.Route(path, partial(answer, route), methods=["POST"]) for path, route in POST_ROUTES.items()]
    routes += [
        routing.Route(path, partial(invoke_endpoint, encode), methods=["POST"])
        for path, encode in SAGEMAKER_ROUTES.items()
    ]
    routes += [routing.Route("/info", get_info), *status_routes(service)]
    routes += response_routes(read_request, partial(reply, encode=_encode_unchanged))
    handlers = dict.fromkeys([HTTPException, RequestError, ClientDisconnect], handle_error)
    adapters = AdapterRoutes(AdapterManager(service), uploads)
    routes += adapters.routes(on_inference_port=True)
    management_app = create_management_app(service, adapters)
    middleware = [Middleware(_divert, management, management_app), Middleware(_also_below_invocations)]
    return Starlette(routes=routes, exception_handlers=handlers, middleware=middleware)


def _divert(app: ASGIApp, address: Address | None, other_app: ASGIApp) -> ASGIApp:
    """Give `other_app` the requests that arrive at an address. That is the socket's, which no header can change."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        is_diverted = address is not None and tuple(scope.get("server") or ()) == address
        await (other_app if is_diverted else app)(scope, receive, send)

    return serve


def _also_below_invocations(app: ASGIApp) -> ASGIApp:
    """Serve each route below /invocations too, with or without its /v1, so that one base URL suits DJL and us."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if match := BELOW_INVOCATIONS.fullmatch(scope.get("path", "")):
            path = match[1]
            is_complete = path.startswith("/v1/") or path in POST_ROUTES or path in GET_PATHS
            scope = {**scope, "path": path if is_complete else f"/v1{path}"}
        await app(scope, receive, send)

    return serve


class _ServiceResponse(Response):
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


def _encode_unchanged(chunks: Sequence[Chunk]) -> HttpPart:
    return HttpPart(chunks[0].status, dict(chunks[0].headers), "".join([chunk.data for chunk in chunks]).encode())


def _encode_each(encode: Callable[[Chunk], HttpPart], chunks: Sequence[Chunk]) -> HttpPart:
    parts = [encode(chunk) for chunk in chunks]
    return parts[0]._replace(body=b"".join(part.body for part in parts))


def tgi_info(service: ModelService) -> dict[str, Any]:
    """Return the body of /info, from which TGI's clients read the limits."""
    identity = {"model_id": service.settings.model_name, "model_sha": service.settings.revision, "router": SERVER_NAME}
    if not isinstance(service, TextGenerationService):
        return identity | {"max_input_length": service.context_length, "max_client_batch_size": MAX_TEXTS}
    capacity = service.engine.capacity
    return identity | {
        "model_dtype": str(service.backend.dtype),
        "model_device_type": service.backend.device.type,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": capacity.sequences + service.settings.max_queued_requests,
        "max_best_of": MAX_SEQUENCES,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": capacity.context - 1,
        "max_total_tokens": capacity.context,
        "max_batch_total_tokens": capacity.pages * PAGE_TOKENS,
        "max_batch_size": capacity.sequences,
        "max_client_batch_size": MAX_PROMPTS,
    }
