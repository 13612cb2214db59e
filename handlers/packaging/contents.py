"""List a package's files. Nothing large is read."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from handlers.families import service_for
from handlers.hosts.model_directory import SOURCE_ROOT, format_properties, shipped_file
from handlers.packaging.archive import Contents
from handlers.packaging.targets import Target
from utilities.checkpoint.files import ADAPTER_CONFIG, small_files, weight_files
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, UnsupportedError
from utilities.kernels.cpu.build import BuildError, buildable_instruction_sets
from utilities.kernels.cpu.library import library_file
from utilities.lora.peft import PeftAdapter
from utilities.lora.registry import FOLDER, adapters_in, refusal
from utilities.lora.serving import servable_deltas
from utilities.model.backend_selection import WHEEL_FOLDER, wheel_folders
from utilities.model.spec import DecoderSpec
from utilities.model.weights import StoredWeights
from utilities.settings import Settings, is_known_option, report_unused_options
from utilities.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

# They say where things are on this machine. In the package those things have places of their own.
LOCAL_OPTIONS = ("adapters", "base_model", "checkpoint", "flash_attn_wheel_dir", "formatters", "model_id", "revision")
CODE_SUFFIXES = (".py", ".h", ".cpp")


def contents_of(properties: Mapping[str, str], target: Target, flash_wheels: Sequence[Path]) -> Contents:
    """What would keep the package from loading is refused now, and not on the endpoint."""
    settings = Settings.from_properties(properties)
    checkpoint = Checkpoint(Path(settings.model))
    load_tokenizer(checkpoint)
    spec = service_for(properties).choose_decoder(checkpoint, settings)
    if isinstance(spec, DecoderSpec):
        StoredWeights(checkpoint, spec).check()

    report_unused_options(properties)  # they stay out of the package, since they may be secrets
    options = {key: value for key, value in properties.items() if is_known_option(key) and key not in LOCAL_OPTIONS}
    options |= target.options
    contents: dict[str, Path | bytes] = {
        target.checkpoint_prefix + file.name: file for file in _files_of(checkpoint, settings)
    }
    contents |= {target.code_prefix + name: file for name, file in _code().items()}
    contents |= _adapters(
        adapters_in([checkpoint.folder]) | {name: Path(path) for name, path in settings.adapters.items()}, spec
    )
    bundled = [wheel for folder in wheel_folders(settings) for wheel in folder.glob("flash_attn*.whl")]
    contents |= {
        f"{target.code_prefix}{WHEEL_FOLDER}/{_wheel_name(wheel)}": wheel for wheel in (*bundled, *flash_wheels)
    }
    if settings.formatters:
        options["formatters"] = f"{target.code_prefix}formatters.py"
        contents[options["formatters"]] = Path(settings.formatters)
    contents |= {
        name: text.encode() if text else shipped_file("model.py") for name, text in target.entry_points.items()
    }
    properties_file = "serving.properties" if target.runs_djl else f"{target.code_prefix}serving.properties"
    return contents | {properties_file: format_properties(options, for_djl=target.runs_djl).encode()}


def _files_of(checkpoint: Checkpoint, settings: Settings) -> list[Path]:
    weights, folder = weight_files(checkpoint.folder), checkpoint.folder
    indexes = [index for index in folder.glob("*.index.json") if weights[0].suffix in index.suffixes]
    licences = [file for pattern in ("LICEN[SC]E*", "NOTICE*") for file in folder.glob(pattern) if file.is_file()]
    return [*weights, *indexes, *licences, *small_files(folder, with_code=settings.trust_remote_code)]


def _code() -> dict[str, Path]:
    files = (file for package in ("handlers", "utilities") for file in (SOURCE_ROOT / package).rglob("*"))
    code = {
        file.relative_to(SOURCE_ROOT).as_posix(): file
        for file in files
        if file.suffix in CODE_SUFFIXES and "shipped" not in file.parts[-2:]
    }
    try:
        return code | {
            f"utilities/kernels/cpu/{file.name}": file for file in map(library_file, buildable_instruction_sets())
        }
    except BuildError as error:
        logger.warning("The package has no C++ kernels, so a CPU will be slower, because %s", error)
        return code


def _adapters(folders: Mapping[str, Path], spec: DecoderSpec | UnsupportedError) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name, folder in folders.items():
        try:
            if "/" in name or name.startswith("."):
                raise LoadError("its name should be fit for a folder")
            servable_deltas(adapter := PeftAdapter(folder), spec if isinstance(spec, DecoderSpec) else None)
        except LoadError as error:
            raise refusal(name, error) from None
        files |= {f"{FOLDER}/{name}/{file.name}": file for file in (folder / ADAPTER_CONFIG, adapter.file)}
    return files


def _wheel_name(wheel: Path) -> str:
    try:
        if wheel.is_file() and parse_wheel_filename(wheel.name)[0] == "flash-attn":
            return wheel.name
    except InvalidWheelFilename:
        pass
    raise LoadError(f"{wheel} should be a flash-attn wheel, under the name that it was released with")
