"""Keep the matrices that a load rounds in the cache folder, so that the next start only has to read them.

A model's entry is one file, named by a hash of all that its matrices depend on. They are kept as every back end takes
them, before a kernel lays them out. No fault of the cache stops a load, which then rounds the matrices itself.
"""

from __future__ import annotations

import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from utilities.errors import LoadError
from utilities.kernels.interface import Backend
from utilities.model.matrix_file import DamagedFileError, MatrixReader, MatrixWriter
from utilities.model.modules import Module
from utilities.model.parameters import quantizable_modules, tensor_shapes
from utilities.model.spec import DecoderSpec
from utilities.model.weights import Weights
from utilities.quantization.formats import QuantizedTensor
from utilities.system.files import sha256_of
from utilities.system.machine import CACHE_VARIABLE, WEIGHT_CACHE_VARIABLE, cache_directory, weight_cache_limit

logger = logging.getLogger(__name__)

MIN_BYTES = 16 << 20  # less is rounded in a blink
MAX_SHARE_OF_FREE_DISK = 0.5
ENTRY, DRAFT = ".matrices", ".partial"
SOURCES = Path(__file__).parents[1]


class WeightCache:
    """Where a load looks for each matrix before rounding it. This one has none, and keeps none."""

    def find(self, module: Module) -> QuantizedTensor | None:
        return None

    def keep(self, module: Module, matrix: QuantizedTensor) -> None:
        pass


NO_CACHE = WeightCache()


@contextmanager
def open_weight_cache(weights: Weights, spec: DecoderSpec, backend: Backend) -> Iterator[WeightCache]:
    """Yield the cache for one load. A new entry appears only if the block raises nothing.

    So the weights in an entry have passed the load's checks. A GPU gets none, since it rounds faster than we can hash.
    """
    modules = _modules_to_round(spec)
    size = sum(_rounded_bytes(module, spec) for module in modules)
    if backend.device.type != "cpu" or size < MIN_BYTES or not _fits_the_limit(size):
        yield NO_CACHE
        return
    compute_key = partial(_key, weights, spec, backend, modules)
    key = compute_key()
    if key is None:
        yield NO_CACHE
        return
    file = cache_directory() / "weights" / f"{key}{ENTRY}"
    with ExitStack() as cleanup:
        if found := _open_entry(file, cleanup):
            stored = spec.quantization.stored if spec.quantization else ()
            if first := next((each for each in modules if each.weight in stored and found.has(each)), None):
                weights.read(first.weight)  # which warns that the checkpoint's own format is not the one in use
            yield found
            return
        new = _NewEntry(file, size, cleanup)
        yield new
        # Nothing is kept of a checkpoint that was written to while we read it, or that is no longer there to check.
        with suppress(LoadError):
            if new.is_writing and compute_key() == key:
                new.commit()


class _Entry(WeightCache):
    def __init__(self, file: Path, reader: MatrixReader) -> None:
        self._file = file
        self._reader = reader
        self._is_damaged = False

    def has(self, module: Module) -> bool:
        return not self._is_damaged and _name(module) in self._reader

    def find(self, module: Module) -> QuantizedTensor | None:
        try:
            return self._reader.read(_name(module)) if self.has(module) else None
        except (DamagedFileError, OSError) as error:
            self._is_damaged = True
            _discard(self._file, error)
            return None


