"""Check a model's files against the checksums that came with them, in a package's manifest or in the Hub's cache.

Damaged weights still load, and give fluent nonsense.
"""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from utilities.checkpoint.files import read_json
from utilities.errors import LoadError
from utilities.files import sha256_of
from utilities.machine import cache_directory, usable_cores

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
MAX_DEPTH_IN_PACKAGE = 3  # that of an adapter's weights
SHA256 = re.compile(r"[0-9a-f]{64}")


class Checksum(NamedTuple):
    sha256: str
    source: str
    remedy: str


def verify_files(weights: Sequence[Path], small_files: Sequence[Path] = ()) -> None:
    """Raise if any weights differ from their checksum. A small file gets a warning, since people edit those."""
    files = [*weights, *small_files]
    with ThreadPoolExecutor(usable_cores()) as pool:
        mismatches = list(pool.map(_find_mismatch, files))
    for file, checksum in zip(files, mismatches, strict=True):
        if checksum and file in weights:
            raise LoadError(
                f"{file} is damaged: it does not match the checksum in {checksum.source}. {checksum.remedy}. If you "
                "changed it on purpose, set option.verify_checksums=false"
            )
        if checksum:
            logger.warning("%s does not match the checksum in %s. It was edited or is damaged.", file, checksum.source)


def _find_mismatch(file: Path) -> Checksum | None:
    """Return the file's checksum if it has one that it fails. A file that passes is not read again until it changes."""
    checksum = _from_manifest(file) or _from_hub_cache(file)
    if checksum is None:
        return None
    status = file.stat()
    facts = (checksum.sha256, str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    receipt = cache_directory() / "verified" / hashlib.sha256(repr(facts).encode()).hexdigest()
    if receipt.exists():
        return None
    try:
        if sha256_of([file]) != checksum.sha256:
            return checksum
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from error
    with suppress(OSError):
        receipt.parent.mkdir(exist_ok=True)
        receipt.touch()
    return None


def _from_manifest(file: Path) -> Checksum | None:
    for folder in file.absolute().parents[:MAX_DEPTH_IN_PACKAGE]:
        with suppress(LoadError, KeyError, TypeError):  # there is none here, or it is another program's
            manifest = read_json(folder / MANIFEST)
            sha256 = manifest["files"][file.absolute().relative_to(folder).as_posix()]["sha256"]
            if {"format_version", "target"} <= manifest.keys():
                return Checksum(sha256, str(folder / MANIFEST), "Copy or unpack the package again")
    return None


def _from_hub_cache(file: Path) -> Checksum | None:
    """Return the checksum of a large file from the Hub, whose cache names such a file after it."""
    blob = file.resolve()
    if blob.parent.name == "blobs" and SHA256.fullmatch(blob.name):
        return Checksum(blob.name, "the Hub's cache", f"Delete {blob}, and it will be downloaded again")
    return None
