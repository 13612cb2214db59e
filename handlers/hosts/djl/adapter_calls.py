"""DJL's adapter API. Java calls these by name, with the adapter's `name` and `src` as properties."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handlers.djl_messages import add_frame, new_output, whole_output
from handlers.hosts.djl.dispatch import loaded_modes
from handlers.service import TextGenerationService
from utilities.errors import LoadError, RequestError
from utilities.exchange import Chunk
from utilities.model.adapters import Adapters
from utilities.output_formatting import error_chunk

if TYPE_CHECKING:
    from djl_python import Input, Output


def register_adapter(inputs: Input) -> Any:
    """A coroutine under DJL's async engine, and an `Output` otherwise. A name that is taken is replaced."""
    name, folder = _name(inputs), Path(inputs.get_property("src") or "").expanduser()
    done = f"Adapter {name} registered"

    async def without_a_waiting_caller() -> Output:
        """Java may have answered 200 already, so a refusal must also reach the requests that name the adapter."""
        try:
            await asyncio.wrap_future(_adapters().begin(name, folder))
        except LoadError as error:
            return add_frame(new_output(), _refusal(error))
        return await _framed(done)

    if loaded_modes().asynchronous:
        return without_a_waiting_caller()
    try:
        _adapters().register(name, folder)
    except LoadError as error:
        return whole_output(_refusal(error))
    return new_output().set_message(done)


def update_adapter(inputs: Input) -> Any:
    """The folder is read again, even if it is the same one."""
    return register_adapter(inputs)


def unregister_adapter(inputs: Input) -> Any:
    """Also succeeds for a name that a restarted worker no longer has, so that DJL can forget it too."""
    name = _name(inputs)
    _adapters().unregister(name)
    done = f"Adapter {name} unregistered"
    return _framed(done) if loaded_modes().asynchronous else new_output().set_message(done)


def _adapters() -> Adapters:
    service = loaded_modes().service
    if not isinstance(service, TextGenerationService):
        raise LoadError(f"{type(service).__name__} is not a TextGenerationService, so it has no adapters")
    return service.adapters


def _name(inputs: Input) -> str:
    return str(inputs.get_property("name"))


def _refusal(error: LoadError) -> Chunk:
    return error_chunk(RequestError(str(error)))


async def _framed(message: str) -> Output:
    return add_frame(new_output().set_message(message), Chunk(json.dumps({"status": message}) + "\n"))
