"""Read text files, write files atomically, and compute their checksums."""

from __future__ import annotations

import hashlib
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from safetensors import SafetensorError

from utilities.errors import LoadError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


@contextmanager
def atomic_write(target: Path, *, overwrite: bool, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields a path to create. It takes `target`'s place only if the block ends well."""
    target = target.expanduser().resolve()
    for path in (*inputs, Path.cwd()):
        if path.resolve().is_relative_to(target):
            raise LoadError(f"{target} holds {path}, which is in use. Write somewhere else")

    def refuse_to_overwrite() -> None:
        is_vacant = not target.exists() or (target.is_dir() and not any(target.iterdir()))
        if not (overwrite or is_vacant):
            raise LoadError(f"{target} already exists. Pass --force to replace it")

    refuse_to_overwrite()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
            draft, old = Path(scratch, "new"), Path(scratch, "old")
            yield draft
            refuse_to_overwrite()  # it may have appeared since
            try:
                if target.exists():
                    target.rename(old)
                draft.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{target} was not written: {error}") from error


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    """With every kind of line ending as a line feed."""
    try:
        with file.open("rb") as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as text:
            yield text
    except OSError as error:
        raise LoadError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 30, 0) : error.start].decode(error.encoding, "ignore")
        raise LoadError(f"{file} is not valid {error.encoding.upper()} after {before!r}. Save it as UTF-8") from None


def read_text(file: Path) -> str:
    with open_text(file) as text:
        return text.read()


def parse_json_line(line: str, where: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{where}: not JSON ({error}). Write one object per line, or name the file .txt") from None


def sha256_of(files: Iterable[Path], salt: str = "") -> str:
    digest = hashlib.sha256(salt.encode())
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
