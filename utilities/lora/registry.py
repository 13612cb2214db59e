"""The registry of the LoRA adapters that requests can name."""

from __future__ import annotations

import logging
import reprlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from utilities.errors import LoadError, RequestError
from utilities.hooks import Formatters

if TYPE_CHECKING:
    from utilities.kernels.batch import Adapter

logger = logging.getLogger(__name__)

FOLDER = "adapters"
MAX_ADAPTERS = 1024


def adapters_in(roots: Iterable[Path]) -> dict[str, Path]:
    """Return the folders inside each root's `adapters` folder, by name."""
    return {found.name: found for root in roots for found in sorted(root.glob(f"{FOLDER}/[!.]*")) if found.is_dir()}


def refusal(name: str, reason: object) -> LoadError:
    return LoadError(f"The adapter {name!r} is refused: {reason}")


@dataclass(frozen=True)
class LoadedAdapter:
    """An adapter whose weights are in the back end's memory."""

    weights: Adapter
    digest: bytes  # identifies it in the prefix cache, since a name can later be given to other weights
    formatters: Formatters = field(default_factory=Formatters)  # from its own model.py


class Adapters:
    """Loads adapters on a background thread, and finds them by name.

    A request keeps the weights that it was given, so replacing or removing an adapter never affects one in flight.
    """

    def __init__(self, load: Callable[[Path], LoadedAdapter]) -> None:
        self._load = load
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="adapters")
        self._entries: dict[str, Future[LoadedAdapter]] = {}  # a refused adapter stays, to report its reason
        self._lock = threading.Lock()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    @property
    def names(self) -> list[str]:
        """The adapters that have loaded."""
        return [name for name, entry in list(self._entries.items()) if entry.done() and not entry.exception()]

    def begin(self, name: str, folder: Path) -> Future[LoadedAdapter]:
        """Start loading an adapter. Requests that name it wait for this load, and fail with its error if it fails."""
        with self._lock:
            if name not in self._entries and len(self._entries) >= MAX_ADAPTERS:
                raise refusal(name, f"the limit is {MAX_ADAPTERS} adapters")
            self._entries[name] = self._loader.submit(self._load_or_refuse, name, folder)
            return self._entries[name]

    def register(self, name: str, folder: Path) -> None:
        """Load an adapter and wait for it. If that fails, raise, and keep any adapter that had this name."""
        if name in self.names:
            entry = self._loader.submit(self._load_or_refuse, name, folder)
            entry.result()
            self._entries[name] = entry
        else:
            self.begin(name, folder).result()

    def register_all_in(self, roots: Iterable[Path]) -> None:
        """Load every adapter under these roots. One that is refused is logged, and does not stop the others."""
        for name, folder in adapters_in(roots).items():
            self.begin(name, folder).exception()  # waits without raising

    def unregister(self, name: str) -> None:
        self._entries.pop(name, None)

    def find(self, name: str, timeout: float | None = None) -> LoadedAdapter:
        """Return the adapter that a request names, waiting for it if it is still loading."""
        entry = self._entries.get(name)
        if entry is None:
            raise RequestError(f"There is no adapter {reprlib.repr(name)}. Registered: {reprlib.repr(self.names)}")
        if not wait([entry], timeout).done:
            raise RequestError(f"The adapter {name!r} did not load within option.request_timeout", 504)
        if error := entry.exception():
            raise RequestError(str(error))
        return entry.result()

    def _load_or_refuse(self, name: str, folder: Path) -> LoadedAdapter:
        try:
            adapter = self._load(folder)
        except Exception as error:  # a file that is not what it claims, or a device with no room
            logger.error("%s", refusal(name, error))
            raise refusal(name, error) from None
        logger.info("Registered the adapter %r", name)
        return adapter
