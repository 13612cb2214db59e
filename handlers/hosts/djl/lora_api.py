"""Implement DJL's API for LoRA adapters.

DJL calls these functions by name, with the adapter's `name` and `src` as properties. Like `handle`, each returns a
coroutine in async mode, and an `Output` otherwise.
"""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.dispatch import Dispatcher
from handlers.service import TextGenerationService
from utilities.djl_messages import add_frame, new_output, plain_output
from utilities.errors import LoadError, RequestError
from utilities.lora.registry import Adapters
from utilities.output_formatting import error_chunk
from utilities.types import Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output


def register_adapter(inputs: Input) -> Any:
    """Load the adapter in the folder `src`. One that is already registered under its name is replaced."""
    name = str(inputs.get_property("name"))
    folder = Path(inputs.get_property("src") or "").expanduser()
    if Dispatcher.current().async_mode:
        return _register_async(name, folder)
    try:
        _adapters().register(name, folder)
    except LoadError as error:
        return _error_output(error)
    _record(name, folder)
    return _success_output(f"Adapter {name} registered")


async def _register_async(name: str, folder: Path) -> Output:
    """Load an adapter without blocking the event loop.

    In async mode DJL may answer 200 without waiting. So the name is registered and recorded before the load ends, and
    the reason for a failed load also reaches the requests that name the adapter.
    """
    try:
        loading = _adapters().begin(name, folder)
        _record(name, folder)
        await asyncio.wrap_future(loading)
    except LoadError as error:
        return _error_output(error)
    return _success_output(f"Adapter {name} registered")


def update_adapter(inputs: Input) -> Any:
    """Load the adapter again, even if its folder is the same."""
    return register_adapter(inputs)


def unregister_adapter(inputs: Input) -> Any:
    """Remove an adapter. This also succeeds for a name that this worker lacks, so that DJL can forget it too."""
    name = str(inputs.get_property("name"))
    _adapters().unregister(name)
    _record(name, None)
    output = _success_output(f"Adapter {name} unregistered")
    return _as_coroutine(output) if Dispatcher.current().async_mode else output


async def _as_coroutine(output: Output) -> Output:
    return output


def _adapters() -> Adapters:
    dispatcher = Dispatcher.current()
    if not isinstance(dispatcher.model, TextGenerationService):
        name = type(dispatcher.service).__name__
        raise LoadError(f"{name} is not a TextGenerationService and calls no load_model, so it has no adapters")
    return dispatcher.model.adapters


def _record(name: str, folder: Path | None) -> None:
    if journal := Dispatcher.current().adapter_journal:
        journal.record(name, folder)


def _error_output(error: LoadError) -> Output:
    return _to_output(error_chunk(RequestError(str(error))))


def _success_output(message: str) -> Output:
    return _to_output(Chunk(json.dumps({"status": message}) + "\n")).set_message(message)


def _to_output(chunk: Chunk) -> Output:
    return add_frame(new_output(), chunk) if Dispatcher.current().async_mode else plain_output(chunk)
