"""Restore the LoRA adapters of a worker that DJL has restarted, since DJL does not repeat its adapter calls."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import psutil

from utilities.errors import LoadError
from utilities.lora.registry import Adapters
from utilities.system.files import atomic_write

logger = logging.getLogger(__name__)


class AdapterJournal:
    """Keeps the changes to a worker's adapters in a file, for the worker that replaces it.

    The file is named after the JVM and the worker's command line. A replacement has the same ones, whereas a new JVM
    starts afresh. An update is recorded once it has succeeded, so one that kills the worker is not repeated.
    """

    def __init__(self) -> None:
        ancestors = psutil.Process().parents()
        jvm = next((process for process in ancestors if process.name() == "java"), ancestors[0])
        command_hash = hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:16]
        self._file = _jvm_temporary_folder() / f"djl-llm-adapters-{jvm.pid}-{_start_time(jvm)}-{command_hash}.json"
        self._folders: dict[str, dict[str, str | None]] = {}  # by model and adapter, with None for one that was removed
        self._lock = threading.Lock()
        with contextlib.suppress(FileNotFoundError):
            if self._file.lstat().st_uid == os.getuid():  # other users may write to the same folder
                self._folders = json.loads(self._file.read_text())

    def follow(self, model: str, adapters: Adapters) -> None:
        """Repeat a model's recorded changes, and record its further ones. Requests wait for the loads."""
        for name, folder in self._folders.setdefault(model, {}).items():
            at_start = adapters.folder(name)
            if at_start and os.path.realpath(at_start) == folder:
                continue
            adapters.unregister(name)  # if its update's folder is gone, the packaged weights must not stand in
            if folder:
                with contextlib.suppress(LoadError):  # too many adapters, as there were the first time
                    adapters.begin(name, Path(folder))
        adapters.on_change = partial(self._record, model)

    def has(self, name: str) -> bool:
        """Whether a call has registered this adapter, and none has removed it."""
        return any(folders.get(name) for folders in self._folders.values())

    def _record(self, model: str, name: str, folder: Path | None) -> None:
        with self._lock:
            self._folders[model][name] = os.path.realpath(folder) if folder else None  # a link may be moved later
            try:
                with atomic_write(self._file, overwrite=True) as draft:
                    draft.write_text(json.dumps(self._folders))
            except LoadError as error:
                logger.warning("A restarted worker will lack the change to the adapter %r: %s", name, error)


def _jvm_temporary_folder() -> Path:
    """Return the folder of DJL's sockets, which is writable even where the user has no home."""
    sockets = (Path(argument) for argument in sys.argv if Path(argument).name.startswith("djl_sock"))
    return next((socket.parent for socket in sockets), Path(tempfile.gettempdir()))


def _start_time(process: psutil.Process) -> int:
    """Return hundredths of a second from boot to the process's start. Setting the clock does not change them."""
    return round((process.create_time() - psutil.boot_time()) * 100)
