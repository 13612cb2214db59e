"""Read and write a DJL model directory: its serving.properties and its model.py."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import javaproperties

from utilities.errors import LoadError
from utilities.files import read_text

SOURCE_ROOT = Path(__file__).parents[2]
PACKAGED = Path(__file__).parent / "shipped"  # where setup.py puts the two files in a wheel

# The keys that DJL reads without the `option.` prefix.
PLAIN_KEYS = frozenset(
    """
    batch_size engine job_queue_size load_on_devices max_batch_delay max_idle_time maxWorkers minWorkers
    retry_threshold
    """.split()
)


def shipped(name: str) -> Path:
    return (PACKAGED if PACKAGED.is_dir() else SOURCE_ROOT) / name


def write_model_directory(folder: Path, options: Mapping[str, str]) -> None:
    folder.mkdir(parents=True)
    shutil.copy(shipped("model.py"), folder)
    (folder / "serving.properties").write_text(properties_text(options))


def properties_text(options: Mapping[str, str], for_djl: bool = True) -> str:
    options = dict(options)
    if options.get("rolling_batch", "disable") != "disable" or options.get("batch_size", "1") != "1":
        options.setdefault("async_mode", "false")  # asking for another mode is enough to leave the default one
    entries = {_spelling(key): value for key, value in sorted(options.items())}
    file = javaproperties.PropertiesFile.loads(shipped("serving.properties").read_text() if for_djl else "")
    file.update(entries)
    return file.dumps()


def _spelling(key: str) -> str:
    device, dot, name = key.lower().rpartition(".")
    plain = {each.lower(): each for each in PLAIN_KEYS}.get(name)
    return f"{device}{dot}{plain}" if plain else f"option.{key}"


def read_options(file: Path) -> dict[str, str]:
    """Without the `option.` prefix. Empty if there is no such file."""
    try:
        entries = javaproperties.loads(read_text(file)) if file.is_file() else {}
    except javaproperties.InvalidUEscapeError as error:
        raise LoadError(f"{file}: {error}. A backslash must be doubled") from None
    return {key.removeprefix("option."): value.strip() for key, value in entries.items()}


def options_in_environment() -> dict[str, str]:
    named = ((name, value) for name, value in os.environ.items() if name.startswith("OPTION_") and value)
    return {name.removeprefix("OPTION_").lower(): value for name, value in named}
