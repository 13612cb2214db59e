"""What travels with a request through a service's stages, from its arrival to its reply."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from utilities.formats.base import Format, Renderer
from utilities.formats.registry import ROUTE_RENDERERS
from utilities.monitoring.request_log import RequestRecord
from utilities.output_formatting import refuse, whole_reply
from utilities.types import Cancel, Route, Send


@dataclass
class Exchange:
    """All that is known of a request beside its body, and the way to answer it."""

    send: Send
    record: RequestRecord
    route: Route = "invocations"
    headers: Mapping[str, str] = field(default_factory=dict)
    client_left: threading.Event = field(default_factory=threading.Event)
    adapt_format: Callable[[Format], Format] | None = None  # adds a host's defaults to a format of text generation
    is_in_batch: bool = False  # whether it is one record of a batch transform, and so is answered whole
    renderer: type[Renderer] | None = None  # writes its errors, once the body has shown its format

    def answer(self, reply: Any) -> Cancel:
        """Send a reply that took no model to write."""
        self.send(whole_reply(reply, self.record))
        return _cancel_nothing

    def refuse(self, error: Exception) -> Cancel:
        """Send the error of a request that never reached the model."""
        self.send(refuse(error, self.renderer or ROUTE_RENDERERS[self.route], self.record))
        return _cancel_nothing


def _cancel_nothing() -> None:
    """Cancel a request that was answered or refused at once."""
