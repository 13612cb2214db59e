"""Define `djl-llm package`, which builds a model package for DJL or SageMaker."""

from __future__ import annotations

import enum
import json
import logging
import platform
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.common import Adapters, Force, Model, Models, Options, console
from handlers.cli.options import gather_properties, model_entries, options_as_written
from handlers.packaging.archive import write_package
from handlers.packaging.dependencies import download_wheels
from handlers.packaging.targets import IMAGE_PYTHON, TARGETS
from utilities.checkpoint.files import is_adapter
from utilities.loading.model_source import base_of
from utilities.settings import Settings
from utilities.system.files import atomic_write, refuse_to_replace

logger = logging.getLogger(__name__)


class TargetName(str, enum.Enum):
    djl = "djl"
    djl_cpu = "djl-cpu"
    jumpstart = "jumpstart"
    sagemaker_hf = "sagemaker-hf"


def package(
    context: typer.Context,
    model: Model,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder, or a file that ends in .tar.gz.")],
    target: Annotated[TargetName, typer.Option(help="Where it will run.")] = TargetName.djl,
    models: Models = None,
    adapters: Adapters = None,
    flash_attn_wheel: Annotated[list[Path] | None, typer.Option(help="A wheel to bundle. Repeatable.")] = None,
    python_version: Annotated[
        str, typer.Option(help="The image's, for the wheels that it lacks.", show_default="3.12, or 3.11 for djl-cpu")
    ] = IMAGE_PYTHON,
    tracing: Annotated[
        bool, typer.Option("--tracing", help="Bundle OpenTelemetry, so that it can send spans.")
    ] = False,
    force: Force = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the manifest.")] = False,
    options: Options = None,
) -> None:
    """Build a package of MODEL and these handlers that runs with no network."""
    if out.suffix in (".gz", ".tar", ".zip") and not out.name.endswith(".tar.gz"):
        raise typer.BadParameter("an archive's name should end in .tar.gz", param_hint="OUT")
    if target is TargetName.djl_cpu and platform.machine() != "x86_64":
        logger.warning("The image is x86-64 and this machine is not, so the package will have no C++ kernels for it.")
    properties = gather_properties(model, options, adapters, models=models)
    layout = TARGETS[target.value]
    if _was_given(context, "python_version"):
        layout = replace(layout, python_version=python_version)
    if layout.runs_djl and properties.get("enable_lora", "").lower() == "true":
        layout = layout.with_adapter_api()
    if tracing:
        layout = layout.with_tracing()
    properties |= _folders_on_endpoint(model, options, properties)

    from handlers.packaging.contents import list_contents  # imports torch

    description = {"target": target.value, "model": Settings.from_properties(properties).model_name}
    inputs = _input_paths(model, properties)
    fetched = Settings.from_properties(properties).models
    for name, entry in model_entries(options_as_written(model, options), models).items():
        inputs += _input_paths(entry["model_id"], fetched[name])
    # The scratch folders lie beside the package, since quantized weights may not fit in /tmp.
    with atomic_write(out, overwrite=force, inputs=inputs) as draft:
        weights_scratch, wheels_scratch = (Path(tempfile.mkdtemp(dir=draft.parent)) for _ in range(2))
        contents = list_contents(properties, layout, flash_attn_wheel or [], weights_scratch)
        refuse_to_replace(out, [file for file in contents.values() if isinstance(file, Path)])
        wheels = download_wheels(layout, wheels_scratch)
        contents = {**contents, **{layout.code_prefix + name: source for name, source in wheels.items()}}
        manifest = write_package(contents, description, draft, as_tar=out.name.endswith((".tar.gz", ".tgz")))
    size = sum(file["bytes"] for file in manifest["files"].values())
    console.print(f"Wrote {out}: {len(contents)} files, {size / 1e6:.0f} MB unpacked. docs/sagemaker.md deploys it.")
    if as_json:
        print(json.dumps(manifest, indent=1))


def _was_given(context: typer.Context, parameter: str) -> bool:
    source = context.get_parameter_source(parameter)
    return source is not None and source.name != "DEFAULT"


def _folders_on_endpoint(model: str, options: list[str] | None, properties: Mapping[str, str]) -> dict[str, str]:
    """Return the options that name a folder on the endpoint as they were given, since they cannot be resolved here."""
    written = options_as_written(model, options)
    folders = {key: written[key] for key in ("adapter_root", "offload_folder") if properties.get(key)}
    if (folder := folders.get("offload_folder")) and not Path(folder).expanduser().is_absolute():
        logger.warning(
            "option.offload_folder=%s is inside the package, which SageMaker mounts read-only. There, name a folder "
            "under /tmp.",
            folder,
        )
    return folders


def _input_paths(model: str, properties: Mapping[str, str]) -> list[Path]:
    """Return the paths that the model comes from. For an adapter or a GGUF file, the contents name only the cache."""
    paths = [Path(properties["model_id"])]
    given = Path(model).expanduser()
    if given.exists():
        paths.append(given)
    if given.is_dir() and is_adapter(given):
        paths.append(base_of(given, Settings.from_properties(properties)))
    return paths
