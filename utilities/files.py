"""Read text files, write files atomically, and compute their checksums."""

from __future__ import annotations

import hashlib
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from safetensors import SafetensorError

from utilities.errors import LoadError

HASH_BLOCK_BYTES = 1 << 20


@contextmanager
def atomic_write(target: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a temporary path for the caller to create, and move it to `target` if the block raises nothing.

    It may be a file or a folder. A target that contains one of the `inputs`, or the working directory, is refused.
    """
    target = target.expanduser().resolve()
    refuse_to_replace(target, [*inputs, Path.cwd()])
    _check_replaceable(target, overwrite)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            draft = Path(scratch, "new")
            yield draft
            _check_replaceable(target, overwrite)  # it may have appeared since
            _replace(target, draft, backup=Path(scratch, "old"))
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{target} was not written: {error}") from error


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


def _replace(target: Path, draft: Path, backup: Path) -> None:
    """Move `draft` to `target`, and put the old target back if that fails. A rename cannot replace a full folder."""
    try:
        if target.exists():
            target.rename(backup)
        draft.rename(target)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)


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
