"""What every model family shares. Only the helpers for JumpStart scripts, which are listed here, are public."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from utilities.scripts.helpers import (
        add_stopping_criteria_to_model_kwargs,
        format_djl_output,
        generate_text,
        get_torch_dtype_from_str,
        model_output_to_batch_output,
        process_input,
    )

__all__ = [
    "add_stopping_criteria_to_model_kwargs",
    "format_djl_output",
    "generate_text",
    "get_torch_dtype_from_str",
    "model_output_to_batch_output",
    "process_input",
]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that the rest of the package does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'utilities' has no attribute {name!r}")
    return getattr(import_module("utilities.scripts.helpers"), name)
