"""Define `djl-llm merge`, which folds a LoRA adapter into its base model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.common import Force, console
from utilities.loading import model_source
from utilities.settings import Settings


def merge(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="A PEFT LoRA adapter's folder or Hub id.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Default: the Hub id that the adapter names.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a checkpoint with ADAPTER merged into its base model."""
    settings = Settings(model_id=adapter, base_model=base)
    folder = model_source.find_folder(settings)
    base_folder = model_source.base_of(folder, settings)
    model_source.verify_adapter_and_base(folder, base_folder)
    model_source.merge(folder, base_folder, out, overwrite=force)
    console.print(f"Wrote {out}")
