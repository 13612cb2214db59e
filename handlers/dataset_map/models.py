"""Load a transformers model and its tokenizer for the dataset map."""

from __future__ import annotations

from typing import Any

import transformers

from handlers.services.discovery import find_family
from utilities.checkpoint.files import locate
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.errors import LoadError
from utilities.fallback.model import load_pretrained
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings


def load_transformers_model(name: str, with_head: bool = True) -> Any:
    """Load a Hub id or a folder. With its head, the model has the class that saved it, and so that class's loss."""
    settings = Settings(model_id=name)
    checkpoint = Checkpoint(checkpoint_folder(settings))
    if not find_family(settings)().transformers_is_faithful(checkpoint):
        raise LoadError(f"The dataset map runs on transformers, which cannot be trusted with the config of {name}")
    architectures = checkpoint.config.get("architectures")
    model_class = _find_class(architectures[0]) if with_head and architectures else transformers.AutoModel
    return load_pretrained(model_class, checkpoint, settings)


def _find_class(architecture: str) -> Any:
    """Return transformers' class of this name, or else the auto class of the same kind."""
    auto_class = transformers.AutoModelForCausalLM if architecture.endswith("CausalLM") else transformers.AutoModel
    return getattr(transformers, architecture, auto_class)


def tokenizer_of(model: Any) -> Any:
    """Load the tokenizer that was saved with the model. Return None if there is none, which only texts need."""
    if not model.name_or_path:
        return None
    try:
        folder = locate(Settings(model_id=model.name_or_path), with_weights=False)
        return load_tokenizer(Checkpoint(folder))
    except LoadError:
        return None
