"""The arguments and the output that the subcommands share."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from utilities.model.files import locate
from utilities.settings import Settings

PATH_OPTIONS = ("flash_attn_wheel_dir", "formatters")

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A Hub id or a checkpoint's folder.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="An option. key of serving.properties. Repeatable."),
]

console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def configure_logging() -> None:
    logging.basicConfig(format="%(levelname)s %(message)s")
    for package in ("handlers", "utilities"):
        logging.getLogger(package).setLevel(logging.INFO)


def gather_options(options: list[str] | None) -> dict[str, str]:
    """`OPTION_*` variables, then `-o`."""
    properties = {
        name.removeprefix("OPTION_").lower(): value
        for name, value in os.environ.items()
        if name.startswith("OPTION_") and value
    }
    for option in options or ():
        key, equals, value = option.partition("=")
        key = key.strip().removeprefix("option.")
        if not (key and equals):
            raise typer.BadParameter(f"expected KEY=VALUE, got {option!r}", param_hint="-o")
        if key == "model_id":
            raise typer.BadParameter("give the model as MODEL, not as model_id", param_hint="-o")
        properties[key] = value
    return properties


def gather_properties(model: str, options: list[str] | None) -> dict[str, str]:
    """The options, with the model fetched and named by its folder."""
    properties = gather_options(options)
    # A bad option should not wait for a download.
    settings = Settings.from_properties(properties | {"model_id": model})
    console.print(f"Loading {model} ...")
    # DJL's worker runs elsewhere, and sees the folder and not the name that it was fetched by.
    paths = {key: str(Path(properties[key]).expanduser().resolve()) for key in PATH_OPTIONS if properties.get(key)}
    return properties | paths | {"model_id": str(locate(settings).resolve()), "served_model_name": settings.model_name}
