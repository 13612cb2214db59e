"""Text-generation handlers for DJL Serving. docs/python.md lists the public names."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handlers.hosts.djl import create_handle
    from handlers.hosts.in_process import LLM
    from handlers.mapping.server import InferenceServer
    from handlers.service import TextGenerationService
    from utilities.formatters import input_formatter, output_formatter

__all__ = ["LLM", "InferenceServer", "TextGenerationService", "create_handle", "input_formatter", "output_formatter"]

_MODULES = {
    "InferenceServer": "handlers.mapping.server",
    "LLM": "handlers.hosts.in_process",
    "TextGenerationService": "handlers.service",
    "create_handle": "handlers.hosts.djl",
    "input_formatter": "utilities.formatters",
    "output_formatter": "utilities.formatters",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `djl-llm --help` and the DJL launcher do not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'handlers' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
