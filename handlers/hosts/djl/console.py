"""Cut DJL Serving's console log down to what the embedded server would print, and DJL's own warnings and errors."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable
from contextlib import suppress

COLOUR = re.compile(r"\x1b\[[\d;]*m")
JAVA_RECORD = re.compile(r"\[?(TRACE|DEBUG|INFO|WARN|ERROR|FATAL)\b")  # a line without it continues the last record
JVM_CRASH = ("#", "Terminating due to")  # its last words have no level
QUIET_LEVELS = ("TRACE", "DEBUG", "INFO")
WORKER_LINE = re.compile(r".*?\bPyProcess (?:- )?W-\S+-std(?:out|err): ?(.*)")
PYTHON_LEVEL = re.compile(r"^([A-Z]+)::")
# What DJL and djl_python say at every start, whatever the model.
ROUTINE = re.compile(
    r"WARN +LmiUtils Unable to fetch the HuggingFace Model Config"
    r"|WARNING uvloop not available"
    r"|INFO (\d+ - djl_python_engine started|Python engine started|starting (receive requests|send responses) thread)"
)
HANDLER_FAILED = "ERROR Failed invoke service"
OUR_ERROR = re.compile(r"utilities\.errors\.\w+: (.+)")  # a traceback's last line


class Console:
    """Prints the lines that matter. When a load fails, it holds back the tracebacks, which one line may replace."""

    def __init__(self) -> None:
        self._is_loading = True
        self._held: list[str] = []
        self._lock = threading.Lock()

    def relay(self, log: Iterable[str]) -> None:
        """Read DJL's output until it ends. Lines in a layout that we do not know are all printed."""
        is_quiet = False
        for line in log:
            line = COLOUR.sub("", line).rstrip("\n")
            if record := JAVA_RECORD.match(line):
                is_quiet = record[1] in QUIET_LEVELS
            elif line.startswith(JVM_CRASH):
                is_quiet = False
            if worker := WORKER_LINE.match(line):
                line = PYTHON_LEVEL.sub(r"\1 ", worker[1])
            if (worker or not is_quiet) and not ROUTINE.match(line):
                self._show(line)

    def load_error(self) -> str | None:
        """Return the message with which the worker refused to load the model, if it did."""
        messages = [match[1] for match in map(OUR_ERROR.match, self._held) if match]
        return messages[-1] if messages else None

    def end_loading(self) -> None:
        """Print what was held back, and hold back no more."""
        with self._lock:
            self._is_loading = False
            for line in self._held:
                _print(line)
            self._held = []

    def _show(self, line: str) -> None:
        with self._lock:
            if self._is_loading and (self._held or line.startswith(HANDLER_FAILED)):
                self._held.append(line)
            else:
                _print(line)


def _print(line: str) -> None:
    with suppress(OSError, ValueError):  # if our output is closed, DJL's must still be read, or it would stall
        print(line, flush=True)
