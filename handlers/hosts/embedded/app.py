"""The embedded server's routes, as an ASGI application."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from handlers.hosts.addresses import Address
from handlers.hosts.embedded import sagemaker_runtime
from handlers.hosts.embedded.replies import ServiceResponse, encode_each, encode_unchanged
from handlers.hosts.embedded.response_routes import response_routes
from handlers.hosts.management.adapter_manager import AdapterManager
from handlers.hosts.management.adapter_routes import AdapterRoutes
from handlers.hosts.management.app import create_management_app, json_response, status_routes
from handlers.hosts.streaming import HttpPart
from handlers.hosts.uploads import Uploads
from handlers.services.base import BaseService, ModelService
from handlers.services.generation import TextGenerationService, text_service
from handlers.services.router import Router
from utilities.errors import RequestError
from utilities.formats.models import SERVER_NAME
from utilities.formats.parameters import MAX_SEQUENCES, MAX_STOPS
from utilities.formats.pooling.base import MAX_TEXTS
from utilities.formats.registry import POST_ROUTES, ROUTE_RENDERERS
from utilities.formats.request import MAX_PROMPTS
from utilities.kernels.batch import PAGE_TOKENS
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import refuse
from utilities.system.api_key import check_api_key
from utilities.types import COMPONENT_HEADER, Chunk, RawRequest, Route

GET_PATHS = ("/ping", "/health", "/info", "/v1/models", "/metrics")
BELOW_INVOCATIONS = re.compile(r"/invocations(/.+)")
SAGEMAKER_ROUTES = {
    "/endpoints/{name}/invocations": sagemaker_runtime.encode_reply,
    "/endpoints/{name}/invocations-response-stream": sagemaker_runtime.encode_stream,
}


def create_app(service: BaseService, max_replies: int = sys.maxsize, management: Address | None = None) -> Starlette:
    """Return the ASGI application that serves every route from this service, with at most `max_replies` open.

    A request that arrives at the `management` address gets that port's routes instead.
    """
    uploads = Uploads(service.settings.request_timeout)
    adapters = AdapterRoutes(AdapterManager(service), uploads)
    open_replies: set[Response] = set()

    def reply(raw_request: RawRequest, encode: Callable[[Sequence[Chunk]], HttpPart]) -> Response:
        if len(open_replies) >= max_replies:
            raise RequestError(f"The server has {max_replies} open replies, which is its limit. Try again later", 429)
        return ServiceResponse(service, raw_request, encode, open_replies)

    async def answer(route: Route, request: Request) -> Response:
        return reply(await read_request(request, request.headers, route), encode_unchanged)

    async def invoke_endpoint(encode: Callable[[Chunk], HttpPart], request: Request) -> Response:
        headers = sagemaker_runtime.container_headers(request.headers)
        named = service.find_model(headers.get(COMPONENT_HEADER)) if isinstance(service, Router) else None
        if isinstance(generator := named or text_service(service), TextGenerationService):
            check_api_key(headers)  # before an error can list the models
            headers = sagemaker_runtime.component_headers(headers, generator.adapters) | headers
        raw_request = await read_request(request, headers, "invocations")
        return reply(raw_request, partial(encode_each, encode))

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
        part = sagemaker_runtime.encode_refusal(chunk) if is_from_aws_client else encode_unchanged([chunk])
        return Response(part.body, part.status, part.headers)

    routes = [routing.Route(path, partial(answer, route), methods=["POST"]) for path, route in POST_ROUTES.items()]
    routes += [
        routing.Route(path, partial(invoke_endpoint, encode), methods=["POST"])
        for path, encode in SAGEMAKER_ROUTES.items()
    ]
    routes += [routing.Route("/info", get_info), *status_routes(service, adapters.manager)]
    routes += response_routes(read_request, partial(reply, encode=encode_unchanged))
    routes += adapters.routes(on_inference_port=True)
    handlers = dict.fromkeys([HTTPException, RequestError, ClientDisconnect], handle_error)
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
