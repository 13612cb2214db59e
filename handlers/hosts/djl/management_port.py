"""Serve `djl-llm serve`'s management port from DJL's worker, in front of DJL's own management API.

That API lacks vLLM's routes, /ping and our metrics. Its adapter routes answer 200 in async mode before the load has
ended, and their replies can be crossed with a step's in rolling-batch mode. Its other routes are passed on to it.
"""

from __future__ import annotations

import json
import logging
import threading
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlencode, urlsplit

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from handlers.hosts.addresses import LOOPBACK, bind
from handlers.hosts.djl.worker import ONLY_FOR_THE_LIST
from handlers.hosts.management.adapter_manager import AdapterManager
from handlers.hosts.management.adapter_routes import AdapterRoutes
from handlers.hosts.management.app import create_management_app
from handlers.hosts.uploads import Uploads
from handlers.services.base import BaseService
from utilities.errors import LoadError, RequestError

logger = logging.getLogger(__name__)

LISTING_SECONDS = 5  # in plain mode, DJL's call to the worker waits for the request that is running


def serve_management(service: BaseService, manager: AdapterManager, port: int, djl_url: str, tells_djl: bool) -> None:
    """Start serving on a background thread. `djl_url` is DJL's own API, and `tells_djl` keeps its list complete."""
    try:
        listener = bind(LOOPBACK, port, "--management-port")
        listener.listen()
    except (LoadError, OSError) as error:
        logger.warning("This worker does not serve the management port, which another may have: %s", error)
        return
    uploads = Uploads(service.settings.request_timeout)

    async def pass_on(request: Request) -> Response:
        manager.check_caller(request.headers, on_inference_port=False)
        target = f"{request.scope['raw_path'].decode()}?{request.url.query}".removesuffix("?")
        call = partial(_call, djl_url, request.method, target, service.settings.request_timeout)
        return await run_in_threadpool(call, await uploads.read(request), request.headers.get("content-type"))

    after_change = partial(_complete_djls_list, manager, djl_url, threading.Lock()) if tells_djl else None
    others = [Route("/{path:path}", pass_on, methods=["GET", "POST", "PUT", "DELETE"])]
    app = create_management_app(service, AdapterRoutes(manager, uploads, after_change), others)
    # DJL has the process's choice of event loop, and its logging.
    config = uvicorn.Config(app, loop="none", ws="none", log_config=None, log_level="warning")
    threading.Thread(target=uvicorn.Server(config).run, args=([listener],), name="management", daemon=True).start()


def _complete_djls_list(manager: AdapterManager, djl_url: str, lock: threading.Lock) -> None:
    """Register with DJL the adapters that it does not know, since it refuses any other in `?adapter=`."""
    try:
        with lock:
            known = _djls_list(djl_url)
            for name, folder in manager.folders().items():
                if name not in known:
                    query = urlencode({"name": name, "src": folder, ONLY_FOR_THE_LIST: "true"})
                    _call(djl_url, "POST", f"/adapters?{query}", LISTING_SECONDS)
    except RequestError as error:
        logger.warning("DJL's query parameter `adapter` may not take a new adapter yet: %s", error)


def _djls_list(djl_url: str) -> set[str]:
    names: set[str] = set()
    token = "0"
    while token:
        page = json.loads(bytes(_call(djl_url, "GET", f"/adapters?next_page_token={token}", LISTING_SECONDS).body))
        names.update(adapter["name"] for adapter in page.get("adapters", ()))  # without `enable_lora`, it is an error
        token = page.get("nextPageToken")
    return names


def _call(
    djl_url: str, method: str, target: str, timeout: float, body: bytes = b"", content_type: str | None = None
) -> Response:
    try:
        with closing(HTTPConnection(urlsplit(djl_url).netloc, timeout=timeout)) as connection:
            connection.request(method, target, body, {"Content-Type": content_type} if content_type else {})
            reply = connection.getresponse()
            return Response(reply.read(), reply.status, media_type=reply.getheader("Content-Type"))
    except (OSError, HTTPException) as error:
        raise RequestError(f"DJL's management API did not answer: {error}", 502) from None
