"""Pick the service for a checkpoint. A family's file in this package is found without being registered."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from handlers.generic import GenericService
from handlers.service import TextGenerationService
from utilities.checkpoint.files import read_config
from utilities.errors import LoadError
from utilities.model_source import checkpoint_folder
from utilities.settings import Settings


def service_for(properties: Mapping[str, Any]) -> TextGenerationService:
    """A new service, not yet initialized."""
    settings = Settings.from_properties(properties)
    model_type = read_config(checkpoint_folder(settings, with_weights=False)).get("model_type")
    if not isinstance(model_type, str):
        raise LoadError(f"{settings.model}: config.json should name a model_type, got {model_type!r}")
    return find_families().get(model_type, GenericService)()


def find_families() -> dict[str, type[TextGenerationService]]:
    files = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)]) if not found.ispkg]
    return {
        model_type: member
        for file in files
        for _, member in inspect.getmembers(import_module(f"handlers.{file}"), inspect.isclass)
        if issubclass(member, TextGenerationService)
        for model_type in vars(member).get("model_types", ())
    }
