"""Keep a checkpoint to its own folder.

A checkpoint may come from anywhere. If it could name another file on this machine, clients would read that file as a
chat template or a vocabulary, and a package would carry it away.
"""

from __future__ import annotations

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from utilities.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    INDEX_FILES,
    LICENCE_FILES,
    LITGPT_WEIGHTS,
    MODULES_FILE,
    SMALL_FILES,
    WEIGHT_FILES,
    shards_in,
)
from utilities.errors import LoadError
from utilities.settings import Settings

PEFT_FILES = (ADAPTER_CONFIG, *ADAPTER_FILES)
# Whatever a load, a merge or a package reads by its name. A training run's folder also has links to data and logs.
FILES_THAT_ARE_READ = (
    *SMALL_FILES,
    *WEIGHT_FILES,
    *LICENCE_FILES,
    *PEFT_FILES,
    *(f"adapters/*/{name}" for name in PEFT_FILES),
    LITGPT_WEIGHTS,
    "*.index.json",
    "*.py",
    "serving.properties",
    "code/serving.properties",
)
# The caches of the Hub and of Ollama name each file by the hash of its content, so a link to one reaches nothing else.
# The Hub's repositories may share one, which is then in a folder for the hash's first two digits.
BLOB = re.compile(r".*/blobs/([0-9a-f]{2}/|sha256-)?([0-9a-f]{40}|[0-9a-f]{64})")


def is_trusted(folder: Path, settings: Settings) -> bool:
    """Whether the operator answers for a folder: by trust_remote_code, or by keeping it in the model directory."""
    return settings.trust_remote_code or (
        settings.model_dir is not None and is_inside(folder, Path(settings.model_dir))
    )


def is_inside(path: Path, folder: Path) -> bool:
    """Whether a path, with its links followed, is in the folder."""
    return _follow_links(path).is_relative_to(_follow_links(folder))


def require_self_contained(folder: Path) -> None:
    """Raise if any file that we would read for this checkpoint lies outside its folder."""
    require_inside(folder, (file for pattern in FILES_THAT_ARE_READ for file in folder.glob(pattern)))
    require_inside(folder, (shard for name in INDEX_FILES for shard in shards_in(folder / name)))
    require_inside(folder, _module_files(folder))


def require_inside(folder: Path, paths: Iterable[Path]) -> None:
    """Raise for the first of a checkpoint's paths that leads out of its folder."""
    for path in paths:
        target = _follow_links(path)
        if not (BLOB.fullmatch(target.as_posix()) or is_inside(target, folder)):
            raise LoadError(
                f"{path} leads to {target}, and a checkpoint may name no file outside its folder. Put a copy or a hard "
                f"link in {folder}"
            )


def names_a_path(model: str) -> bool:
    """Whether a model's name would be taken for a path on this machine, and not for a Hub id."""
    return model.startswith(("/", ".", "~")) or ".." in Path(model).parts or Path(model).exists()


@contextmanager
def view_of(folder: Path, files: Iterable[Path]) -> Iterator[Path]:
    """Yield a temporary folder with links to only these of a checkpoint's files, for transformers to load from.

    Given the real folder, transformers acts on whatever else it finds there, such as an adapter with another base.
    """
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, folder.resolve().name)  # transformers names a checkpoint's own modules after its folder
        view.mkdir()
        for file in files:
            link = view / file.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
        yield view


def _follow_links(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises for a loop


def _module_files(folder: Path) -> list[Path]:
    """Return the folders that sentence-transformers' list of modules names, and the files that they may hold."""
    try:
        modules = [folder / entry["path"] for entry in json.loads((folder / MODULES_FILE).read_bytes())]
    except (OSError, KeyError, TypeError, ValueError):  # there is none, or its reader will say what is wrong with it
        return []
    return [*modules, *(module / name for module in modules for name in ("config.json", *WEIGHT_FILES))]
