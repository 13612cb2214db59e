"""The HTTP routes for LoRA adapters: DJL's, which SageMaker calls too, and vLLM's."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from handlers.hosts.management import vllm_adapter_calls as vllm
from handlers.hosts.management.adapter_manager import AdapterManager
from handlers.hosts.uploads import Uploads
from utilities.errors import RequestError, validated
from utilities.output_formatting import JSON
from utilities.types import Chunk

PAGE_SIZE = 100
ALIAS_HEADER = "x-amzn-sagemaker-adapter-alias"  # the name that SageMaker's user knows an adapter by
VLLM_CALLS = {"/v1/load_lora_adapter": vllm.load_adapter, "/v1/unload_lora_adapter": vllm.unload_adapter}

Answer = Callable[[Request, bytes], Chunk]
Action = Callable[[dict[str, Any]], dict[str, Any] | str]


class _Scope(BaseModel):
    model: str | None = None


class _Page(_Scope):
    limit: int = Field(PAGE_SIZE, ge=0)
    next_page_token: int = Field(0, ge=0)


class _Adapter(_Scope):
    name: str


class _Update(_Adapter):
    src: str | None = None
    # Every adapter is loaded at once and is never evicted, so these are only kept for the list.
    preload: bool = True
    pin: bool = False


class _Registration(_Update):
    src: str


class AdapterRoutes:
    """Answers the routes for one server, on both of its ports."""

    def __init__(
        self, manager: AdapterManager, uploads: Uploads, after_change: Callable[[], None] | None = None
    ) -> None:
        self.manager = manager
        self._uploads = uploads
        self._after_change = after_change
        self._flags: dict[str, dict[str, bool]] = {}  # by adapter, those of `preload` and `pin` that were given

    def routes(self, on_inference_port: bool) -> list[Route]:
        endpoint = partial(self._endpoint, on_inference_port)
        routes = [
            Route(path, endpoint(partial(self._call_vllm, call), vllm.render_error), methods=["POST"])
            for path, call in VLLM_CALLS.items()
        ]
        djl_routes: list[tuple[str, str, Action]] = [
            ("GET", "", self._list),
            ("POST", "", self._register),
            ("POST", "/{name:path}/update", self._update),
            ("GET", "/{name:path}", self._describe),
            ("DELETE", "/{name:path}", self._unregister),
        ]
        for prefix in ("/adapters", "/models/{model:path}/adapters"):  # a Hub id has a slash
            for method, path, action in djl_routes:
                routes.append(Route(prefix + path, endpoint(partial(_call_djl, action), djl_error), methods=[method]))
        return routes

    def _endpoint(
        self, on_inference_port: bool, answer: Answer, render_error: Callable[[RequestError], Chunk]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def serve(request: Request) -> Response:
            try:
                self.manager.check_caller(request.headers, on_inference_port)
                chunk = await run_in_threadpool(answer, request, await self._uploads.read(request))
                if self._after_change and request.method == "POST":
                    await run_in_threadpool(self._after_change)
            except RequestError as error:
                chunk = render_error(error)
            return Response(chunk.data, chunk.status, chunk.headers)

        return serve

    def _call_vllm(self, call: Callable[[AdapterManager, Any], Chunk], request: Request, body: bytes) -> Chunk:
        return call(self.manager, vllm.read_object(body))

    def _list(self, parameters: dict[str, Any]) -> dict[str, Any]:
        page = validated(_Page, parameters)
        listed = [self._entry(name, folder) for name, folder in self.manager.folders(page.model).items()]
        end = page.next_page_token + min(page.limit, PAGE_SIZE)
        more = {"nextPageToken": str(end)} if end < len(listed) else {}
        return more | {"adapters": listed[page.next_page_token : end]}

    def _describe(self, parameters: dict[str, Any]) -> dict[str, Any]:
        call = validated(_Adapter, parameters)
        return self._entry(call.name, self.manager.find_owner(call.name, call.model).adapters.folder(call.name))

    def _entry(self, name: str, folder: Path | None) -> dict[str, Any]:
        return {"name": name, "src": str(folder), "preload": True, "pin": False} | self._flags.get(name, {})

    def _register(self, parameters: dict[str, Any]) -> str:
        call = validated(_Registration, parameters)
        self.manager.load(call.name, self.manager.folder_for(call.src), call.model)
        self._flags[call.name] = _given_flags(call)
        return "registered"

    def _update(self, parameters: dict[str, Any]) -> str:
        call = validated(_Update, parameters)
        present = self._describe(parameters)
        folder = self.manager.folder_for(present["src"] if call.src is None else call.src)
        self.manager.load(call.name, folder, call.model, replace=True)
        self._flags[call.name] = self._flags.get(call.name, {}) | _given_flags(call)
        return "updated"

    def _unregister(self, parameters: dict[str, Any]) -> str:
        call = validated(_Adapter, parameters)
        self.manager.remove(call.name, call.model)
        self._flags.pop(call.name, None)
        return "unregistered"


def _call_djl(action: Action, request: Request, body: bytes) -> Chunk:
    """Answer one of DJL's routes. `action` returns the reply, or the word for what it did to the adapter.

    DJL reads only the query. vLLM's SageMaker image takes the same parameters as JSON.
    """
    parameters = {**request.query_params, **(vllm.read_object(body) if body else {}), **request.path_params}
    reply = action(parameters)
    if isinstance(reply, str):
        reply = {"status": f"Adapter {request.headers.get(ALIAS_HEADER, parameters['name'])} {reply}"}
    return Chunk(json.dumps(reply) + "\n", headers={"Content-Type": JSON})


def djl_error(error: RequestError) -> Chunk:
    body = {"code": error.status, "type": "BadRequestException", "message": str(error)}
    return Chunk(json.dumps(body) + "\n", headers={"Content-Type": JSON}, error=error)


def _given_flags(call: _Update) -> dict[str, bool]:
    return call.model_dump(include={"preload", "pin"}, exclude_unset=True)
