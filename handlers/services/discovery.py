"""Find a checkpoint's family, by its `model_type`.

A family is a module of `handlers` that has a `TextGenerationService` subclass with `model_types`, or an `Encoder`.
It is found without being registered. A user's own family is a file anywhere, which `option.family` names. Families
build on this package, so it imports them only by name, when it needs one.
"""

from __future__ import annotations

import inspect
import pkgutil
import runpy
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from handlers.services.contract import Encoder, Family
from utilities.checkpoint.files import read_config
from utilities.checkpoint.multimodal import text_config
from utilities.checkpoint.tasks import choose_task
from utilities.errors import LoadError
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings
from utilities.system.timeline import START


def generates_text(settings: Settings) -> bool:
    """Return whether the checkpoint is to generate text, and not to embed, rerank or classify it."""
    if settings.family:
        return True
    task = choose_task(checkpoint_folder(settings, with_weights=False), settings.task)
    return task == "text-generation"


def find_family(settings: Settings, with_encoders: bool = False) -> type[Family]:
    """Return the service class of the checkpoint's family, whatever the checkpoint is for.

    An `Encoder` is no service, so it is returned only `with_encoders`.
    """
    model_type = text_config(read_config(checkpoint_folder(settings, with_weights=False))).get("model_type")
    if not isinstance(model_type, str):
        raise LoadError(f"{settings.model}: config.json should name a model_type, got {model_type!r}")
    START.begin("imports")
    if settings.family:
        return _users_service_class(settings.path(settings.family), model_type)
    family = import_families().get(model_type)
    if family is None or (issubclass(family, Encoder) and not with_encoders):
        family = import_module("handlers.generic").GenericService
    return family


def import_families() -> dict[str, type[Family]]:
    """Import every family, and return the service class of each `model_type`."""
    service_classes: dict[str, type[Family]] = {}
    for module in pkgutil.iter_modules(import_module("handlers").__path__):
        if not (module.ispkg or module.name.startswith("_")):
            service_classes |= _service_classes_in(vars(import_module(f"handlers.{module.name}")))
    return service_classes


def _users_service_class(file: Path, model_type: str) -> type[Family]:
    """Run the file that `option.family` names, and return its service class for this `model_type`."""
    try:
        namespace = runpy.run_path(str(file))
    except Exception as error:
        raise LoadError(f"option.family: {file} cannot be loaded: {type(error).__name__}: {error}") from error
    service_classes = _service_classes_in(namespace)
    if model_type not in service_classes:
        raise LoadError(f"option.family: {file} has no service whose model_types include {model_type!r}")
    return service_classes[model_type]


def _service_classes_in(namespace: Mapping[str, Any]) -> dict[str, type[Family]]:
    """Return a module's service class for each `model_type`. A later class wins, as over the one that it imports."""
    service_classes: dict[str, type[Family]] = {}
    for member in namespace.values():
        if inspect.isclass(member) and issubclass(member, Family):
            service_classes |= dict.fromkeys(member.model_types, member)
    return service_classes
