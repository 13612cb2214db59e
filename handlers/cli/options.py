"""Gather a command's options. Later wins: MODEL's own serving.properties, `OPTION_*` variables, `-o`."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import typer

from handlers.cli.common import console
from handlers.hosts.model_directory import options_in_environment, read_options, shipped_file
from handlers.packaging.targets import TARGETS
from utilities.distributed.launcher import rank_to_join
from utilities.lora.registry import adapters_in
from utilities.model_source import checkpoint_folder
from utilities.settings import PATH_OPTIONS, Settings, is_djl_option

logger = logging.getLogger(__name__)


PLACES = ("serving.properties", "code/serving.properties")
RUN_CODE = ("formatters", "trust_remote_code")


def gather_options(options: Sequence[str] | None) -> dict[str, str]:
    given = {key.removeprefix("option."): value for key, value in _pairs(options, "-o", "KEY=VALUE").items()}
    if "model_id" in given:
        raise typer.BadParameter("give the model as MODEL, not as model_id", param_hint="-o")
    if "checkpoint" in given:
        logger.warning("option.checkpoint has no effect here: MODEL names the weights.")
    return options_in_environment() | given


def options_for(model: str, options: Sequence[str] | None) -> dict[str, str]:
    stored = options_stored_in(Path(model).expanduser())
    properties = stored | gather_options(options) | {"model_id": stored.get("model_id", model)}
    properties.pop("checkpoint", None)
    return properties


def gather_properties(
    model: str, options: Sequence[str] | None, adapters: Sequence[str] | None = None, tensor_parallel: int | None = None
) -> dict[str, str]:
    """With the model fetched, and every path made absolute, since DJL's worker runs elsewhere."""
    properties = options_for(model, options)
    if tensor_parallel:
        properties["tensor_parallel_degree"] = str(tensor_parallel)
    settings = Settings.from_properties(properties)  # a bad option should not wait for a download
    if settings.tp_dimensions:  # DJL gives a worker its GPUs by the degree
        properties["tensor_parallel_degree"] = str(settings.tensor_parallel_degree)
    if (place := rank_to_join(settings)) and place.rank:  # rank 0 speaks for all
        logging.disable(logging.WARNING)
    else:
        console.print(f"Loading {model} ...")
    properties |= {key: _absolute(properties[key]) for key in PATH_OPTIONS if properties.get(key)}
    if named := settings.adapters | _pairs(adapters, "--adapter", "NAME=PATH"):
        properties["adapters"] = json.dumps({name: _absolute(folder) for name, folder in named.items()})
    return properties | {"model_id": _absolute(checkpoint_folder(settings)), "served_model_name": settings.model_name}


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


def options_stored_in(folder: Path) -> dict[str, str]:
    file = next((folder / place for place in PLACES if (folder / place).is_file()), None)
    return _with_paths_from(folder, _harmless_in(file)) if file else {}


def _harmless_in(file: Path) -> dict[str, str]:
    """A folder may come from anywhere, so its file cannot make us run code, or change how DJL starts."""
    stored, usual = read_options(file), read_options(shipped_file("serving.properties")) | TARGETS["djl"].options
    withheld = [key for key in stored if key in RUN_CODE or is_djl_option(key)]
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
