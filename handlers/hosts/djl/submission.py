"""Start a request without waiting for it, as the async and rolling modes must."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from handlers.service import TextGenerationService
from utilities import djl_messages
from utilities.errors import as_request_error
from utilities.output_formatting import error_chunk
from utilities.types import Cancel, Chunk, Send

if TYPE_CHECKING:
    from djl_python import Input, Output

Start: TypeAlias = Callable[["Input", Send], Cancel]


class Service(Protocol):
    initialized: bool

    def initialize(self, properties: Mapping[str, Any]) -> None: ...

    def inference(self, inputs: Input) -> Output: ...


def starter_for(service: Service) -> Start:
    """Straight to the engine, unless the service has an `inference` of its own, which then runs on a thread."""
    if not isinstance(service, TextGenerationService):
        return partial(_start_inference, service, ThreadPoolExecutor(1))  # it never promised to be thread-safe
    if getattr(service.inference, "__func__", None) is TextGenerationService.inference:
        return partial(djl_messages.start, submit=service.submit)
    # A thread for all that the engine admits, and one more to tell the rest so.
    threads = service.settings.max_rolling_batch_size + service.settings.max_queued_requests + 1
    return partial(_start_inference, service, ThreadPoolExecutor(threads))


def _start_inference(service: Service, pool: ThreadPoolExecutor, inputs: Input, send: Send) -> Cancel:
    cancelled, send = threading.Event(), djl_messages.in_pieces(send)

    def relay() -> None:
        started = False
        try:
            for chunk in djl_messages.chunks_of(service.inference(inputs)):
                if cancelled.is_set():
                    return
                send(chunk)
                started = True
        except Exception as error:
            failure = error_chunk(as_request_error(error))
            send(Chunk(failure.data) if started else failure)

    pool.submit(relay)
    return cancelled.set
