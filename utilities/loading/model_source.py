"""Resolve the options' model to a checkpoint's folder. A LoRA adapter or a GGUF file gets one in the cache."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from utilities.checkpoint.checksums import digests_of, verify_files
from utilities.checkpoint.containment import is_inside, is_trusted, names_a_path, require_inside, require_self_contained
from utilities.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    MODULE_WEIGHTS,
    SMALL_FILES,
    is_adapter,
    locate,
    locate_gguf,
    read_json,
    small_files,
    weight_files,
)
from utilities.errors import LoadError
from utilities.settings import Settings
from utilities.system.files import atomic_write, write_once
from utilities.system.machine import cache_directory
from utilities.system.timeline import START

logger = logging.getLogger(__name__)

MERGE_VERSION = 1  # raise it when a merge of the same files would differ
GGUF_VERSION = 4  # and this when a GGUF file's folder would


def checkpoint_folder(settings: Settings, *, with_weights: bool = True) -> Path:
    """Return the folder to load. An adapter is merged with its base once, into the cache.

    A caller that needs no weights gets an adapter's base instead, so that nothing is merged.
    """
    START.begin("files")
    with_weights = with_weights and settings.load_format != "dummy"
    verifies = with_weights and settings.verify_checksums
    if gguf_files := locate_gguf(settings):
        given = Path(settings.model).expanduser()
        if given.is_dir() and not is_trusted(given, settings):
            require_inside(given, gguf_files)
        if verifies:
            verify_files(gguf_files)
        return _gguf_folder(gguf_files)
    folder = find_folder(settings, with_weights=with_weights)
    if not is_adapter(folder):
        if verifies:
            verify_files(weight_files(folder) + small_files(folder, patterns=MODULE_WEIGHTS), small_files(folder))
        if with_weights and (folder / ADAPTER_CONFIG).is_file():
            logger.warning(
                "%s also holds an adapter, which is not applied. If it should be, run djl-llm merge.", folder
            )
        return folder
    base = base_of(folder, settings, with_weights=with_weights)
    if not with_weights:
        return base
    if verifies:
        verify_adapter_and_base(folder, base)

    def write(merged: Path) -> None:
        logger.info("Merging %s with its base, once, into %s", settings.model, merged)
        merge(folder, base, merged)

    return write_once(cache_directory() / "merged" / _merge_fingerprint(folder, base), write)


def find_folder(settings: Settings, *, with_weights: bool = True) -> Path:
    """Return the folder of a checkpoint or an adapter. Unless it is trusted, it may name no file outside itself."""
    folder = locate(settings, with_weights=with_weights)
    is_ours = is_inside(folder, cache_directory() / "gguf")  # such a folder links to the GGUF files
    if not (is_ours or is_trusted(folder, settings)):
        require_self_contained(folder)
    return folder


def base_of(adapter: Path, settings: Settings, *, with_weights: bool = True) -> Path:
    """Return the folder of an adapter's base model: `option.base_model`, or else the one that its config names."""
    if not (adapter / ADAPTER_CONFIG).is_file():
        raise LoadError(f"{adapter} is not an adapter: it has no {ADAPTER_CONFIG}")
    config = read_json(adapter / ADAPTER_CONFIG)
    base = settings.base_model or config.get("base_model_name_or_path")
    remedy = "Name it with option.base_model, or to djl-llm merge with --base"
    if not isinstance(base, str) or not base:
        raise LoadError(f"{adapter / ADAPTER_CONFIG} names no base model. {remedy}")
    if settings.model_dir and settings.path(base).is_dir():
        base = str(settings.path(base))
    if not (settings.base_model or is_trusted(adapter, settings)) and names_a_path(base):
        raise LoadError(
            f"{adapter / ADAPTER_CONFIG} names the folder {base} as its base model, and an adapter may name only a Hub "
            f"id. {remedy}"
        )
    revision = None if settings.base_model else config.get("revision")
    try:
        return find_folder(
            settings.model_copy(update={"model_id": base, "revision": revision}), with_weights=with_weights
        )
    except LoadError as error:
        raise LoadError(f"The adapter's base model is not available: {error}. {remedy}") from error


def verify_adapter_and_base(adapter: Path, base: Path) -> None:
    verify_files(small_files(adapter, patterns=ADAPTER_FILES) + weight_files(base), small_files(base))


def merge(adapter: Path, base: Path, out: Path, *, overwrite: bool = False) -> None:
    """Write the adapter merged with its base to `out`, whole or not at all."""
    # Imported here, because they import torch, which the DJL launcher does not otherwise need.
    from utilities.checkpoint.reader import Checkpoint
    from utilities.lora.merging import write_merged
    from utilities.lora.peft import PeftAdapter

    with atomic_write(out, overwrite=overwrite, inputs=[adapter, base]) as draft:
        draft.mkdir()
        write_merged(PeftAdapter(adapter), Checkpoint(base), draft)


def _gguf_folder(files: Sequence[Path]) -> Path:
    """Return the folder that describes a GGUF model, writing it first if these files are new."""

    def write(folder: Path) -> None:
        from utilities.checkpoint.gguf.folder import write_folder  # a package has the folder, and may lack gguf

        with atomic_write(folder, overwrite=False) as draft:
            draft.mkdir()
            write_folder(files, draft)

    places = [str(file.resolve()) for file in files]  # which the folder links to
    return write_once(cache_directory() / "gguf" / _fingerprint(files, GGUF_VERSION, places), write)


def _merge_fingerprint(adapter: Path, base: Path) -> str:
    """Hash the files that a merge reads. A training run goes on writing others beside them."""
    of_adapter = small_files(adapter, patterns=[*SMALL_FILES, ADAPTER_CONFIG, *ADAPTER_FILES])
    of_base = small_files(base, with_code=True) + weight_files(base)
    return _fingerprint(of_adapter + of_base, MERGE_VERSION, len(of_adapter))


def _fingerprint(files: Sequence[Path], *other_facts: object) -> str:
    """Hash the files' names and contents, with whatever else a result that is made from them depends on."""
    contents = list(zip((file.name for file in files), digests_of(files), strict=True))
    return hashlib.sha256(repr((other_facts, contents)).encode()).hexdigest()[:32]
