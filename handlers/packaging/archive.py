"""Write a package as a folder or a .tar.gz. Files are streamed, and the same contents give the same bytes."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

Contents: TypeAlias = Mapping[str, Path | bytes]
Add: TypeAlias = Callable[[str, int, Any], None]  # a name, a size, and something to read that much from

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
BLOCK_BYTES = 1 << 20
COMPRESSION = 1  # weights hardly compress, and higher levels take several times as long


def write_package(contents: Contents, description: Mapping[str, Any], out: Path, as_tar: bool) -> dict[str, Any]:
    """Returns the manifest."""
    files = {}
    with _tar(out) if as_tar else _folder(out) as add:
        for name, source in sorted(contents.items()):
            size = len(source) if isinstance(source, bytes) else source.stat().st_size
            with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
                add(name, size, hashed := _Hashing(stream))
            files[name] = {"bytes": size, "sha256": hashed.digest.hexdigest()}
        manifest = {"format_version": FORMAT_VERSION, **description, "files": files}
        text = json.dumps(manifest, indent=1).encode() + b"\n"
        add(MANIFEST, len(text), io.BytesIO(text))
    return manifest


class _Hashing:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.digest = stream, hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        block = self._stream.read(size)
        self.digest.update(block)
        return block


@contextmanager
def _folder(out: Path) -> Iterator[Add]:
    def add(name: str, _: int, stream: Any) -> None:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with (out / name).open("wb") as file:
            shutil.copyfileobj(stream, file, BLOCK_BYTES)

    yield add


@contextmanager
def _tar(out: Path) -> Iterator[Add]:
    def add(name: str, size: int, stream: Any) -> None:
        entry = tarfile.TarInfo(name)  # with no owner and no time
        entry.size = size
        tar.addfile(entry, stream)

    with (
        out.open("wb") as file,
        gzip.GzipFile(filename="", mode="wb", compresslevel=COMPRESSION, fileobj=file, mtime=0) as compressed,
        tarfile.TarFile(fileobj=compressed, mode="w", copybufsize=BLOCK_BYTES) as tar,
    ):
        yield add
