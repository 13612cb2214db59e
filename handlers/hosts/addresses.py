"""Choose and bind the addresses that a server listens on."""

from __future__ import annotations

import errno
import ipaddress
import logging
import socket
from typing import NamedTuple

from utilities.errors import LoadError
from utilities.system.api_key import KEY_VARIABLE

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    """An IP address and a port."""

    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def reachable(self) -> Address:
        """The address that a client on this machine connects to. A wildcard becomes loopback."""
        return Address({"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host), self.port)

    @classmethod
    def of(cls, listener: socket.socket) -> Address:
        return cls(*listener.getsockname()[:2])


def bind(host: str, port: int, port_flag: str = "--port") -> socket.socket:
    """Return a socket bound to the address, or raise a `LoadError` that names the flag to change."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns Nagle's delay off only for sockets that name their protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        if isinstance(error, socket.gaierror) or error.errno == errno.EADDRNOTAVAIL:
            raise LoadError(f"--host {host} is not an address of this machine: {error.strerror}") from error
        raise unusable_port(port, error, port_flag) from error
    return listener


def unusable_port(port: int, error: OSError, flag: str = "--port") -> LoadError:
    return LoadError(f"Port {port} cannot be used: {error.strerror}. Choose another with {flag}")


def warn_if_exposed(address: Address, has_key: bool) -> None:
    """Warn if other machines can reach the server and it requires no API key."""
    if not (address.is_loopback or has_key):
        logger.warning("Anyone who can reach %s can use the model. Set %s to require a key.", address.url, KEY_VARIABLE)


def bind_management(inference: Address, port: int | None) -> socket.socket:
    """Bind the management port, which is a port of its own on loopback.

    Its routes can load any file. Even on loopback, a proxy may pass anyone's requests to the inference port.
    """
    listener = bind(LOOPBACK, port or 0, "--management-port")
    if Address.of(listener).port == inference.port:
        listener.close()
        raise LoadError(f"--management-port should differ from --port, got {inference.port} for both")
    return listener
