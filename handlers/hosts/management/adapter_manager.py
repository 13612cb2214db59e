"""List, add, update and remove the LoRA adapters of a server's models. Every host's routes for that end here."""

from __future__ import annotations

import reprlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

from handlers.services.base import BaseService
from handlers.services.generation import TextGenerationService, text_service
from utilities.errors import LoadError, RequestError
from utilities.lora.sources import adapter_root
from utilities.system.api_key import check_api_key

MAX_NAME_LENGTH = 256
MAX_PATH_LENGTH = 4096
DJL_MODEL_NAME = "model"  # what DJL's routes call a whole server of ours
NOT_TURNED_ON = (
    "Adapters cannot be managed on the inference port. Use the management port, or set "
    "option.allow_runtime_lora_updating=true and option.adapter_root"
)


class AdapterManager:
    """Finds the model that an adapter belongs to. A request may name an adapter alone, so no two share a name."""

    def __init__(self, service: BaseService) -> None:
        self.generators = [each for each in service.services if isinstance(each, TextGenerationService)]
        self.catch_up: Callable[[], None] = lambda: None  # with the changes that the server's other workers have made
        self._service = service
        self._root = adapter_root(service.settings)
        self._lock = threading.Lock()

    def check_caller(self, headers: Mapping[str, str], on_inference_port: bool) -> None:
        """Raise unless this request may manage adapters."""
        check_api_key(headers)
        if on_inference_port and not self._service.settings.allow_runtime_lora_updating:
            raise RequestError(NOT_TURNED_ON, 403)
        if "origin" in headers:  # a page can post to any port of its reader's machine, and its browser adds this
            raise RequestError("Origin: a web page may not manage adapters", 403)

    def folders(self, model: str | None = None) -> dict[str, Path | None]:
        """Return the folder of each adapter that has loaded, of one model or of all."""
        self.catch_up()
        named = self._named_model(model)
        generators = [named] if named else self.generators
        return {name: each.adapters.folder(name) for each in generators for name in each.adapters.names}

    def owner(self, name: str) -> TextGenerationService | None:
        """Return the model that has this adapter, even if it was refused."""
        self.catch_up()
        return next((each for each in self.generators if name in each.adapters), None)

    def find_owner(self, name: str, model: str | None = None) -> TextGenerationService:
        """Do as `owner` does, but raise a 404 if there is none, or if it is not `model`."""
        named, owner = self._named_model(model), self.owner(name)
        if owner is None or named not in (None, owner):
            registered = reprlib.repr(list(self.folders(model)))
            raise RequestError(f"The adapter {reprlib.repr(name)} was not found. Registered: {registered}", 404)
        return owner

    def folder_for(self, source: str) -> Path:
        """Return the folder that a caller means. A relative path starts at `option.adapter_root`, if that is set."""
        _check_text(source, "path", MAX_PATH_LENGTH)
        try:
            return self._root / source if self._root else Path(source).expanduser().absolute()
        except RuntimeError:
            raise RequestError(f"An adapter's path names an unknown user's home: {reprlib.repr(source)}") from None

    def begin(self, name: str, folder: Path, model: str | None = None, replace: bool = False) -> Future[None]:
        """Start loading an adapter. Raise a 409 if its name is taken, unless it is to `replace` that model's own."""
        _check_text(name, "name", MAX_NAME_LENGTH)
        if any(name in each.settings.model_names for each in self._service.services):
            raise RequestError(f"The adapter {name!r} is refused: a base model has that name")
        with self._lock:
            owner = self.owner(name)
            target = self._named_model(model) or owner or self._default_model()
            if owner and owner.adapters.is_taken(name) and not (replace and owner is target):
                raise RequestError(f"The adapter {name!r} already exists, for {owner.settings.model_name}", 409)
            if owner and owner is not target:
                owner.adapters.forget_refusal(name)
            try:
                return target.adapters.begin(name, folder)
            except LoadError as error:
                raise RequestError(str(error)) from None

    def load(self, name: str, folder: Path, model: str | None = None, replace: bool = False) -> None:
        """Do as `begin` does, and wait. If the load fails, nothing has changed, and its error is the 400's cause."""
        if error := self.begin(name, folder, model, replace).exception():
            for generator in self.generators:
                generator.adapters.forget_refusal(name)
            raise RequestError(str(error)) from error

    def remove(self, name: str, model: str | None = None) -> None:
        self.find_owner(name, model).adapters.unregister(name)

    def _named_model(self, model: str | None) -> TextGenerationService | None:
        """Return the model of this name, or None if the caller leaves the choice to us."""
        named = next((each for each in self._service.services if model in each.settings.model_names), None)
        if isinstance(named, TextGenerationService):
            return named
        if named:
            raise RequestError(f"The model {model!r} does not generate text, so it takes no adapters")
        if model and model != DJL_MODEL_NAME:
            raise RequestError(f"The model {reprlib.repr(model)} was not found. {self._choices()}", 404)
        return None

    def _default_model(self) -> TextGenerationService:
        default = text_service(self._service)
        if default is None:
            raise RequestError(f"The main model does not generate text, so it takes no adapters. {self._choices()}")
        return default

    def _choices(self) -> str:
        names = ", ".join(each.settings.model_name for each in self.generators)
        return f"Name one that takes them: {names}" if names else "No model here takes them"


def _check_text(text: str, subject: str, limit: int) -> None:
    if not (0 < len(text) <= limit and text.isprintable()):
        raise RequestError(f"An adapter's {subject} should be 1 to {limit} printable characters: {reprlib.repr(text)}")
