"""Find the adapters that a model starts with, and keep those that are added later to `option.adapter_root`."""

from __future__ import annotations

import os
from pathlib import Path

from utilities.checkpoint.containment import PEFT_FILES, is_inside
from utilities.errors import LoadError
from utilities.lora.own_template import TEMPLATE_FILES
from utilities.lora.registry import MissingFolderError, adapters_in
from utilities.settings import Settings

CODE_FILE = "model.py"


class AdapterSources:
    """The folders from which one model may read adapters."""

    def __init__(self, checkpoint_folder: Path, settings: Settings) -> None:
        parents = [checkpoint_folder, Path(settings.model_dir)] if settings.model_dir else [checkpoint_folder]
        named = {name: settings.path(folder) for name, folder in settings.adapters.items()}
        self.at_start = {name: folder.absolute() for name, folder in (adapters_in(parents) | named).items()}
        # Resolved now, so that changing a link later opens no other folder.
        self._operators_own = {_resolved(folder) for folder in self.at_start.values()}
        self._root = adapter_root(settings)
        self._runs_code = settings.lmi_compat

    def locate(self, given: Path) -> Path:
        """Return an adapter's folder with its links followed, or raise if it may not be read.

        Whoever calls the API may also be able to write to the root, so nothing there is trusted: not a link that leads
        out of it, and not a model.py, whatever `trust_remote_code` says.
        """
        folder = _resolved(given)
        if self._root and (folder not in self._operators_own or is_inside(folder, self._root)):
            for name in ("", *PEFT_FILES, *TEMPLATE_FILES, CODE_FILE):
                if not is_inside(folder / name, self._root):  # first, so that no reply shows what exists elsewhere
                    raise LoadError(f"{given / name} leads outside option.adapter_root")
            if self._runs_code and (folder / CODE_FILE).is_file():
                raise LoadError(f"it has a {CODE_FILE}, and no code in option.adapter_root is run. Remove that file")
        if not folder.is_dir():
            raise MissingFolderError(f"there is no folder {given}")
        return folder


def adapter_root(settings: Settings) -> Path | None:
    """Return the folder that `option.adapter_root` names, if it is set."""
    if settings.adapter_root:
        return settings.path(settings.adapter_root).absolute()
    if settings.allow_runtime_lora_updating:
        raise LoadError(
            "option.allow_runtime_lora_updating lets clients name files, so it needs option.adapter_root, the only "
            "folder that they may read adapters from"
        )
    return None


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises for a loop
