"""Implement DJL's API for LoRA adapters.

DJL calls these functions by name, with the adapter's `name` and `src` as properties, and the query as content. Like
`handle`, each returns a coroutine in async mode, and an `Output` otherwise. DJL keeps a list of adapters of its own,
by which it answers 404 before a call and 409 after one.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.dispatch import Dispatcher
from handlers.hosts.djl.worker import ONLY_FOR_THE_LIST
from handlers.hosts.management.adapter_manager import AdapterManager
from utilities.errors import LoadError, RequestError
from utilities.output_formatting import error_chunk
from utilities.serving.djl_messages import add_frame, new_output, plain_output
from utilities.types import Chunk

if TYPE_CHECKING:
    from djl_python import Input, Output

logger = logging.getLogger(__name__)


def register_adapter(inputs: Input) -> Any:
    """Load the adapter in the folder `src`. One that is loaded from there already only joins DJL's list."""
    return _answer(_register_found if inputs.is_empty() else _register, inputs, "registered")


def update_adapter(inputs: Input) -> Any:
    """Load the adapter again, even if its folder is the same. If that fails, its earlier weights stay in use."""
    return _answer(_load, inputs, "updated")


def unregister_adapter(inputs: Input) -> Any:
    """Remove an adapter. This also succeeds for a name that this worker lacks, so that DJL can forget it too."""
    return _answer(_unregister, inputs, "unregistered")


def _register(manager: AdapterManager, name: str, inputs: Input) -> Future[None] | None:
    if inputs.contains_key(ONLY_FOR_THE_LIST):
        return None
    journal, owner = Dispatcher.current().adapter_journal, manager.owner(name)
    folder = manager.folder_for(inputs.get_property("src") or "")
    if owner and owner.adapters.is_taken(name):
        if os.path.realpath(folder) == os.path.realpath(str(owner.adapters.folder(name))):
            owner.adapters.report(name)
            return None
        if journal and journal.has(name):  # otherwise it is one from the start that DJL does not know, and accepts
            raise RequestError(f"The adapter {name!r} already exists. Update it instead", 409)
    return _load(manager, name, inputs)


def _register_found(manager: AdapterManager, name: str, inputs: Input) -> None:
    """Register an entry that DJL found in `adapters/` at its start, which is the only call that has no query.

    The model has usually loaded it by now. It may also be a stray file, and any error would make DJL stop the worker.
    """
    folder = Path(inputs.get_property("src"))
    if owner := manager.owner(name):
        owner.adapters.report(name)
    elif manager.generators and folder.is_dir() and not name.startswith("."):
        with suppress(RequestError):
            manager.begin(name, folder)


def _load(manager: AdapterManager, name: str, inputs: Input) -> Future[None] | None:
    """Load an adapter, or in async mode start to.

    There DJL usually answers 200 without waiting. So the reason for a failure is kept, for the requests that name a
    new adapter, and for the list of models.
    """
    folder = manager.folder_for(inputs.get_property("src") or "")
    model = inputs.get_as_string("model") if inputs.contains_key("model") else None
    if Dispatcher.current().async_mode:
        return manager.begin(name, folder, model, replace=True)
    manager.load(name, folder, model, replace=True)
    return None


def _unregister(manager: AdapterManager, name: str, inputs: Input) -> None:
    if owner := manager.owner(name):
        owner.adapters.unregister(name)


def _answer(action: Callable[[AdapterManager, str, Input], Future[None] | None], inputs: Input, verb: str) -> Any:
    """Do `action` now, so that the next request sees it, and reply once any load that it returns has ended."""
    dispatcher, name = Dispatcher.current(), str(inputs.get_property("name"))
    message = f"Adapter {inputs.get_property('alias') or name} {verb}"
    chunk, loading = Chunk(json.dumps({"status": message}) + "\n"), None
    try:
        if dispatcher.adapter_manager is None:
            kind = type(dispatcher.service).__name__
            raise RequestError(f"{kind} is not a TextGenerationService and calls no load_model, so it has no adapters")
        loading = action(dispatcher.adapter_manager, name, inputs)
    except RequestError as error:
        logger.error("The adapter %r was not %s: %s", name, verb, error)  # DJL may have answered 200 already
        chunk = error_chunk(error)
    if dispatcher.async_mode:
        return _reply_when_loaded(chunk, loading)
    return plain_output(chunk) if chunk.error else plain_output(chunk).set_message(message)


async def _reply_when_loaded(chunk: Chunk, loading: Future[None] | None) -> Output:
    try:
        if loading:
            await asyncio.wrap_future(loading)
    except LoadError as error:
        chunk = error_chunk(RequestError(str(error)))
    return add_frame(new_output(), chunk)
