"""Serve `/metrics` on a port of its own, which `option.metrics_port` names.

DJL's own Prometheus endpoint cannot carry our metrics: it keeps one label of each, and chooses a histogram's buckets
itself. So under DJL, this port is the worker's.
"""

from __future__ import annotations

import errno
import logging
import socket
import threading
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from handlers.hosts.addresses import Address
from utilities.errors import LoadError, RequestError
from utilities.settings import Settings
from utilities.system.api_key import check_api_key

logger = logging.getLogger(__name__)

MAX_WORKERS = 16  # of a server that has several, each takes the next free port
LAST_PORT = 65535


def serve_metrics(registry: CollectorRegistry, settings: Settings, ports: int = 1) -> MetricsServer | None:
    """Start serving on a background thread, if a port is set. Take the first that is free of `ports` in a row."""
    if settings.metrics_port is None:
        return None
    server = bind_metrics_port(settings, ports)
    server.registry = registry
    threading.Thread(target=server.serve_forever, name="metrics port", daemon=True).start()
    logger.info("Prometheus can scrape %s/metrics", Address.of(server.socket).reachable.url)
    return server


def bind_metrics_port(settings: Settings, ports: int = 1) -> MetricsServer:
    """Return a server that is bound and not yet serving, or raise a `LoadError` that names the options to change."""
    host, port = settings.metrics_host, settings.metrics_port or 0
    last = min(port + ports - 1, LAST_PORT)
    while True:
        try:
            return MetricsServer(Address(host, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port == last:
                raise LoadError(
                    f"Port {port} of {host} cannot be used: {error.strerror}. "
                    "Choose another with option.metrics_port or option.metrics_host"
                ) from error
        logger.warning("Port %d is in use, perhaps by another worker, so this one's metrics take the next.", port)
        port += 1


class MetricsServer(ThreadingTCPServer):
    """Answers each scrape on a thread of its own, so that none waits for the model."""

    allow_reuse_address = True  # a worker that DJL restarts takes the same port
    daemon_threads = True
    registry: CollectorRegistry

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        super().__init__(address, _Scrape)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("A scrape failed", exc_info=True)  # as when Prometheus gives up and closes the connection


class _Scrape(MetricsHandler):
    """prometheus-client's handler, for one path and behind the server's API key."""

    server: MetricsServer
    timeout = 30  # seconds, after which a silent client loses its thread

    def do_GET(self) -> None:  # noqa: N802
        if self.path.partition("?")[0] != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND, explain="The only route is GET /metrics")
            return
        try:
            check_api_key({name.lower(): value for name, value in self.headers.items()})
        except RequestError as error:
            self.send_error(error.status, explain=str(error))
            return
        self.registry = self.server.registry
        super().do_GET()
