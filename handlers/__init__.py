"""Text-generation handlers for DJL Serving. docs/python.md lists the public names."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handlers.dataset_map.server import InferenceServer
    from handlers.hosts.djl import create_handle
    from handlers.hosts.llm import LLM
    from handlers.service import TextGenerationService
    from utilities.hooks import input_formatter, output_formatter

__all__ = ["LLM", "InferenceServer", "TextGenerationService", "create_handle", "input_formatter", "output_formatter"]

_MODULES = {
    "InferenceServer": "handlers.dataset_map.server",
    "LLM": "handlers.hosts.llm",
    "TextGenerationService": "handlers.service",
    "create_handle": "handlers.hosts.djl",
    "input_formatter": "utilities.hooks",
    "output_formatter": "utilities.hooks",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `djl-llm --help` and the DJL launcher do not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'handlers' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
