"""Remember the adapter calls that a worker got, because DJL does not repeat them to the one that replaces it."""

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
from utilities.files import atomic_write
from utilities.lora.registry import Adapters

logger = logging.getLogger(__name__)


class AdapterMemory:
    """A file per JVM and worker. A worker's replacement has the same command line, and a new JVM starts afresh."""

    def __init__(self) -> None:
        ancestors = psutil.Process().parents()
        jvm = next((each for each in ancestors if each.name() == "java"), ancestors[0])
        command = hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:16]
        self._file = _sockets_folder() / f"djl-llm-adapters-{jvm.pid}-{_started(jvm)}-{command}.json"
        self._folders: dict[str, str | None] = {}  # None for one that was removed

    def replay(self, adapters: Adapters) -> None:
        """Without waiting for the loads: a request that names one does."""
        with contextlib.suppress(FileNotFoundError):
            if self._file.lstat().st_uid == os.getuid():  # others may write to the same folder
                self._folders = json.loads(self._file.read_text())
        for name, folder in self._folders.items():
            if folder is None:
                adapters.unregister(name)
            else:
                with contextlib.suppress(LoadError):  # over the limit, as it was the first time
                    adapters.begin(name, Path(folder))

    def note(self, name: str, folder: Path | None) -> None:
        self._folders[name] = str(folder.absolute()) if folder else None
        try:
            with atomic_write(self._file, overwrite=True) as draft:
                draft.write_text(json.dumps(self._folders))
        except LoadError as error:
            logger.warning("A restarted worker will lack the adapter %r: %s", name, error)


def _sockets_folder() -> Path:
    """The JVM's temporary folder, which is writable even where no home is."""
    sockets = (Path(argument) for argument in sys.argv if Path(argument).name.startswith("djl_sock"))
    return next((socket.parent for socket in sockets), Path(tempfile.gettempdir()))


def _started(process: psutil.Process) -> int:
    """Since the boot, so that setting the clock changes nothing."""
    return round((process.create_time() - psutil.boot_time()) * 100)
