"""The options that MODEL's folder brings in a serving.properties, as an unpacked package does."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from handlers.hosts.model_directory import shipped
from handlers.hosts.properties import read_options
from handlers.packaging.targets import TARGETS
from utilities.model.adapters import adapters_in
from utilities.settings import PATH_OPTIONS, Settings, is_djls

logger = logging.getLogger(__name__)

PLACES = ("serving.properties", "code/serving.properties")
RUN_CODE = ("formatters", "trust_remote_code")


def options_stored_in(folder: Path) -> dict[str, str]:
    file = next((folder / place for place in PLACES if (folder / place).is_file()), None)
    return _with_paths_from(folder, _harmless_in(file)) if file else {}


def _harmless_in(file: Path) -> dict[str, str]:
    """A folder may come from anywhere, so its file cannot make us run code, or change how DJL starts."""
    stored, usual = read_options(file), read_options(shipped("serving.properties")) | TARGETS["djl"].options
    withheld = [key for key in stored if key in RUN_CODE or is_djls(key)]
    if notable := [key for key in withheld if stored[key] not in (usual.get(key), "false")]:
        logger.warning("Not taken from %s: %s. Pass them with -o.", file, ", ".join(notable))
    return {key: value for key, value in stored.items() if key not in withheld and value}


def _with_paths_from(folder: Path, options: dict[str, str]) -> dict[str, str]:
    settings = Settings.from_properties(options | {"model_dir": str(folder)})
    if settings.checkpoint:
        options.setdefault("model_id", settings.checkpoint)
    models = [key for key in ("model_id", "base_model") if key in options and settings.path(options[key]).is_dir()]
    paths = {key: str(settings.path(options[key])) for key in (*models, *PATH_OPTIONS) if key in options}
    # Beside the weights, the service finds them by itself.
    adapters = adapters_in([folder]) if "model_id" in options else {}
    adapters |= {name: settings.path(path) for name, path in settings.adapters.items()}
    return options | paths | ({"adapters": json.dumps(adapters, default=str)} if adapters else {})
