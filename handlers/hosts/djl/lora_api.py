"""DJL's adapter API. Java calls these by name, with the adapter's `name` and `src` as properties."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.dispatch import loaded_modes
from handlers.service import TextGenerationService
from utilities.djl_messages import add_frame, new_output, whole_output
from utilities.errors import LoadError, RequestError
from utilities.lora.registry import Adapters
from utilities.output_formatting import error_chunk
from utilities.types import Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output


def register_adapter(inputs: Input) -> Any:
    """A coroutine under DJL's async engine, and an `Output` otherwise. A name that is taken is replaced."""
    name, folder = str(inputs.get_property("name")), Path(inputs.get_property("src") or "").expanduser()

    async def without_a_waiting_caller() -> Output:
        """Java may have answered 200 already, so a refusal must also reach the requests that name the adapter."""
        try:
            loading = _adapters().begin(name, folder)
            _remember(name, folder)
            await asyncio.wrap_future(loading)
        except LoadError as error:
            return _refusal(error)
        return _success(f"Adapter {name} registered")

    if loaded_modes().asynchronous:
        return without_a_waiting_caller()
    try:
        _adapters().register(name, folder)
    except LoadError as error:
        return _refusal(error)
    _remember(name, folder)
    return _success(f"Adapter {name} registered")


def update_adapter(inputs: Input) -> Any:
    """The folder is read again, even if it is the same one."""
    return register_adapter(inputs)


def unregister_adapter(inputs: Input) -> Any:
    """Also succeeds for a name that this worker does not have, so that DJL can forget it too."""
    name = str(inputs.get_property("name"))
    _adapters().unregister(name)
    _remember(name, None)
    done = _success(f"Adapter {name} unregistered")
    return asyncio.sleep(0, result=done) if loaded_modes().asynchronous else done


def _adapters() -> Adapters:
    service = loaded_modes().service
    if not isinstance(service, TextGenerationService):
        raise LoadError(f"{type(service).__name__} is not a TextGenerationService, so it has no adapters")
    return service.adapters


def _remember(name: str, folder: Path | None) -> None:
    if memory := loaded_modes().adapter_memory:
        memory.note(name, folder)


def _refusal(error: LoadError) -> Output:
    return _output(error_chunk(RequestError(str(error))))


def _success(message: str) -> Output:
    return _output(Chunk(json.dumps({"status": message}) + "\n")).set_message(message)


def _output(chunk: Chunk) -> Output:
    return add_frame(new_output(), chunk) if loaded_modes().asynchronous else whole_output(chunk)
