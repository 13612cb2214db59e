"""The application of the management port, on both servers: the adapters' routes, health, the models and metrics."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from handlers.hosts.management.adapter_manager import AdapterManager
from handlers.hosts.management.adapter_routes import AdapterRoutes, djl_error
from handlers.services.base import BaseService
from utilities.errors import RequestError
from utilities.output_formatting import JSON
from utilities.system.api_key import check_api_key

PROMETHEUS_TEXT = "text/plain; version=0.0.4"
HEALTHY = {"status": "Healthy"}


def create_management_app(service: BaseService, adapters: AdapterRoutes, others: Sequence[Route] = ()) -> Starlette:
    """Return the ASGI application. `others` get the requests that none of our routes takes."""
    routes = status_routes(service, adapters.manager) + adapters.routes(on_inference_port=False)

    async def handle_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            paths = ", ".join(dict.fromkeys(route.path_format for route in routes))
            error = RequestError(f"{error.detail}. The routes of the management port are {paths}", error.status_code)
        chunk = djl_error(error if isinstance(error, RequestError) else RequestError("The body was cut short"))
        return Response(chunk.data, chunk.status, chunk.headers)

    handlers = dict.fromkeys([HTTPException, RequestError, ClientDisconnect], handle_error)
    return Starlette(routes=[*routes, *others], exception_handlers=handlers)


def status_routes(service: BaseService, manager: AdapterManager) -> list[Route]:
    """Return the routes that only report, which the embedded server's inference port has too."""

    async def get_health(request: Request) -> Response:
        return json_response(HEALTHY)

    async def get_models(request: Request) -> Response:
        check_api_key(request.headers)
        manager.catch_up()
        models = service.list_models()
        if "id" not in request.path_params:
            return json_response(models)
        by_id = {model["id"]: model for model in models["data"]}
        if request.path_params["id"] not in by_id:
            raise RequestError(f"There is no such model. The models are {', '.join(by_id)}", 404)
        return json_response(by_id[request.path_params["id"]])

    async def get_metrics(request: Request) -> Response:
        check_api_key(request.headers)
        return Response(generate_latest(service.registry), media_type=PROMETHEUS_TEXT)

    return [
        Route("/ping", get_health),
        Route("/health", get_health),
        Route("/v1/models", get_models),
        Route("/v1/models/{id:path}", get_models),
        Route("/metrics", get_metrics),
    ]


def json_response(document: Any) -> Response:
    return Response(json.dumps(document) + "\n", media_type=JSON)
