"""Read text files, write files atomically, and compute their checksums."""

from __future__ import annotations

import fcntl
import glob
import hashlib
import io
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from filelock import FileLock
from safetensors import SafetensorError

from utilities.errors import LoadError

HASH_BLOCK_BYTES = 1 << 20
DRAFT, BACKUP, LOCK = "new", "old", "lock"  # what a scratch folder holds


@contextmanager
def atomic_write(target: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path for the caller to create, and move it to `target` if the block raises nothing.

    It may be a file or a folder. A target that contains one of the `inputs`, or the working directory, is refused.
    What an earlier writer of this target left when it was killed is removed.
    """
    target = target.expanduser().resolve()
    refuse_to_replace(target, [*inputs, Path.cwd()])
    with _explain_failed_write(target):
        _remove_abandoned_scratch(target)
        _check_replaceable(target, overwrite)
        with _scratch_folder(target) as scratch:
            yield scratch / DRAFT
            _check_replaceable(target, overwrite)  # it may have appeared since
            _replace(target, scratch)


def write_once(target: Path, write: Callable[[Path], object]) -> Path:
    """Have `write` create `target` unless it exists, and return it. Of workers that start together, one writes."""
    if not target.exists():
        with _explain_failed_write(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(target.with_suffix(".lock")):
                if not target.exists():
                    write(target)
    return target


def refuse_to_replace(target: Path, inputs: Iterable[Path]) -> None:
    """Raise if replacing `target` would delete one of these paths."""
    target = target.expanduser().resolve()
    for path in inputs:
        if path.resolve().is_relative_to(target):
            raise LoadError(f"{target} holds {path}, which is in use. Write somewhere else")


def _check_replaceable(target: Path, overwrite: bool) -> None:
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if target.exists() and not (overwrite or is_empty_folder):
        raise LoadError(f"{target} already exists. Pass --force to replace it")


@contextmanager
def _explain_failed_write(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{target} was not written: {error}") from error


@contextmanager
def _scratch_folder(target: Path) -> Iterator[Path]:
    """Yield a folder beside `target`. Its lock, which ends with this process, shows that it is in use."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=_scratch_prefix(target), dir=target.parent) as scratch,
        Path(scratch, LOCK).open("w") as lock,
    ):
        with suppress(OSError):  # some network file systems have no locks, and then no one else can take it either
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(scratch)


def _remove_abandoned_scratch(target: Path) -> None:
    """Remove the scratch folders of writers that were killed. One may hold the only copy of the old target."""
    for scratch in target.parent.glob(f"{glob.escape(_scratch_prefix(target))}*"):
        with suppress(OSError), (scratch / LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which raises while the writer lives
            _restore(target, scratch)
            shutil.rmtree(scratch)


def _scratch_prefix(target: Path) -> str:
    return f".{target.name}.partial-"


def _replace(target: Path, scratch: Path) -> None:
    """Move the draft to `target`, and put the old target back if that fails. A rename cannot replace a full folder."""
    try:
        if target.exists():
            target.rename(scratch / BACKUP)
        (scratch / DRAFT).rename(target)
    finally:
        _restore(target, scratch)


def _restore(target: Path, scratch: Path) -> None:
    if (scratch / BACKUP).exists() and not target.exists():
        (scratch / BACKUP).rename(target)


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """Open a user's text file, in UTF-8 or UTF-16, and read every kind of line ending as a line feed."""
    try:
        with file.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as text:
            yield text
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 30, 0) : error.start].decode(error.encoding, "ignore")
        raise LoadError(f"{file} is not valid {error.encoding.upper()} after {before!r}. Save it as UTF-8") from None


def read_text(file: Path) -> str:
    with open_text(file) as text:
        return text.read()


def sha256_of(files: Iterable[Path], salt: str = "") -> str:
    """Return one hex digest of the salt and all the files' contents, in order."""
    digest = hashlib.sha256(salt.encode())
    for path in files:
        with path.open("rb") as file:
            while block := file.read(HASH_BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()
