"""Submit a DJL request to a service without waiting for it, as the async and rolling-batch modes must."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from handlers.services.base import BaseService
from utilities.errors import as_request_error
from utilities.output_formatting import error_chunk
from utilities.scripts.turns import taking_turn
from utilities.serving import djl_messages
from utilities.types import Cancel, Chunk, Send

if TYPE_CHECKING:
    from djl_python import Input, Output

SubmitInput: TypeAlias = Callable[["Input", Send], Cancel]


class Service(Protocol):
    """What `create_handle` needs of a service. It has the shape of DJL's own `HuggingFaceService`."""

    initialized: bool

    def initialize(self, properties: Mapping[str, Any]) -> None: ...

    def inference(self, inputs: Input) -> Output: ...


def make_submitter(service: Service, model: BaseService | None) -> SubmitInput:
    """Return the function that submits a request to this service. `model` is the one of ours that it is or uses.

    Requests go straight to the engine, unless the service has an `inference` of its own. That blocks, so it runs on a
    thread. Only a subclass of ours has to be thread-safe, and the requests to any other service take turns.
    """
    if model is None:
        return partial(_submit_to_thread, service, ThreadPoolExecutor(1), nullcontext)
    if service is model and inherits_inference(service):
        return partial(djl_messages.submit_input, submit=model.submit)
    # A thread for each request that the engine can admit, and one more to refuse the others.
    threads = model.settings.max_open_sequences + 1
    guard = nullcontext if service is model else partial(taking_turn, threading.Lock())
    return partial(_submit_to_thread, service, ThreadPoolExecutor(threads), guard)


def inherits_inference(service: Service) -> bool:
    return getattr(service.inference, "__func__", None) is BaseService.inference


def _submit_to_thread(
    service: Service,
    pool: ThreadPoolExecutor,
    guard: Callable[[], AbstractContextManager[Any]],
    inputs: Input,
    send: Send,
) -> Cancel:
    """Call the service's `inference` on the pool, within `guard`, and pass what it returns to `send` as chunks."""
    cancelled = threading.Event()
    send = djl_messages.split_long_chunks(send)

    def run_inference() -> None:
        stream_started = False
        try:
            with guard():
                if cancelled.is_set():  # while it waited for its turn
                    return
                for chunk in djl_messages.output_to_chunks(service.inference(inputs)):
                    if cancelled.is_set():
                        return
                    send(chunk)
                    stream_started = True
        except Exception as error:
            failure = error_chunk(as_request_error(error))
            # Once a stream has started its status is fixed, so the error goes out as ordinary data.
            send(Chunk(failure.data) if stream_started else failure)

    pool.submit(run_inference)
    return cancelled.set
