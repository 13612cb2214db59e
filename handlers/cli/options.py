"""Gather a command's options. Later wins: MODEL's own serving.properties, `OPTION_*` variables, `-o`."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import typer

from handlers.cli.common import console
from handlers.hosts.model_directory import shipped
from handlers.hosts.properties import options_in_environment, read_options
from handlers.packaging.targets import TARGETS
from utilities.launcher import place_to_join
from utilities.model.adapters import adapters_in
from utilities.model.sources import checkpoint_folder
from utilities.settings import DJL_KEYS, Settings

logger = logging.getLogger(__name__)

PATH_OPTIONS = ("flash_attn_wheel_dir", "formatters", "offload_folder")
RUN_CODE = ("formatters", "trust_remote_code")


def gather_options(options: Sequence[str] | None) -> dict[str, str]:
    given = {key.removeprefix("option."): value for key, value in _pairs(options, "-o", "KEY=VALUE").items()}
    if "model_id" in given:
        raise typer.BadParameter("give the model as MODEL, not as model_id", param_hint="-o")
    return options_in_environment() | given


def gather_properties(
    model: str, options: Sequence[str] | None, adapters: Sequence[str] | None = None, tensor_parallel: int | None = None
) -> dict[str, str]:
    """With the model fetched, and every path made absolute, since DJL's worker runs elsewhere."""
    stored, given = _stored_in(Path(model).expanduser()), gather_options(options)
    properties = stored | given | {"model_id": stored.get("model_id", model)}
    properties.pop("checkpoint", None)
    if tensor_parallel:
        properties["tensor_parallel_degree"] = str(tensor_parallel)
    settings = Settings.from_properties(properties)  # a bad option should not wait for a download
    if settings.tp_dimensions:  # DJL gives a worker its GPUs by the degree
        properties["tensor_parallel_degree"] = str(settings.tensor_parallel_degree)
    if (place := place_to_join(settings)) and place.rank:  # rank 0 speaks for all
        logging.disable(logging.WARNING)
    else:
        console.print(f"Loading {model} ...")
    properties |= {key: _absolute(properties[key]) for key in PATH_OPTIONS if properties.get(key)}
    if named := settings.adapters | _pairs(adapters, "--adapter", "NAME=PATH"):
        properties["adapters"] = json.dumps({name: _absolute(folder) for name, folder in named.items()})
    return properties | {"model_id": _absolute(checkpoint_folder(settings)), "served_model_name": settings.model_name}


def _stored_in(folder: Path) -> dict[str, str]:
    """A folder may come from anywhere, so its file cannot make us run code, or change how DJL starts."""
    file = next(
        (each for each in (folder / "serving.properties", folder / "code/serving.properties") if each.is_file()), None
    )
    if file is None:
        return {}
    stored = read_options(file)
    usual = [
        *read_options(shipped("serving.properties")).items(),
        *(item for each in TARGETS.values() for item in each.options.items()),
    ]
    withheld = [key for key in stored if key in RUN_CODE or key.lower() in DJL_KEYS]
    if notable := [key for key in withheld if (key, stored[key]) not in usual and stored[key].lower() != "false"]:
        logger.warning("Not taken from %s: %s. Pass them with -o.", file, ", ".join(notable))
    taken = {key: value for key, value in stored.items() if key not in withheld and value}
    settings = Settings.from_properties(taken | {"model_dir": str(folder)})
    if settings.checkpoint or settings.model_id:
        inside = settings.path(settings.model_id or settings.model)
        taken["model_id"] = str(inside) if inside.is_dir() else settings.model
    adapters = adapters_in([folder] if "model_id" in taken else []) | {
        name: settings.path(path) for name, path in settings.adapters.items()
    }
    paths = {key: str(settings.path(taken[key])) for key in PATH_OPTIONS if key in taken}
    if settings.base_model and settings.path(settings.base_model).is_dir():
        paths["base_model"] = str(settings.path(settings.base_model))
    return taken | paths | ({"adapters": json.dumps(adapters, default=str)} if adapters else {})


def _pairs(arguments: Sequence[str] | None, flag: str, form: str) -> dict[str, str]:
    pairs = {}
    for argument in arguments or ():
        key, equals, value = argument.partition("=")
        if not (key.strip() and equals):
            raise typer.BadParameter(f"expected {form}, got {argument!r}", param_hint=flag)
        pairs[key.strip()] = value
    return pairs


def _absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().resolve())