class _NewEntry(WeightCache):
    """Writes a draft, and renames it once it is whole. Of workers that start together, one writes and none waits."""

    def __init__(self, file: Path, size: int, cleanup: ExitStack) -> None:
        self._file = file
        self._draft = file.with_suffix(DRAFT)
        self._size = size
        self._cleanup = cleanup
        self._has_started = False
        self._writer: MatrixWriter | None = None

    @property
    def is_writing(self) -> bool:
        return self._writer is not None

    def keep(self, module: Module, matrix: QuantizedTensor) -> None:
        with self._giving_up_on_failure():
            if not self._has_started:
                self._has_started = True
                self._writer = self._start()
            if self._writer is not None:
                self._writer.add(_name(module), matrix)

    def commit(self) -> None:
        assert self._writer is not None
        with self._giving_up_on_failure():
            self._writer.finish()
            self._draft.replace(self._file)
            _evict(self._file.parent, weight_cache_limit())  # other models may have been added meanwhile
            logger.info("Kept the rounded weights for the next start, in %s", self._file)

    def _start(self) -> MatrixWriter:
        folder = self._file.parent
        folder.mkdir(exist_ok=True)
        self._cleanup.enter_context(FileLock(self._file.with_suffix(".lock"), timeout=0))
        self._draft.unlink(missing_ok=True)  # a worker that was killed leaves its own
        _evict(folder, weight_cache_limit() - self._size)
        if self._size > MAX_SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free:
            raise OSError(f"their {self._size / 1e9:.1f} GB would take more than half of the free space")
        self._draft.touch(mode=0o600)  # other users may have no right to read the checkpoint
        stream = self._draft.open("wb")
        self._cleanup.callback(self._remove_draft, stream)
        return MatrixWriter(stream)

    def _remove_draft(self, stream: BinaryIO) -> None:
        with suppress(OSError), stream:  # closing it tries once more to write what a full disk refused
            self._draft.unlink()

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            pass  # another worker is writing this entry
        except (OSError, NotImplementedError) as error:  # the second is for a file system that has no locks
            self._writer = None
            logger.warning(
                "The rounded weights cannot be kept in %s (%s), so each start rounds them again. Set %s to another "
                "folder, or %s to 0.",
                self._file.parent,
                error,
                CACHE_VARIABLE,
                WEIGHT_CACHE_VARIABLE,
            )


def _open_entry(file: Path, cleanup: ExitStack) -> _Entry | None:
    try:
        reader = MatrixReader(cleanup.enter_context(file.open("rb")))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (DamagedFileError, OSError) as error:
        _discard(file, error)
        return None
    with suppress(OSError):
        os.utime(file)  # which puts it last in line for eviction
    logger.info("Reading the rounded weights from %s", file)
    return _Entry(file, reader)


def _discard(file: Path, error: Exception) -> None:
    logger.warning("%s cannot be used (%s), so the weights are rounded again.", file, error)
    with suppress(OSError):
        file.unlink()


def _evict(folder: Path, limit: int) -> None:
    """Delete the entries and drafts that were used longest ago, until the rest take no more than `limit` bytes."""
    found = []
    for file in (*folder.glob(f"*{ENTRY}"), *folder.glob(f"*{DRAFT}")):
        with suppress(FileNotFoundError):  # another worker was quicker
            status = file.stat()
            found.append((status.st_mtime_ns, status.st_size, file))
    for _, size, file in sorted(found, reverse=True):
        limit -= size
        if limit < 0:
            file.unlink(missing_ok=True)


def _fits_the_limit(size: int) -> bool:
    cache_directory()  # which sets the limit to 0 if only a temporary folder can be written
    limit = weight_cache_limit()
    if 0 < limit < size:
        message = "The rounded weights take %.1f GB, so each start rounds them again. To keep them, raise %s."
        logger.warning(message, size / 1e9, WEIGHT_CACHE_VARIABLE)
    return size <= limit


def _modules_to_round(spec: DecoderSpec) -> list[Module]:
    """Return the matrices that a load may round: those of a recipe, and those stored in a format that we lack."""
    if spec.quantization is None:
        return []
    names = (spec.quantization.formats.keys() - spec.quantization.stored) | spec.quantization.inexact
    return [module for module in quantizable_modules(spec) if module.weight in names]


def _rounded_bytes(module: Module, spec: DecoderSpec) -> int:
    weight_format = spec.format_of(module.weight)
    assert weight_format is not None
    assert module.inputs is not None
    return round(module.outputs.size * module.inputs.size * weight_format.bytes_per_weight)


def _name(module: Module) -> str:
    """Return what tells a module's matrix from any other that is rounded from the same checkpoint."""
    return f"{module.weight} {module.expert} {module.transposed} {module.input_norm}"


def _key(weights: Weights, spec: DecoderSpec, backend: Backend, modules: Sequence[Module]) -> str | None:
    """Hash the weights, how they are rounded, the types that the load checks them against, and our own source."""
    fingerprint = weights.fingerprint()
    if fingerprint is None:
        return None
    formats = [(_name(module), spec.format_of(module.weight)) for module in modules]
    facts = (fingerprint, formats, tensor_shapes(spec), spec.layout.norm_offset, backend.dtype, backend.cache_dtype)
    return hashlib.sha256(repr((facts, _source_digest())).encode()).hexdigest()[:32]


@cache
def _source_digest() -> str:
    return sha256_of(sorted(file for file in SOURCES.rglob("*") if file.suffix in (".py", ".h", ".cpp")))
