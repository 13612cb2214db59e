"""Choose the service for a checkpoint: by what it is for and, if it generates text, by its `model_type`.

A family is a module of `handlers` that has a `TextGenerationService` subclass with `model_types`. It is found
without being registered. A user's own family is a file anywhere, which `option.family` names.
"""

from __future__ import annotations

import inspect
import pkgutil
import runpy
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import transformers

import handlers
from handlers.generic import GenericService
from handlers.services.embedding import EmbeddingService
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.files import read_config
from utilities.checkpoint.multimodal import text_config
from utilities.checkpoint.sentence_transformers import detect_task
from utilities.errors import LoadError, one_line
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings


@dataclass(frozen=True)
class BrokenFamily:
    """A family whose module cannot be imported, typically because this transformers lacks its config class.

    So we search the text of its source to learn which checkpoints it is for.
    """

    module_name: str
    source: str
    error: Exception

    def source_mentions(self, model_type: str) -> bool:
        return f'"{model_type}"' in self.source or f"'{model_type}'" in self.source

    @property
    def overrides_faithfulness_check(self) -> bool:
        """Whether the family knows of configs that transformers gets wrong."""
        return f"def {TextGenerationService.transformers_is_faithful.__name__}" in self.source

    @property
    def reason(self) -> str:
        return (
            f"{self.module_name} cannot be imported with transformers {transformers.__version__}, and may need a "
            f"later one ({type(self.error).__name__}: {one_line(self.error)})"
        )


def service_for(properties: Mapping[str, Any]) -> TextGenerationService | EmbeddingService:
    """Return a new service for the checkpoint that the properties name. It is not initialized yet."""
    settings = Settings.from_properties(properties)
    task = settings.task or detect_task(checkpoint_folder(settings, with_weights=False))
    return family_service_for(properties) if settings.family or task == "text-generation" else EmbeddingService()


def generation_service_for(properties: Mapping[str, Any]) -> TextGenerationService:
    """Do as `service_for` does, for a caller that can only generate text."""
    service = service_for(properties)
    if isinstance(service, EmbeddingService):
        raise LoadError(
            f"{Settings.from_properties(properties).model_name} embeds or reranks texts, and does not generate them. "
            "Run djl-llm serve with it, or set option.task=text-generation if it can do both"
        )
    return service


def family_service_for(properties: Mapping[str, Any]) -> TextGenerationService:
    """Return a new service of the checkpoint's family, whatever the checkpoint is for."""
    settings = Settings.from_properties(properties)
    model_type = text_config(read_config(checkpoint_folder(settings, with_weights=False))).get("model_type")
    if not isinstance(model_type, str):
        raise LoadError(f"{settings.model}: config.json should name a model_type, got {model_type!r}")

    if settings.family:
        return _users_service_class(settings.path(settings.family), model_type)()

    service_classes, broken_families = import_families()
    if model_type in service_classes:
        return service_classes[model_type]()

    service = GenericService()
    for family in broken_families:
        if family.source_mentions(model_type):
            if family.overrides_faithfulness_check:
                raise LoadError(f"model_type {model_type!r} cannot be served: {family.reason}") from family.error
            service.fallback_reason = family.reason
    return service


def import_families() -> tuple[dict[str, type[TextGenerationService]], list[BrokenFamily]]:
    """Import every family. Return the service class of each `model_type`, and the families that failed to import."""
    service_classes: dict[str, type[TextGenerationService]] = {}
    broken_families = []
    for module_name in _family_module_names():
        try:
            module = import_module(module_name)
        except Exception as error:
            broken_families.append(BrokenFamily(module_name, _read_source(module_name), error))
            continue
        service_classes |= _service_classes_in(vars(module))
    return service_classes, broken_families


def _users_service_class(file: Path, model_type: str) -> type[TextGenerationService]:
    """Run the file that `option.family` names, and return its service class for this `model_type`."""
    try:
        namespace = runpy.run_path(str(file))
    except Exception as error:
        raise LoadError(f"option.family: {file} cannot be loaded: {type(error).__name__}: {error}") from error
    service_classes = _service_classes_in(namespace)
    if model_type not in service_classes:
        raise LoadError(f"option.family: {file} has no service whose model_types include {model_type!r}")
    return service_classes[model_type]


def _service_classes_in(namespace: Mapping[str, Any]) -> dict[str, type[TextGenerationService]]:
    """Return a module's service class for each `model_type`. A later class wins, as over the one that it imports."""
    service_classes: dict[str, type[TextGenerationService]] = {}
    for member in namespace.values():
        if inspect.isclass(member) and issubclass(member, TextGenerationService):
            service_classes |= dict.fromkeys(member.model_types, member)
    return service_classes


def _family_module_names() -> list[str]:
    return [
        f"handlers.{module.name}"
        for module in pkgutil.iter_modules(handlers.__path__)
        if not (module.ispkg or module.name.startswith("_"))
    ]


def _read_source(module_name: str) -> str:
    spec = find_spec(module_name)
    return Path(spec.origin).read_text("utf-8", errors="replace") if spec and spec.origin else ""
