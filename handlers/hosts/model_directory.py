"""Read and write a DJL model directory: its serving.properties and its model.py."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import javaproperties

from utilities.errors import LoadError
from utilities.lora.registry import FOLDER, LINKS_MARKER, adapters_in
from utilities.settings import DEGREE_VARIABLE, Settings
from utilities.system.files import read_text

SOURCE_ROOT = Path(__file__).parents[2]
SHIPPED_FOLDER = Path(__file__).parent / "shipped"  # exists only in a wheel, where setup.py puts the two files

# The keys that DJL reads without the `option.` prefix, by their lower-case spelling.
UNPREFIXED_KEYS = {
    key.lower(): key
    for key in """
    batch_size engine job_queue_size load_on_devices max_batch_delay max_idle_time maxWorkers minWorkers
    retry_threshold
    """.split()
}


def shipped_file(name: str) -> Path:
    """Return the path of our own model.py or serving.properties, in a wheel or in a clone."""
    folder = SHIPPED_FOLDER if SHIPPED_FOLDER.is_dir() else SOURCE_ROOT
    return folder / name


def read_options(file: Path) -> dict[str, str]:
    """Return the entries of a serving.properties without their `option.` prefix. A missing file has none."""
    if not file.is_file():
        return {}
    try:
        entries = javaproperties.loads(read_text(file))
    except javaproperties.InvalidUEscapeError as error:
        raise LoadError(f"{file}: {error}. A backslash must be doubled") from None
    return {key.removeprefix("option."): value.strip() for key, value in entries.items()}


def options_in_environment() -> dict[str, str]:
    """Return the options that `OPTION_*` variables and LMI's `TENSOR_PARALLEL_DEGREE` set.

    As in DJL, an empty variable sets nothing.
    """
    variables = {"OPTION_TENSOR_PARALLEL_DEGREE": os.environ.get(DEGREE_VARIABLE, "")}
    variables |= {name: value for name, value in os.environ.items() if name.startswith("OPTION_") and value}
    return {name.removeprefix("OPTION_").lower(): value for name, value in variables.items() if value}


def write_model_directory(folder: Path, options: Mapping[str, str]) -> None:
    """Create a model directory that runs these handlers with these options."""
    folder.mkdir(parents=True)
    shutil.copy(shipped_file("model.py"), folder)
    (folder / "serving.properties").write_text(format_properties(options))
    _link_adapters(folder, Settings.from_properties(options))


def _link_adapters(folder: Path, settings: Settings) -> None:
    """Link each adapter that the models start with into `adapters`. DJL lists and updates only those that it finds."""
    models = [settings, *map(Settings.from_properties, settings.other_models().values())]
    for model in models:
        checkpoint = model.model_id or model.checkpoint
        found = adapters_in([Path(checkpoint)]) if checkpoint else {}
        for name, source in (found | {name: Path(path) for name, path in model.adapters.items()}).items():
            if source.is_absolute() and "/" not in name:  # DJL's routes could not name any other
                (folder / FOLDER).mkdir(exist_ok=True)
                (folder / LINKS_MARKER).touch()
                with suppress(OSError):  # the name is too long for a file, or two models have it
                    (folder / FOLDER / name).symlink_to(source)


def format_properties(options: Mapping[str, str], for_djl: bool = True) -> str:
    """Return the text of a serving.properties. For DJL, the options are laid over the shipped file."""
    options = dict(options)
    rolling_batch = options.get("rolling_batch", "disable") != "disable"
    dynamic_batch = options.get("batch_size", "1") != "1"
    if rolling_batch or dynamic_batch:
        # The shipped file turns async mode on, which conflicts with rolling and dynamic batching.
        options.setdefault("async_mode", "false")
    defaults = shipped_file("serving.properties").read_text() if for_djl else ""
    properties = javaproperties.PropertiesFile.loads(defaults)
    properties.update({_key_in_file(key): value for key, value in sorted(options.items())})
    return properties.dumps()


def _key_in_file(key: str) -> str:
    """Spell a key as DJL expects it, such as `option.dtype` or `gpu.maxWorkers`."""
    device, dot, name = key.lower().rpartition(".")
    if name in UNPREFIXED_KEYS:
        return f"{device}{dot}{UNPREFIXED_KEYS[name]}"
    return f"option.{key}"
