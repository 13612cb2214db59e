"""The registry of the LoRA adapters that requests can name."""

from __future__ import annotations

import logging
import reprlib
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from utilities.errors import LoadError, RequestError
from utilities.formatters.hooks import Formatters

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
    has_other_template: bool = False  # whether it was saved with a chat template unlike the one that is served
    adapts_vision: bool = False  # whether it also changes the vision tower, which `weights` leave out


@dataclass
class _Entry:
    """One name's latest load, and the weights from its last good one."""

    folder: Path
    load: Future[None] = field(init=False)
    adapter: LoadedAdapter | None = None
    adapter_folder: Path | None = None

    @property
    def error(self) -> BaseException | None:
        return self.load.exception() if self.load.done() else None


class Adapters:
    """Loads adapters on a background thread, and finds them by name.

    A request keeps the weights that it was given, so replacing or removing an adapter never affects one in flight.
    """

    def __init__(self, load: Callable[[Path], LoadedAdapter], base_names: Sequence[str] = ()) -> None:
        self._load = load
        self._base_names = base_names
        self._loader = ThreadPoolExecutor(1, thread_name_prefix="adapters")
        self._entries: dict[str, _Entry] = {}  # a refused adapter stays, to report its reason
        self._removed: set[str] = set()
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        """Whether an adapter has this name, even one that is loading or was refused."""
        return name in self._entries

    @property
    def names(self) -> list[str]:
        """The adapters that have loaded."""
        return [name for name, entry in list(self._entries.items()) if entry.adapter]

    @property
    def updates(self) -> dict[str, dict[str, str]]:
        """The state of each adapter whose weights are not yet, or not at all, those that it was last given."""
        updates = {}
        for name, entry in list(self._entries.items()):
            if not entry.load.done():
                updates[name] = {"status": "loading"}
            elif entry.error:
                updates[name] = {"status": "failed", "error": str(entry.error)}
        return updates

    def folder(self, name: str) -> Path | None:
        """Return the folder that would restore an adapter, which is not that of a failed update."""
        entry = self._entries.get(name)
        if entry is None:
            return None
        return entry.adapter_folder if entry.adapter and entry.error else entry.folder

    def begin(self, name: str, folder: Path) -> Future[None]:
        """Start loading an adapter. Requests that name it wait. If it fails, any adapter that had this name stays."""
        if name in self._base_names:
            raise refusal(name, "the base model has that name. Rename one, or set option.served_model_name")
        with self._lock:
            if name not in self._entries and len(self._entries) >= MAX_ADAPTERS:
                raise refusal(name, f"the limit is {MAX_ADAPTERS} adapters")
            entry = self._entries.get(name) or _Entry(folder)
            entry.folder, entry.load = folder, self._loader.submit(self._load_into, entry, name, folder)
            self._entries[name] = entry
            return entry.load

    def register(self, name: str, folder: Path) -> None:
        """Do as `begin` does, wait for the load, and raise if it fails."""
        self.begin(name, folder).result()

    def register_all_in(self, roots: Iterable[Path]) -> None:
        """Load every adapter under these roots. One that fails to load is logged, and does not stop the others."""
        for name, folder in adapters_in(roots).items():
            self.begin(name, folder).exception()  # waits without raising

    def unregister(self, name: str) -> None:
        with self._lock:
            self._removed.add(name)
            self._entries.pop(name, None)

    def for_model(self, model: object, field: str = "model") -> str | None:
        """Return the adapter that a request's `model` names, or None for the base model. Raise a 404 if it is neither.

        Clients often send an endpoint's name, so a model with no adapters answers to any but a removed adapter's.
        """
        if not (model and isinstance(model, str)) or model in self._base_names:
            return None
        if model in self._entries:
            return model
        if self._entries or model in self._removed:
            names = ", ".join([*self._base_names, *self.names])
            raise RequestError(f"{field}: there is no model {reprlib.repr(model)}. The models are {names}", 404)
        return None

    def find(self, name: str, timeout: float | None = None) -> LoadedAdapter:
        """Return the adapter that a request names, waiting for it if it is still loading."""
        entry = self._entries.get(name)
        if entry is None:
            raise RequestError(f"There is no adapter {reprlib.repr(name)}. Registered: {reprlib.repr(self.names)}")
        load = entry.load
        if not wait([load], timeout).done:
            raise RequestError(f"The adapter {name!r} did not load within option.request_timeout", 504)
        if entry.adapter is None:
            raise RequestError(str(load.exception()))
        return entry.adapter

    def _load_into(self, entry: _Entry, name: str, folder: Path) -> None:
        try:
            entry.adapter, entry.adapter_folder = self._load(folder), folder
        except Exception as error:  # a file that is not what it claims, or a device with no room
            logger.error("%s%s", refusal(name, error), ". Its earlier weights stay in use" if entry.adapter else "")
            raise refusal(name, error) from None
        logger.info("Registered the adapter %r", name)
