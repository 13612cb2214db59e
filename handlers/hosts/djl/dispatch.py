"""Load the service on DJL's first call, and serve later calls in the mode that DJL runs in.

In async mode DJL awaits `handle` once for each request. In rolling-batch mode it polls `handle` with all the open
requests. In plain mode it makes one blocking call for a request, or for a dynamic batch of them.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.degree import initialize_service
from handlers.hosts.djl.lora_bodies import adapter_call_in, submit_or_manage
from handlers.hosts.djl.lora_journal import AdapterJournal
from handlers.hosts.djl.metrics import start_reporting
from handlers.hosts.djl.pacing import take_turns
from handlers.hosts.djl.properties import repair_encoding, without_default_batch_size
from handlers.hosts.djl.rolling_batch import RollingBatch
from handlers.hosts.djl.sending import with_callbacks
from handlers.hosts.djl.stream_end import guard_stream_end
from handlers.hosts.djl.submission import Service, inherits_inference, make_submitter
from handlers.hosts.djl.watchdog import Watchdog
from handlers.hosts.djl.worker import MANAGEMENT_PORT_VARIABLE, exit_for_restart, is_worker
from handlers.hosts.garbage import settle_garbage_collector
from handlers.hosts.management.adapter_manager import AdapterManager
from handlers.hosts.management.metrics_port import MAX_WORKERS, serve_metrics
from handlers.hosts.script import last_loaded_model
from handlers.hosts.streaming import stream_chunks
from handlers.services.base import BaseService, ModelService
from handlers.services.families import model_service_for, with_other_models
from utilities.errors import LoadError
from utilities.loading.unused_options import report_overridden_variables
from utilities.serving.djl_messages import add_frame, dynamic_batch_output, is_dynamic_batch, new_output, plain_output
from utilities.system.api_key import KEY_VARIABLE, requires_key
from utilities.system.timeline import START
from utilities.types import Chunk, wait_for_chunks

if TYPE_CHECKING:
    from djl_python import Input, Output


class Dispatcher:
    """Initializes a service, and passes DJL's calls to it in the form that DJL's mode needs."""

    # The one that loaded last. DJL's adapter calls do not say which `handle` they are for, but a worker has only one.
    _current: Dispatcher | None = None

    def __init__(self, service: Service, properties: Mapping[str, Any], async_mode: bool) -> None:
        rolling_batch = properties.get("rolling_batch", "disable") != "disable"
        dynamic_batch = int(properties.get("batch_size", 1)) > 1
        if [async_mode, rolling_batch, dynamic_batch].count(True) > 1:
            raise LoadError(
                "DJL can run only one of option.async_mode=true, option.rolling_batch (any value but disable) "
                "and a batch_size above 1"
            )
        if requires_key() and not isinstance(service, BaseService):
            raise LoadError(f"{KEY_VARIABLE} is set, but only a TextGenerationService or EmbeddingService checks it")
        self.adapter_journal = AdapterJournal(properties) if is_worker(sys.argv) else None
        if self.adapter_journal and not self.adapter_journal.is_empty:  # the options' adapters may have been retired
            properties = {**properties, "strict_adapters": "false"}
        if not service.initialized:
            if isinstance(service, ModelService) and inherits_inference(service):
                service = with_other_models(service, properties)
            initialize_service(service, properties)

        self.service = service
        # The model of ours that the service is, or that a script has loaded.
        self.model = service if isinstance(service, BaseService) else last_loaded_model()
        self.async_mode = async_mode
        self.adapter_manager = AdapterManager(self.model) if self.model else None
        self._watchdog: Watchdog | None = None
        self._stream_numbers = count()
        if self.model and is_worker(sys.argv):
            self._set_up_worker(self.model)
            self._open_management_port(self.model, rolling_batch)
        self._submit = make_submitter(service, self.model)
        if self.adapter_manager:
            self._submit = partial(submit_or_manage, self.adapter_manager, self._submit)
        self._rolling_batch = RollingBatch(self._submit) if rolling_batch else None
        Dispatcher._current = self

    @classmethod
    def current(cls) -> Dispatcher:
        if cls._current is None:
            raise LoadError("The model is not loaded yet")
        return cls._current

    def _set_up_worker(self, service: BaseService) -> None:
        """Do what is right only in a process that DJL owns, and not in a program that calls `handle` itself."""
        service.failure.add_done_callback(lambda _: exit_for_restart())
        start_reporting(service.registry, service.settings.metrics_interval)
        serve_metrics(service.registry, service.settings, ports=MAX_WORKERS)
        if self.adapter_manager and self.adapter_journal:
            for generator in self.adapter_manager.generators:
                self.adapter_journal.follow(generator.settings.model_name, generator.adapters)
            self.adapter_manager.catch_up = self.adapter_journal.catch_up
            self.adapter_manager.catch_up()
        self._watchdog = Watchdog()
        START.begin("warm-up")
        service.warm_up()
        settle_garbage_collector()
        START.report()

    def _open_management_port(self, service: BaseService, rolling_batch: bool) -> None:
        """Serve the management port, if `djl-llm serve` started DJL."""
        if self.adapter_manager and (port := os.environ.get(MANAGEMENT_PORT_VARIABLE)):
            from handlers.hosts.djl.management_port import serve_management  # a package's image may lack Starlette

            # DJL drops `?adapter=` from a rolling batch anyway, and there a call of its own could stall the streams.
            djl_url = os.environ["SERVING_MANAGEMENT_ADDRESS"]
            serve_management(service, self.adapter_manager, int(port), djl_url, tells_djl=not rolling_batch)

    def call(self, inputs: Input) -> Output:
        """Serve one call in rolling-batch or plain mode."""
        if self.adapter_manager:
            self.adapter_manager.catch_up()
        if self._rolling_batch:
            return self._rolling_batch.step(inputs)
        is_batch = is_dynamic_batch(inputs)
        requests = inputs.get_batches() if is_batch else [inputs]
        if self.adapter_manager and any(map(adapter_call_in, requests)):
            replies = [wait_for_chunks(partial(self._submit, request)) for request in requests]
            return dynamic_batch_output(replies) if is_batch else plain_output(next(replies[0]))
        return guard_stream_end(self.service.inference(inputs))

    async def stream_frames(self, inputs: Input) -> AsyncIterator[Output]:
        """Serve one request in async mode."""
        if self.adapter_manager:
            self.adapter_manager.catch_up()
        stream = next(self._stream_numbers)
        is_watched = False
        async for chunks in stream_chunks(partial(self._submit, inputs)):
            for chunk in chunks:  # a frame holds one, because some clients drop a write that holds two records
                frame = add_frame(new_output(), chunk)
                if self._watchdog and chunk.failure_record and not chunk.last:
                    failure = add_frame(new_output(), Chunk(chunk.failure_record))
                    frame = with_callbacks(frame, before=[partial(self._watchdog.watch, stream, frame, failure)])
                    is_watched = True
                elif self._watchdog and is_watched and chunk.last:
                    frame = with_callbacks(frame, after=[partial(self._watchdog.forget, stream)])
                yield frame


def create_handle(service: Service) -> Callable[[Input], Any]:
    """Return a DJL entry point for any object with `initialized`, `initialize(properties)` and `inference(inputs)`."""
    return _make_handle(lambda _: service)


def _make_handle(choose_service: Callable[[Mapping[str, Any]], Service]) -> Callable[[Input], Any]:
    """Return a DJL entry point that chooses and loads its service on the first call."""
    dispatcher: Dispatcher | None = None

    def load_once(inputs: Input, async_mode: bool) -> Dispatcher:
        nonlocal dispatcher
        if dispatcher is None:
            properties = _read_options(inputs)
            dispatcher = Dispatcher(choose_service(properties), properties, async_mode)
        return dispatcher

    async def handle_async(inputs: Input) -> AsyncIterator[Output] | None:
        loaded = load_once(inputs, async_mode=True)
        return None if _is_warm_up(inputs) else take_turns(loaded.stream_frames(inputs))

    def handle(inputs: Input) -> Any:
        """Return a coroutine under DJL's async engine, which awaits it, and an `Output` otherwise."""
        if _is_async_call(inputs, dispatcher):
            return handle_async(inputs)
        loaded = load_once(inputs, async_mode=False)
        return None if _is_warm_up(inputs) else loaded.call(inputs)

    return handle


def _read_options(first_call: Input) -> dict[str, Any]:
    """Return the options that DJL sends with its first call. The properties of later calls are a client's headers."""
    # DJL adds model.py's formatters as callables, one of them under the name of the option `output_formatter`.
    # `Formatters` takes them from the module itself, because DJL leaves that one out when the option is set.
    properties = {key: value for key, value in first_call.get_properties().items() if not callable(value)}
    properties = without_default_batch_size(repair_encoding(properties))
    report_overridden_variables(properties)
    return properties


def _is_async_call(inputs: Input, dispatcher: Dispatcher | None) -> bool:
    """Whether DJL's async engine is calling.

    A running event loop is not proof: a notebook has one too, and a caller there expects an `Output`.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    if dispatcher is not None:
        return dispatcher.async_mode
    return str(inputs.get_property("async_mode")).lower() == "true"


def _is_warm_up(inputs: Input) -> bool:
    """Whether this is DJL's empty call at load. A client's empty form has no content either, but has a content type."""
    return bool(inputs.is_empty()) and inputs.get_property("content-type") is None


handle = _make_handle(model_service_for)
