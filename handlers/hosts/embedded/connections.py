"""Bound the embedded server's connections, and close those that keep it waiting, so that a new one always gets in.

uvicorn does neither. It times out only the pause between two requests, and its own limit would refuse /ping too.
"""

from __future__ import annotations

import asyncio
import resource
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

IDLE_SECONDS = 30  # for a request's headers to arrive, and for each further part of its body
SPARE_CONNECTIONS = 1024  # beyond those that the engine's requests take
RESERVED_FILES = 256  # for the rest of the process, and for connections that are accepted but not counted yet
ACCEPT_BATCH = 16  # how many connections asyncio may accept before any of them is counted


def connection_limit(max_open_sequences: int) -> int:
    """Return how many connections may be open. The process's limit on open files is raised for them, if it can be."""
    wanted = max_open_sequences + SPARE_CONNECTIONS + RESERVED_FILES
    files, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY or files >= wanted:
        return wanted - RESERVED_FILES
    with suppress(OSError, ValueError):  # the system may allow less than the hard limit says
        raised = wanted if hard_limit == resource.RLIM_INFINITY else min(wanted, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard_limit))
        files = raised
    return max(files - RESERVED_FILES, files // 2)


def reply_limit(connections: int) -> int:
    """Return how many of the connections may wait for the model. The others can always be closed to make room."""
    return connections - min(connections // 4, SPARE_CONNECTIONS)


class Connection(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """uvicorn's HTTP connection, which also knows how long its client has kept it waiting."""

    def __init__(self, *arguments: Any, limit: int, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._limit = limit
        self.last_progress = time.monotonic()

    @property
    def waits_for_client(self) -> bool:
        """Whether nothing can happen until the client sends more of a request, or reads more of its reply."""
        cycle = self.cycle
        return bool(cycle is None or cycle.more_body or cycle.response_complete or self.flow.write_paused)

    def connection_made(self, transport: asyncio.Transport) -> None:
        """Make room if need be, by closing the connection that has waited longest for its client."""
        super().connection_made(transport)
        if len(self.connections) > self._limit:
            waiting = [connection for connection in self.connections if connection.waits_for_client]
            min(waiting, key=lambda connection: connection.last_progress).abort()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle is not None and not self.cycle.response_complete:  # a trickle of headers is no progress
            self.last_progress = time.monotonic()

    def _unsupported_upgrade_warning(self) -> None:
        """Leave out uvicorn's advice to install a WebSocket library, which would not help. Codex would cause it."""

    def pause_writing(self) -> None:
        super().pause_writing()
        self.last_progress = time.monotonic()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.last_progress = time.monotonic()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.last_progress = time.monotonic()

    def abort(self) -> None:
        """Close at once. `close` would first wait for the client to read what is unsent."""
        self.connections.discard(self)
        self.transport.abort()


def close_stalled(connections: Iterable[Any], unread_seconds: float) -> None:
    """Close each connection whose client has stopped sending its request, or has stopped reading its reply."""
    now = time.monotonic()
    for connection in list(connections):
        allowed_seconds = unread_seconds if connection.transport.get_write_buffer_size() else IDLE_SECONDS
        if connection.waits_for_client and now - connection.last_progress > allowed_seconds:
            connection.abort()
