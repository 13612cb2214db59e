"""The adapters that requests can name."""

from __future__ import annotations

import logging
import reprlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from utilities.errors import LoadError, RequestError

if TYPE_CHECKING:
    from utilities.kernels.batch import Adapter

logger = logging.getLogger(__name__)

FOLDER = "adapters"
MAX_ADAPTERS = 1024


def adapters_in(roots: Iterable[Path]) -> dict[str, Path]:
    return {found.name: found for root in roots for found in sorted(root.glob(f"{FOLDER}/[!.]*")) if found.is_dir()}


def refusal(name: str, reason: object) -> LoadError:
    return LoadError(f"The adapter {name!r} is refused: {reason}")


@dataclass(frozen=True)
class LoadedAdapter:
    weights: Adapter
    digest: bytes  # what the prefix cache knows it by, since a name can be given to other weights


class Adapters:
    """A request holds on to the weights that it was given, so a change here never reaches one in flight."""

    def __init__(self, load: Callable[[Path], LoadedAdapter]) -> None:
        self._load = load
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="adapters")
        self._entries: dict[str, Future[LoadedAdapter]] = {}  # refused ones too, with their reasons
        self._changing = threading.Lock()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    @property
    def names(self) -> list[str]:
        return [name for name, entry in list(self._entries.items()) if entry.done() and not entry.exception()]

    def begin(self, name: str, folder: Path) -> Future[LoadedAdapter]:
        """From now on, requests that name it wait for this load, and get its result or the reason that it failed."""
        with self._changing:
            if name not in self._entries and len(self._entries) >= MAX_ADAPTERS:
                raise refusal(name, f"the limit is {MAX_ADAPTERS} adapters")
            self._entries[name] = self._loader.submit(self._loaded, name, folder)
            return self._entries[name]

    def register(self, name: str, folder: Path) -> None:
        """For a caller that learns of a failure. Then an adapter that had this name stays."""
        if name in self.names:
            entry = self._loader.submit(self._loaded, name, folder)
            entry.result()
            self._entries[name] = entry
        else:
            self.begin(name, folder).result()

    def register_all_in(self, roots: Iterable[Path]) -> None:
        """One that is refused does not keep the model from serving."""
        for name, folder in adapters_in(roots).items():
            self.begin(name, folder).exception()

    def unregister(self, name: str) -> None:
        self._entries.pop(name, None)

    def find(self, name: str, patience: float | None = None) -> LoadedAdapter:
        entry = self._entries.get(name)
        if entry is None:
            raise RequestError(f"There is no adapter {reprlib.repr(name)}. Registered: {reprlib.repr(self.names)}")
        if not wait([entry], patience).done:
            raise RequestError(f"The adapter {name!r} did not load within option.request_timeout", 504)
        if error := entry.exception():
            raise RequestError(str(error))
        return entry.result()

    def _loaded(self, name: str, folder: Path) -> LoadedAdapter:
        try:
            adapter = self._load(folder)
        except Exception as error:  # a file that is not what it claims, or a device with no room
            logger.error("%s", refusal(name, error))
            raise refusal(name, error) from None
        logger.info("Registered the adapter %r", name)
        return adapter
