"""What travels with a request through a service's stages, from its arrival to its reply."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from utilities.errors import ContextOverflowError
from utilities.formats.base import Format, Renderer
from utilities.formats.registry import ROUTE_RENDERERS
from utilities.formats.responses.rendering import render_failed_response
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import frame, refuse, reply_headers, whole_reply
from utilities.serving.response_store import ResponseStore
from utilities.types import Cancel, Chunk, Route, Send


@dataclass
class Exchange:
    """All that is known of a request beside its body, and the way to answer it."""

    send: Send
    record: RequestRecord
    responses: ResponseStore  # the server's, whichever of its models answers
    route: Route = "invocations"
    headers: Mapping[str, str] = field(default_factory=dict)
    client_left: threading.Event = field(default_factory=threading.Event)
    adapt_format: Callable[[Format], Format] | None = None  # adds a host's defaults to a format of text generation
    is_in_batch: bool = False  # whether it is one record of a batch transform, and so is answered whole
    renderer: type[Renderer] | None = None  # writes its errors, once the body has shown its format
    streams_overflow: bool = False  # whether an overflow of the context is sent as the stream of a failed response

    @property
    def client_hints(self) -> Mapping[str, str]:
        """The headers by which to recognise a client. A record of a batch has only its own shape to go by."""
        return {} if self.is_in_batch else self.headers

    def answer(self, reply: Any, headers: Mapping[str, str] | None = None) -> Cancel:
        """Send a reply that took no model to write."""
        chunk = whole_reply(reply, self.record)
        self.send(chunk._replace(headers={**chunk.headers, **(headers or {})}))
        return _cancel_nothing

    def refuse(self, error: Exception) -> Cancel:
        """Send the error of a request that never reached the model."""
        chunk = refuse(error, self.renderer or ROUTE_RENDERERS[self.route], self.record)
        if self.streams_overflow and isinstance(error, ContextOverflowError):
            event = frame(render_failed_response(error), "named_sse")
            chunk = Chunk(event, headers=reply_headers("named_sse", (), self.record.id))
        self.send(chunk)
        return _cancel_nothing


def _cancel_nothing() -> None:
    """Cancel a request that was answered or refused at once."""
