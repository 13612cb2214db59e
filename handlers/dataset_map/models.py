"""A transformers model and its tokenizer, by name."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from handlers.families import service_for
from utilities.checkpoint.files import locate
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.model.transformers_model import load_pretrained
from utilities.model_source import checkpoint_folder
from utilities.settings import Settings
from utilities.text.tokenizer import load_tokenizer


def load_model(name: str, with_head: bool = True) -> Any:
    """As the class that saved it, so that it has its own head and loss."""
    settings = Settings(model_id=name)
    checkpoint = Checkpoint(checkpoint_folder(settings))
    if not service_for({"model_id": name}).transformers_is_faithful(checkpoint):
        raise LoadError(f"The dataset map runs on transformers, which cannot be trusted with the config of {name}")
    saved_as = (checkpoint.config.get("architectures") or [""])[0] if with_head else ""
    by_kind = transformers.AutoModelForCausalLM if saved_as.endswith("CausalLM") else transformers.AutoModel
    return load_pretrained(getattr(transformers, saved_as, by_kind), checkpoint, settings)


def tokenizer_of(model: Any) -> Any:
    """None if it has none, which matters only to records that are texts."""
    if not model.name_or_path:
        return None
    try:
        return load_tokenizer(Checkpoint(Path(locate(Settings(model_id=model.name_or_path), with_weights=False))))
    except LoadError:
        return None
