"""The embedded server's routes for stored responses. Each becomes the body that does the same on any host."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from starlette import routing
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from utilities.errors import RequestError
from utilities.formats.responses.clients import refuse_websocket
from utilities.formats.responses.parsing import NO_BACKGROUND, NO_CONVERSATIONS
from utilities.output_formatting import JSON
from utilities.types import RawRequest, Route

QUERY_KEYS = ("after", "limit", "order", "stream")

ReadRequest: TypeAlias = Callable[[Request, Mapping[str, str], Route], Awaitable[RawRequest]]


def response_routes(read_request: ReadRequest, reply: Callable[[RawRequest], Response]) -> list[routing.Route]:
    """Return the routes, given the server's ways to read a request and to have the service answer it."""

    async def query(request_type: str, request: Request) -> Response:
        body = {key: request.query_params[key] for key in QUERY_KEYS if key in request.query_params}
        body |= {"requestType": request_type, "response_id": request.path_params["id"]}
        raw_request = await read_request(request, {**request.headers, "content-type": JSON}, "responses")
        return reply(replace(raw_request, body=json.dumps(body).encode()))

    async def refuse(reason: str, request: Request) -> Response:
        raise RequestError(f"There is no such route: {reason}")

    async def refuse_get(request: Request) -> Response:
        refuse_websocket(request.headers)
        raise HTTPException(405)

    return [
        routing.Route("/v1/responses", refuse_get, methods=["GET"]),
        routing.Route("/v1/responses/{id}", partial(query, "GET_RESPONSE"), methods=["GET"]),
        routing.Route("/v1/responses/{id}", partial(query, "DELETE_RESPONSE"), methods=["DELETE"]),
        routing.Route("/v1/responses/{id}/input_items", partial(query, "LIST_INPUT_ITEMS"), methods=["GET"]),
        routing.Route("/v1/responses/{id}/cancel", partial(refuse, NO_BACKGROUND), methods=["POST"]),
        routing.Route(
            "/v1/conversations{rest:path}", partial(refuse, NO_CONVERSATIONS), methods=["GET", "POST", "DELETE"]
        ),
    ]
