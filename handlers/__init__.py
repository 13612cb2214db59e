"""Handlers for DJL Serving that generate, embed, rerank and classify. docs/python.md lists the public names."""

from __future__ import annotations

import logging
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handlers.dataset_map.server import InferenceServer
    from handlers.hosts.djl import create_handle
    from handlers.hosts.llm import LLM
    from handlers.hosts.script import load_model
    from handlers.llama import llama_spec
    from handlers.services.embedding import EmbeddingService
    from handlers.services.generation import TextGenerationService
    from utilities.formatters.hooks import input_formatter, output_formatter
    from utilities.kernels.interface import Attention
    from utilities.model.positions import rope_from_config
    from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, unsupported

__all__ = [
    "LLM",
    "Attention",
    "DecoderSpec",
    "EmbeddingService",
    "InferenceServer",
    "LayerSpec",
    "TextGenerationService",
    "WeightNames",
    "create_handle",
    "input_formatter",
    "llama_spec",
    "load_model",
    "output_formatter",
    "rope_from_config",
    "unsupported",
]

_MODULES = {
    "EmbeddingService": "handlers.services.embedding",
    "InferenceServer": "handlers.dataset_map.server",
    "LLM": "handlers.hosts.llm",
    "TextGenerationService": "handlers.services.generation",
    "create_handle": "handlers.hosts.djl",
    "input_formatter": "utilities.formatters.hooks",
    "load_model": "handlers.hosts.script",
    "output_formatter": "utilities.formatters.hooks",
    # For a user's own model family.
    "Attention": "utilities.kernels.interface",
    "DecoderSpec": "utilities.model.spec",
    "LayerSpec": "utilities.model.spec",
    "WeightNames": "utilities.model.spec",
    "llama_spec": "handlers.llama",
    "rope_from_config": "utilities.model.positions",
    "unsupported": "utilities.model.spec",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `djl-llm --help` and the DJL launcher do not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'handlers' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def _check_for_name_clashes() -> None:
    """Report a module of the user's that has the name of one of our two packages.

    DJL searches the model directory before the installed packages, so a utilities.py there hides ours. A handlers.py
    would hide this very file, so the shipped model.py checks for that.
    """
    spec = find_spec("utilities")
    if spec is None:
        return
    folders = list(spec.submodule_search_locations or ())
    if not any(Path(folder, "input_processing.py").is_file() for folder in folders):
        culprit = folders[0] if folders else spec.origin
        raise ImportError(f"{culprit} hides the package 'utilities' of djl-llm-handlers. Rename it, and its imports")

    # Where our packages were copied into the model directory, it is the user's file that is hidden.
    for package in (Path(__file__).parent, Path(folders[0])):
        file = package.with_suffix(".py")
        if file.is_file():
            logging.getLogger(__name__).warning("%s cannot be imported, because %s hides it. Rename it.", file, package)


_check_for_name_clashes()
