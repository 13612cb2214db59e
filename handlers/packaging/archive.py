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

from utilities.checkpoint.checksums import MANIFEST

Contents: TypeAlias = Mapping[str, Path | bytes]  # each name in the package, with the file to copy or the bytes
AddFile: TypeAlias = Callable[[str, int, Any], None]  # takes a name, a size, and a stream to read that much from

FORMAT_VERSION = 1
BLOCK_BYTES = 1 << 20
GZIP_LEVEL = 1  # weights hardly compress, and higher levels take several times as long


def write_package(contents: Contents, description: Mapping[str, Any], out: Path, as_tar: bool) -> dict[str, Any]:
    """Write the contents, and a manifest of their sizes and checksums. Return the manifest."""
    files = {}
    writer = _tar_writer(out) if as_tar else _folder_writer(out)
    with writer as add:
        for name, source in sorted(contents.items()):
            stream, size = _open_source(source)
            with stream:
                reader = _HashingReader(stream)
                add(name, size, reader)
            files[name] = {"bytes": size, "sha256": reader.digest.hexdigest()}
        manifest = {"format_version": FORMAT_VERSION, **description, "files": files}
        text = json.dumps(manifest, indent=1).encode() + b"\n"
        add(MANIFEST, len(text), io.BytesIO(text))
    return manifest


def _open_source(source: Path | bytes) -> tuple[BinaryIO, int]:
    """Return a stream of the source's bytes, and their number."""
    if isinstance(source, bytes):
        return io.BytesIO(source), len(source)
    return source.open("rb"), source.stat().st_size


class _HashingReader:
    """Hashes a stream as it is read, so that the weights are read only once."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.digest = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        block = self._stream.read(size)
        self.digest.update(block)
        return block


@contextmanager
def _folder_writer(out: Path) -> Iterator[AddFile]:
    def add(name: str, _: int, stream: Any) -> None:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        with (out / name).open("wb") as file:
            shutil.copyfileobj(stream, file, BLOCK_BYTES)

    yield add


@contextmanager
def _tar_writer(out: Path) -> Iterator[AddFile]:
    def add(name: str, size: int, stream: Any) -> None:
        entry = tarfile.TarInfo(name)  # it has no owner and no time, which would differ between builds
        entry.size = size
        tar.addfile(entry, stream)

    with (
        out.open("wb") as file,
        gzip.GzipFile(filename="", mode="wb", compresslevel=GZIP_LEVEL, fileobj=file, mtime=0) as compressed,
        tarfile.TarFile(fileobj=compressed, mode="w", copybufsize=BLOCK_BYTES) as tar,
    ):
        yield add
