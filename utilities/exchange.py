"""What passes between a host and a service: a `Call` in, and `Chunk`s out."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal, TypeAlias

from utilities.errors import RequestError

ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"

Route: TypeAlias = Literal["invocations", "openai", "tgi", "generate", "generate_stream"]


@dataclass(frozen=True)
class Call:
    body: bytes | None  # None for a form, of which DJL keeps only the fields
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    route: Route = "invocations"  # all that DJL ever shows


@dataclass(frozen=True)
class Chunk:
    """A whole reply, or one record of a stream. Only a reply's first chunk has headers or an error."""

    data: str
    last: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)
    error: RequestError | None = None

    @property
    def status(self) -> int:
        return self.error.status if self.error else 200


Send: TypeAlias = Callable[[Chunk], None]
Cancel: TypeAlias = Callable[[], None]


def wait_for_chunks(start: Callable[[Send], Cancel]) -> Iterator[Chunk]:
    """Starts at once, and blocks only when read. A reader that leaves early cancels the work."""
    queue: SimpleQueue[Chunk] = SimpleQueue()
    cancel = start(queue.put)

    def read() -> Iterator[Chunk]:
        try:
            while not (chunk := queue.get()).last:
                yield chunk
            yield chunk
        finally:
            cancel()

    return read()
