"""The registry of the LoRA adapters that requests can name."""

from __future__ import annotations

import logging
import reprlib
import threading
import traceback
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
# A model directory with this file has links in its `adapters` for DJL to list, and they may be any model's.
LINKS_MARKER = ".adapters-are-links"
MAX_ADAPTERS = 1024


def adapters_in(roots: Iterable[Path]) -> dict[str, Path]:
    """Return the folders inside each root's `adapters` folder, by name."""
    roots = [root for root in roots if not (root / LINKS_MARKER).exists()]
    return {found.name: found for root in roots for found in sorted(root.glob(f"{FOLDER}/[!.]*")) if found.is_dir()}


class MissingFolderError(LoadError):
    """There is no folder where an adapter is said to be."""


def refusal(name: str, reason: object) -> LoadError:
    kind = MissingFolderError if isinstance(reason, MissingFolderError) else LoadError
    return kind(f"The adapter {name!r} is refused: {reason}")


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
        self.lock = threading.RLock()  # held for each change, and for its call of `on_change`
        # Told the folder that would restore an adapter, or None once it is removed, before any request sees the change.
        self.on_change: Callable[[str, Path | None], None] = lambda name, folder: None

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

    def is_taken(self, name: str) -> bool:
        """Whether an adapter has this name. One that was refused does not count, and one that is loading does."""
        entry = self._entries.get(name)
        return entry is not None and (entry.adapter is not None or entry.error is None)

    def folder(self, name: str) -> Path | None:
        """Return the folder of the weights that are served under a name, or else the one that it was last given."""
        entry = self._entries.get(name)
        return (entry.adapter_folder or entry.folder) if entry else None

    def digest(self, name: str) -> str | None:
        """Return what identifies the weights that are served under a name, if there are any."""
        entry = self._entries.get(name)
        return entry.adapter.digest.hex() if entry and entry.adapter else None

    def begin(self, name: str, folder: Path) -> Future[None]:
        """Start loading an adapter. Requests that name it wait. If it fails, any adapter that had this name stays."""
        if name in self._base_names:
            raise refusal(name, "the base model has that name. Rename one, or set option.served_model_name")
        with self.lock:
            if name not in self._entries and len(self._entries) >= MAX_ADAPTERS:
                raise refusal(name, f"the limit is {MAX_ADAPTERS} adapters")
            entry = self._entries.get(name) or _Entry(folder)
            entry.folder, entry.load = folder, self._loader.submit(self._load_into, entry, name, folder, is_own=True)
            self._entries[name] = entry
            if entry.adapter is None:
                self.on_change(name, folder)
            return entry.load

    def mirror(self, name: str, folder: Path | None) -> None:
        """Repeat a change that another process has made, where None is a removal. `on_change` is not told.

        The earlier weights go even if the load fails, since the other process no longer serves them.
        """
        with self.lock:
            if folder is None:
                self._removed.add(name)
                self._entries.pop(name, None)
                return
            entry = _Entry(folder)
            entry.load = self._loader.submit(self._load_into, entry, name, folder, is_own=False)
            self._entries[name] = entry

    def report(self, name: str) -> None:
        """Tell `on_change` of an adapter as it is now, such as one that was loaded before anyone listened."""
        with self.lock:
            self.on_change(name, self.folder(name))

    def unregister(self, name: str) -> None:
        with self.lock:
            self._removed.add(name)
            self._entries.pop(name, None)
            self.on_change(name, None)

    def forget_refusal(self, name: str) -> None:
        """Drop a new adapter that was refused, once whoever added it knows why. It would count towards the limit."""
        with self.lock:
            if name in self._entries and not self.is_taken(name):
                del self._entries[name]
                self.on_change(name, None)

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

    def _load_into(self, entry: _Entry, name: str, folder: Path, is_own: bool) -> None:
        try:
            adapter = self._load(folder)
        except Exception as error:  # a file that is not what it claims, or a device with no room
            logger.error("%s%s", refusal(name, error), ". Its earlier weights stay in use" if entry.adapter else "")
            traceback.clear_frames(error.__traceback__)  # the entry keeps the error, and its frames hold tensors
            raise refusal(name, error) from None
        with self.lock:
            entry.adapter, entry.adapter_folder = adapter, folder
            if is_own and self._entries.get(name) is entry:  # it may have been removed meanwhile
                self.on_change(name, folder)
        logger.info("Registered the adapter %r", name)
