"""`djl-llm package`."""

from __future__ import annotations

import enum
import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.common import Adapters, Force, Model, Options, console
from handlers.cli.options import gather_properties
from handlers.packaging import dependencies
from handlers.packaging.archive import write_package
from handlers.packaging.targets import IMAGE_PYTHON, TARGETS
from utilities.checkpoint.files import is_adapter
from utilities.files import atomic_write
from utilities.model_source import base_of
from utilities.settings import Settings


class TargetName(str, enum.Enum):
    djl = "djl"
    jumpstart = "jumpstart"
    sagemaker_hf = "sagemaker-hf"


def package(
    model: Model,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder, or a file that ends in .tar.gz.")],
    target: Annotated[TargetName, typer.Option(help="Where it will run.")] = TargetName.djl,
    adapters: Adapters = None,
    flash_attn_wheel: Annotated[list[Path] | None, typer.Option(help="A wheel to bundle. Repeatable.")] = None,
    python_version: Annotated[str, typer.Option(help="The image's, for the wheels that it lacks.")] = IMAGE_PYTHON,
    force: Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
    options: Options = None,
) -> None:
    """Build a package of MODEL and these handlers that runs with no network."""
    if out.suffix in (".gz", ".tar", ".zip") and not out.name.endswith(".tar.gz"):
        raise typer.BadParameter("an archive's name should end in .tar.gz", param_hint="OUT")
    layout, properties = TARGETS[target.value], gather_properties(model, options, adapters)

    from handlers.packaging.contents import contents_of  # brings torch

    contents = contents_of(properties, layout, flash_attn_wheel or [])
    inputs = [source for source in contents.values() if isinstance(source, Path)]
    if (given := Path(model).expanduser()).is_dir():  # an adapter, whose merged copy is what the contents name
        inputs += [given, *([base_of(given, Settings.from_properties(properties))] if is_adapter(given) else [])]
    description = {"target": target.value, "model": properties["served_model_name"]}
    with atomic_write(out, overwrite=force, inputs=inputs) as draft, tempfile.TemporaryDirectory() as scratch:
        wheels = dependencies.download(layout.lacks, python_version, Path(scratch))
        contents = {**contents, **{layout.code + name: source for name, source in wheels.items()}}
        manifest = write_package(contents, description, draft, as_tar=out.name.endswith((".tar.gz", ".tgz")))
    size = sum(file["bytes"] for file in manifest["files"].values())
    console.print(f"Wrote {out}: {len(contents)} files, {size / 1e6:.0f} MB unpacked. docs/sagemaker.md deploys it.")
    if as_json:
        print(json.dumps(manifest, indent=1))
