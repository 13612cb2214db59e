"""Check a model's files against the checksums that came with them, in a package's manifest or in the Hub's cache.

Damaged weights still load, and give fluent nonsense.
"""

from __future__ import annotations

import hashlib
import logging
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from utilities.checkpoint.files import read_json
from utilities.errors import LoadError
from utilities.system.files import sha256_of
from utilities.system.machine import cache_directory, usable_cores

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
MAX_DEPTH_IN_PACKAGE = 5  # that of models/NAME/adapters/NAME/adapter_model.safetensors
SHA256 = re.compile(r"[0-9a-f]{64}")
MIN_REMEMBERED_BYTES = 64 << 20  # a smaller file is hashed in a blink
SETTLING_SECONDS = 2  # the coarsest clock of a file system, within a tick of which a second change would not show


class Checksum(NamedTuple):
    sha256: str
    source: str
    remedy: str


def verify_files(weights: Sequence[Path], small_files: Sequence[Path] = ()) -> None:
    """Raise if any weights differ from their checksum. A small file gets a warning, since people edit those."""
    known = {file: _from_manifest(file) or _from_hub_cache(file) for file in (*weights, *small_files)}
    checksums = {file: checksum for file, checksum in known.items() if checksum}
    for (file, checksum), digest in zip(checksums.items(), digests_of(list(checksums)), strict=True):
        if digest == checksum.sha256:
            continue
        if file in weights:
            raise LoadError(
                f"{file} is damaged: it does not match the checksum in {checksum.source}. {checksum.remedy}. If you "
                "changed it on purpose, set option.verify_checksums=false"
            )
        logger.warning("%s does not match the checksum in %s. It was edited or is damaged.", file, checksum.source)


def digests_of(files: Sequence[Path]) -> list[str]:
    """Return the SHA-256 of each file's content, reading several at once."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(_digest_of, files))


def _digest_of(file: Path) -> str:
    try:
        record = _record_for(file)
        with suppress(OSError):
            if record and SHA256.fullmatch(remembered := record.read_text()):
                return remembered
        digest = sha256_of([file])
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from error
    if record:
        with suppress(OSError):
            record.parent.mkdir(exist_ok=True)
            record.write_text(digest)
    return digest


def _record_for(file: Path) -> Path | None:
    """Return where a large file's digest is remembered until the file is next written to, or None if it is not.

    Tools such as tar and cp keep a file's size and its time of modification. Only the kernel sets its time of change.
    """
    status = file.stat()
    if status.st_size < MIN_REMEMBERED_BYTES or time.time() - status.st_ctime < SETTLING_SECONDS:
        return None
    facts = (str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache_directory() / "digests" / hashlib.sha256(repr(facts).encode()).hexdigest()


def _from_manifest(file: Path) -> Checksum | None:
    for folder in file.absolute().parents[:MAX_DEPTH_IN_PACKAGE]:
        with suppress(LoadError, KeyError, TypeError):  # there is none here, or it is another program's
            manifest = read_json(folder / MANIFEST)
            sha256 = manifest["files"][file.absolute().relative_to(folder).as_posix()]["sha256"]
            if {"format_version", "target"} <= manifest.keys():
                return Checksum(sha256, str(folder / MANIFEST), "Copy or unpack the package again")
    return None


def _from_hub_cache(file: Path) -> Checksum | None:
    """Return the checksum of a large file from the Hub, whose cache names such a file after it.

    That may be a link in turn, to a file that several repositories share and that is named after another hash.
    """
    content = file.resolve()
    while file.parent.name != "blobs" and file.is_symlink() and content.exists():
        file = file.parent / file.readlink()
    if file.parent.name == "blobs" and SHA256.fullmatch(file.name):
        return Checksum(file.name, "the Hub's cache", f"Delete {content}, and it will be downloaded again")
    return None
