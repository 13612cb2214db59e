"""Load the service on DJL's first call, and route the later ones by mode."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from handlers.families import service_for
from handlers.hosts.djl.lora_replay import AdapterMemory
from handlers.hosts.djl.metrics import start_reporting
from handlers.hosts.djl.properties import as_written
from handlers.hosts.djl.rolling_batch import RollingBatch
from handlers.hosts.djl.server import is_worker
from handlers.hosts.djl.stream_end import with_lone_end
from handlers.hosts.djl.submission import Service, starter_for
from handlers.hosts.streaming import stream_chunks
from handlers.service import TextGenerationService
from utilities.api_key import KEY_VARIABLE, api_key
from utilities.djl_messages import add_frame, new_output
from utilities.errors import LoadError
from utilities.settings import report_overridden_variables

if TYPE_CHECKING:
    from djl_python import Input, Output

LAST_REPLIES_SECONDS = 1

_loaded: list[Modes] = []  # in a worker there is one, and DJL's adapter calls do not say which handle they are for


def loaded_modes() -> Modes:
    if not _loaded:
        raise LoadError("The model is not loaded yet")
    return _loaded[-1]


def create_handle(service: Service) -> Callable[[Input], Any]:
    """A DJL entry point for anything with `initialized`, `initialize(properties)` and `inference(inputs)`."""
    return _handle_for(lambda _: service)


def _handle_for(choose_service: Callable[[Mapping[str, Any]], Service]) -> Callable[[Input], Any]:
    modes: Modes | None = None

    def loaded(inputs: Input, asynchronous: bool) -> Modes:
        nonlocal modes
        if modes is None:  # settings come with the first call alone: later properties are a client's headers
            # DJL adds model.py's formatters, one under the name of an option. We find them ourselves.
            properties = as_written(
                {key: value for key, value in inputs.get_properties().items() if not callable(value)}
            )
            report_overridden_variables(properties)
            modes = Modes(choose_service(properties), properties, asynchronous)
            _loaded[:] = [modes]
        return modes

    async def handle_async(inputs: Input) -> AsyncIterator[Output] | None:
        ready = loaded(inputs, asynchronous=True)
        return None if _is_warm_up(inputs) else ready.frames(inputs)

    def handle(inputs: Input) -> Any:
        """A coroutine under DJL's async engine, which awaits it, and an `Output` otherwise."""
        if _in_async_engine(inputs, modes):
            return handle_async(inputs)
        ready = loaded(inputs, asynchronous=False)
        return None if _is_warm_up(inputs) else with_lone_end(ready.call(inputs))

    return handle


class Modes:
    def __init__(self, service: Service, properties: Mapping[str, Any], asynchronous: bool) -> None:
        rolling = properties.get("rolling_batch", "disable") != "disable"
        if asynchronous + rolling + (int(properties.get("batch_size", 1)) > 1) > 1:
            raise LoadError(
                "DJL can run only one of option.async_mode=true, option.rolling_batch (any value but disable) "
                "and a batch_size above 1"
            )
        if api_key() and not isinstance(service, TextGenerationService):
            raise LoadError(f"{KEY_VARIABLE} is set, but only a TextGenerationService checks it")
        if not service.initialized:
            service.initialize(properties)
        self.adapter_memory: AdapterMemory | None = None
        if isinstance(service, TextGenerationService):
            service.failure.add_done_callback(lambda _: _have_djl_restart_us())
            if is_worker(sys.argv):  # and not a program that calls `handle` itself
                start_reporting(service.metrics.registry, service.settings.metrics_interval)
                self.adapter_memory = AdapterMemory()
                self.adapter_memory.replay(service.adapters)
        self.service, self.asynchronous = service, asynchronous
        self._start = starter_for(service)
        self.call: Callable[[Input], Output] = RollingBatch(self._start).step if rolling else service.inference

    async def frames(self, inputs: Input) -> AsyncIterator[Output]:
        async for chunk in stream_chunks(partial(self._start, inputs)):
            yield add_frame(new_output(), chunk)


def _have_djl_restart_us() -> None:
    threading.Timer(LAST_REPLIES_SECONDS, os._exit, [1]).start()


def _in_async_engine(inputs: Input, modes: Modes | None) -> bool:
    """A running loop is not enough: a notebook has one too, and its caller expects an `Output`."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return modes.asynchronous if modes else str(inputs.get_property("async_mode")).lower() == "true"


def _is_warm_up(inputs: Input) -> bool:
    """An empty form from a client has no content either, but it has a content type."""
    return bool(inputs.is_empty()) and inputs.get_property("content-type") is None


handle = _handle_for(service_for)
