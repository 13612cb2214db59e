"""Keep the LoRA adapters of DJL's workers the same. DJL gives a call to one, and does not repeat it for a new one."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import sys
import tempfile
import threading
import uuid
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import FileLock

from utilities.lora.registry import Adapters

logger = logging.getLogger(__name__)


class Change(NamedTuple):
    """The latest change to one adapter."""

    id: str
    folder: str | None  # None if it was removed
    digest: str | None  # of its weights, once they have loaded


class AdapterJournal:
    """Keeps the changes to a model's adapters in a file, which all its workers write and follow.

    The file is named after the JVM and the model, so a new JVM starts afresh. An update is recorded once it
    has succeeded, so one that kills a worker is not repeated.

    Writers take turns by a file lock, and replace the file in one step, so readers need none. Within a worker,
    a registry's lock keeps its own changes apart from those that it repeats.
    """

    def __init__(self, properties: Mapping[str, Any]) -> None:
        ancestors = psutil.Process().parents()
        jvm = next((process for process in ancestors if process.name() == "java"), ancestors[0])
        model = [properties.get(key) for key in ("model_dir", "model_id", "modelName")]
        model_hash = hashlib.sha256(repr(model).encode()).hexdigest()[:16]
        self._file = _jvm_temporary_folder() / f"djl-llm-adapters-{jvm.pid}-{_start_time(jvm)}-{model_hash}.json"
        self._followed: dict[str, Adapters] = {}  # by model
        self._applied: set[str] = set()  # the ids of the changes that this worker has made or repeated
        self._last_version: tuple[int, ...] = ()
        self._catching_up = threading.Lock()

    @property
    def is_empty(self) -> bool:
        return not self._read()

    def follow(self, model: str, adapters: Adapters) -> None:
        """Record a model's changes from now on, and have `catch_up` repeat those of the other workers."""
        self._followed[model] = adapters
        adapters.on_change = partial(self._record, model)

    def catch_up(self) -> None:
        """Start repeating the changes that other workers have made. Requests wait for the loads."""
        with self._catching_up:
            if (version := self._version()) == self._last_version:
                return
            for model, adapters in self._followed.items():
                with adapters.lock:  # from before the read, or an older change could undo one that we make meanwhile
                    for name, change in self._read().get(model, {}).items():
                        if change.id not in self._applied:
                            self._applied.add(change.id)
                            _repeat(change, name, adapters)
            self._last_version = version

    def has(self, name: str) -> bool:
        """Whether a call has registered this adapter, and none has removed it."""
        return any(name in changes and changes[name].folder for changes in self._read().values())

    def _version(self) -> tuple[int, ...]:
        """Return what tells one state of the file from the next, or nothing if there is no file of ours."""
        with contextlib.suppress(FileNotFoundError):
            status = self._file.lstat()
            if status.st_uid == os.getuid():  # other users may write to the same folder
                return status.st_ino, status.st_mtime_ns, status.st_size
        return ()

    def _read(self) -> dict[str, dict[str, Change]]:
        """Return the changes by model and adapter."""
        stored = json.loads(self._file.read_text()) if self._version() else {}
        return {model: {name: Change(*each) for name, each in changes.items()} for model, changes in stored.items()}

    def _write(self, changes: dict[str, dict[str, Change]]) -> None:
        """Replace the file. `atomic_write` would move it aside for a moment, and would follow another user's link."""
        with tempfile.NamedTemporaryFile("w", dir=self._file.parent, prefix=self._file.name, delete=False) as draft:
            json.dump(changes, draft)
        Path(draft.name).replace(self._file)

    def _record(self, model: str, name: str, folder: Path | None) -> None:
        """Write down one of this worker's changes, unless another has removed the adapter while it was loading."""
        real_folder = os.path.realpath(folder) if folder else None  # a link may be moved later
        change = Change(uuid.uuid4().hex, real_folder, self._followed[model].digest(name))
        self._applied.add(change.id)
        try:
            with FileLock(self._file.with_suffix(".lock")):
                changes = self._read()
                latest = changes.setdefault(model, {}).get(name)
                if latest and latest.folder is None and latest.id not in self._applied:
                    return  # `catch_up` will remove it here too
                changes[model][name] = change
                self._write(changes)
        except OSError as error:
            logger.warning("Other and restarted workers will lack the change to the adapter %r: %s", name, error)


def _repeat(change: Change, name: str, adapters: Adapters) -> None:
    """Make another worker's change here, unless this one has those weights already, as it may from its start."""
    has_folder = os.path.realpath(adapters.folder(name) or "") == change.folder
    if not (has_folder and change.digest in (None, adapters.digest(name))):
        adapters.mirror(name, Path(change.folder) if change.folder else None)


def _jvm_temporary_folder() -> Path:
    """Return the folder of DJL's sockets, which is writable even where the user has no home."""
    sockets = (Path(argument) for argument in sys.argv if Path(argument).name.startswith("djl_sock"))
    return next((socket.parent for socket in sockets), Path(tempfile.gettempdir()))


def _start_time(process: psutil.Process) -> int:
    """Return hundredths of a second from boot to the process's start. Setting the clock does not change them."""
    return round((process.create_time() - psutil.boot_time()) * 100)
