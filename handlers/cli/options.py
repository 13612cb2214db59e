"""Gather a command's options. Later wins: MODEL's own serving.properties, `OPTION_*` variables, `-o`."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import typer

from handlers.cli.common import console
from handlers.cli.stored_options import options_stored_in
from handlers.hosts.properties import options_in_environment
from utilities.launcher import place_to_join
from utilities.model.sources import checkpoint_folder
from utilities.settings import PATH_OPTIONS, Settings

logger = logging.getLogger(__name__)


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
    if (place := place_to_join(settings)) and place.rank:  # rank 0 speaks for all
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
