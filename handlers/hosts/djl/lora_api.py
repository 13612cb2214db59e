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
from handlers.services.generation import text_service
from utilities.errors import LoadError, RequestError
from utilities.lora.registry import Adapters
from utilities.output_formatting import error_chunk
from utilities.serving.djl_messages import add_frame, new_output, plain_output
from utilities.types import Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output


def register_adapter(inputs: Input) -> Any:
    """Load the adapter in the folder `src`.

    DJL refuses to register a name twice, but only after this call. So here such a name must keep its weights.
    """
    name, folder = _name_and_folder(inputs)
    journal = Dispatcher.current().adapter_journal
    if journal and journal.folder(name) not in (None, folder) and name in _adapters().names:
        return _reply(_error_output(f"The adapter {name!r} is registered already. Update it instead", 409))
    return update_adapter(inputs)


def update_adapter(inputs: Input) -> Any:
    """Load the adapter again, even if its folder is the same. If that fails, its earlier weights stay in use."""
    name, folder = _name_and_folder(inputs)
    if Dispatcher.current().async_mode:
        return _register_async(name, folder)
    try:
        _adapters().register(name, folder)
    except LoadError as error:
        return _error_output(str(error))
    _record(name)
    return _success_output(f"Adapter {name} registered")


async def _register_async(name: str, folder: Path) -> Output:
    """Load an adapter without blocking the event loop.

    In async mode DJL may answer 200 without waiting. So the name is registered and recorded before the load ends, and
    the reason for a failure also reaches the requests for a new adapter, or the list of models for an updated one.
    """
    try:
        loading = _adapters().begin(name, folder)
        _record(name)
        try:
            await asyncio.wrap_future(loading)
        finally:
            _record(name)  # a failed update has put the earlier folder back
    except LoadError as error:
        return _error_output(str(error))
    return _success_output(f"Adapter {name} registered")


def unregister_adapter(inputs: Input) -> Any:
    """Remove an adapter. This also succeeds for a name that this worker lacks, so that DJL can forget it too."""
    name = str(inputs.get_property("name"))
    _adapters().unregister(name)
    _record(name)
    return _reply(_success_output(f"Adapter {name} unregistered"))


def _name_and_folder(inputs: Input) -> tuple[str, Path]:
    return str(inputs.get_property("name")), Path(inputs.get_property("src") or "").expanduser().absolute()


def _reply(output: Output) -> Any:
    return _as_coroutine(output) if Dispatcher.current().async_mode else output


async def _as_coroutine(output: Output) -> Output:
    return output


def _adapters() -> Adapters:
    dispatcher = Dispatcher.current()
    generator = text_service(dispatcher.model) if dispatcher.model else None
    if generator is None:
        name = type(dispatcher.service).__name__
        raise LoadError(f"{name} is not a TextGenerationService and calls no load_model, so it has no adapters")
    return generator.adapters


def _record(name: str) -> None:
    if journal := Dispatcher.current().adapter_journal:
        journal.record(name, _adapters().folder(name))


def _error_output(message: str, status: int = 400) -> Output:
    return _to_output(error_chunk(RequestError(message, status)))


def _success_output(message: str) -> Output:
    return _to_output(Chunk(json.dumps({"status": message}) + "\n")).set_message(message)


def _to_output(chunk: Chunk) -> Output:
    return add_frame(new_output(), chunk) if Dispatcher.current().async_mode else plain_output(chunk)
