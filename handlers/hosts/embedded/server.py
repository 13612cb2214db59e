"""Start the embedded server on its sockets, and drain its requests when it stops."""

from __future__ import annotations

import asyncio
import math
import signal
import socket
from collections.abc import Callable
from functools import partial
from types import FrameType

import uvicorn

from handlers.hosts.addresses import Address, unusable_port
from handlers.hosts.embedded import connections
from handlers.hosts.embedded.app import create_app
from handlers.hosts.garbage import settle_garbage_collector
from handlers.hosts.management.metrics_port import serve_metrics
from handlers.services.base import BaseService
from utilities.errors import LoadError, RequestError
from utilities.system.timeline import START

BACKLOG = 2048  # connections that the system holds until we accept them
TICKS_PER_SECOND = 10  # of uvicorn's main loop
MAX_DRAIN_SECONDS_ON_INTERRUPT = 3  # whoever presses Ctrl-C is waiting
ERROR_DELIVERY_SECONDS = 5  # after the drain, for unfinished requests to receive their error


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
