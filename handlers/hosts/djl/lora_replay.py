"""Restore the LoRA adapters of a worker that DJL has restarted, since DJL does not repeat its adapter calls."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import psutil

from utilities.errors import LoadError
from utilities.lora.registry import Adapters
from utilities.system.files import atomic_write

logger = logging.getLogger(__name__)


class AdapterJournal:
    """Keeps a worker's adapter calls in a file, for the worker that replaces it.

    The file is named after the JVM and the worker's command line. A replacement has the same ones, whereas a new JVM
    starts afresh.
    """

    def __init__(self) -> None:
        ancestors = psutil.Process().parents()
        jvm = next((process for process in ancestors if process.name() == "java"), ancestors[0])
        command_hash = hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:16]
        self._file = _jvm_temporary_folder() / f"djl-llm-adapters-{jvm.pid}-{_start_time(jvm)}-{command_hash}.json"
        self._folders: dict[str, str | None] = {}  # by adapter name, with None for one that was removed

    def replay(self, adapters: Adapters) -> None:
        """Repeat the recorded calls. The loads run in the background, and a request for an adapter waits for it."""
        with contextlib.suppress(FileNotFoundError):
            if self._file.lstat().st_uid == os.getuid():  # other users may write to the same folder
                self._folders = json.loads(self._file.read_text())
        for name, folder in self._folders.items():
            if folder is None:
                adapters.unregister(name)
            else:
                with contextlib.suppress(LoadError):  # too many adapters, as there were the first time
                    adapters.begin(name, Path(folder))

    def folder(self, name: str) -> Path | None:
        """Return the folder that DJL's API registered an adapter from, if it did."""
        folder = self._folders.get(name)
        return Path(folder) if folder else None

    def record(self, name: str, folder: Path | None) -> None:
        """Record that an adapter was registered from `folder`, or that it was removed if `folder` is None."""
        self._folders[name] = str(folder.absolute()) if folder else None
        try:
            with atomic_write(self._file, overwrite=True) as draft:
                draft.write_text(json.dumps(self._folders))
        except LoadError as error:
            logger.warning("A restarted worker will lack the adapter %r: %s", name, error)


def _jvm_temporary_folder() -> Path:
    """Return the folder of DJL's sockets, which is writable even where the user has no home."""
    sockets = (Path(argument) for argument in sys.argv if Path(argument).name.startswith("djl_sock"))
    return next((socket.parent for socket in sockets), Path(tempfile.gettempdir()))


def _start_time(process: psutil.Process) -> int:
    """Return hundredths of a second from boot to the process's start. Setting the clock does not change them."""
    return round((process.create_time() - psutil.boot_time()) * 100)
