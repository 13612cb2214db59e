"""Get the file of each image in a request: from base64, or over https from a host that the operator allows."""

from __future__ import annotations

import base64
import socket
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from string import punctuation
from typing import Any, AnyStr
from urllib.parse import quote, urljoin, urlsplit

from utilities.system.preparation import Slots, check_interrupted, without_slots

# These two are for all of a request's images together.
MAX_FETCHED_BYTES = 64 << 20
MAX_FETCH_SECONDS = 30
MAX_REDIRECTS = 3
REDIRECTS = (301, 302, 303, 307, 308)
BLOCK_BYTES = 1 << 20  # how much is decoded before another thread can have the GIL
MAX_PREFIX_LENGTH = 256  # of a URL's scheme, or of all that a data: URL has before its data
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
HEADERS = {"User-Agent": "djl-llm-handlers", "Accept": "image/jpeg, image/png, image/webp, image/gif"}

_FETCHES = Slots(16, "have an image fetched")


class ImageError(Exception):
    """An image cannot be read. The message says why, and whoever catches it knows which image it is."""


@dataclass(frozen=True)
class ImageSource:
    """An image as a request gives it.

    `value` is a URL or base64. From a caller in this process it may also be a file's bytes, a `Path` or a Pillow image.
    JSON has none of those, so no client can name a file.
    """

    value: Any = field(repr=False)
    detail: Any = None  # OpenAI's hint of how closely to look


class SourceReader:
    """Reads the sources of one request, which share the limits on fetching."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed_hosts = allowed_hosts
        self._deadline = time.monotonic() + MAX_FETCH_SECONDS
        self._fetched_bytes = 0

    def read(self, source: ImageSource) -> Any:
        """Return the bytes of an image's file, or the Pillow image that a caller gave."""
        value = source.value
        if isinstance(value, Path):
            try:
                return value.read_bytes()
            except OSError as error:
                raise ImageError(f"cannot be read from {value}: {error.strerror}") from None
        if not isinstance(value, str):
            return value
        prefix = value[:MAX_PREFIX_LENGTH]
        if prefix.lower().startswith("data:"):
            return _decode_base64(value[prefix.find(",") + 1 :])
        if ":" not in prefix:
            return _decode_base64(value)
        with without_slots(), _FETCHES.holding():
            return self._fetch(value)

    def _fetch(self, url: str) -> bytes:
        try:
            for redirects in range(MAX_REDIRECTS + 1):
                with self._get(url, "is redirected to" if redirects else "is at") as response:
                    if response.status not in REDIRECTS:
                        return self._read_body(response)
                    url = urljoin(url, response.getheader("Location"))
        except (OSError, HTTPException, ValueError) as error:
            self._seconds_left()  # it raises if that is the cause
            raise ImageError(f"cannot be fetched: {error}") from None
        raise ImageError(f"is redirected more than {MAX_REDIRECTS} times")

    @contextmanager
    def _get(self, url: str, relation: str) -> Iterator[HTTPResponse]:
        """Yield the response from an allowed host. Its connection is cut at the deadline, however slowly it drips."""
        parts = urlsplit(url)
        host = parts.netloc.lower().removesuffix(":443")
        if parts.scheme != "https" or host not in self._allowed_hosts:
            raise ImageError(
                f"{relation} {parts.scheme[:16]}://{host[:256]}, and only https URLs on the hosts in "
                "option.allowed_media_domains are fetched. Send it as a data: URL"
            )
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        with closing(HTTPSConnection(host, timeout=self._seconds_left())) as connection:
            connection.connect()
            timer = threading.Timer(self._seconds_left(), _cut, [connection.sock])
            timer.start()
            try:
                connection.request("GET", quote(target, safe=punctuation), headers=HEADERS)
                with connection.getresponse() as response:
                    yield response
            finally:
                timer.cancel()

    def _read_body(self, response: HTTPResponse) -> bytes:
        self._seconds_left()  # a connection that was cut looks like one that has ended
        if response.status != 200:
            raise ImageError(f"cannot be fetched: its host answers with status {response.status}")
        blocks = []
        while block := response.read1(BLOCK_BYTES):
            check_interrupted()
            self._fetched_bytes += len(block)
            if self._fetched_bytes > MAX_FETCHED_BYTES:
                raise ImageError(f"takes what the request fetches past the limit of {MAX_FETCHED_BYTES} bytes")
            blocks.append(block)
        self._seconds_left()
        return b"".join(blocks)

    def _seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise ImageError(f"was not fetched within the limit of {MAX_FETCH_SECONDS} s for a request's images")
        return left


def _cut(connection: socket.socket) -> None:
    """End any read that waits on the connection. TLS's own `shutdown` is not safe from another thread."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


def _decode_base64(text: str) -> bytes:
    """Decode either alphabet, in lines or not, and with or without padding."""
    try:
        data = b"".join(block.encode().translate(FROM_URL_SAFE, delete=b" \t\r\n") for block in _blocks(text))
        return b"".join(base64.b64decode(block + b"=" * (-len(block) % 4), validate=True) for block in _blocks(data))
    except ValueError:
        raise ImageError("should be base64, alone or in a URL such as data:image/png;base64,...") from None


def _blocks(data: AnyStr) -> Iterator[AnyStr]:
    return (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
