"""Run under DJL Serving. This package has the entry points for each of its modes, and a launcher for its server."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from handlers.hosts.djl.worker import is_worker
from handlers.hosts.garbage import importing

if TYPE_CHECKING:
    from handlers.hosts.djl.dispatch import create_handle, handle
    from handlers.hosts.djl.lora_api import register_adapter, unregister_adapter, update_adapter

__all__ = ["create_handle", "handle", "register_adapter", "unregister_adapter", "update_adapter"]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the launcher does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.lora_api" if name.endswith("_adapter") else f"{__name__}.dispatch"
    is_starting = is_worker(sys.argv) and f"{__name__}.dispatch" not in sys.modules  # `lora_api` imports that too
    with importing() if is_starting else nullcontext():
        return getattr(import_module(module), name)
