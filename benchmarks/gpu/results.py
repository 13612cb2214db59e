"""What a stage's cases are given and what they report, and the file that keeps their lines."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

Line: TypeAlias = dict[str, Any]
# By name, the most important first. Each yields its lines as it gets them.
Cases: TypeAlias = dict[str, Callable[[], Iterator[Line]]]

# The values of a line's `status`. A case may yield the first two, and its last line has one of the others.
RIGHT, WRONG = "right", "wrong"
DONE, SKIPPED, UNFINISHED, FAILED, CRASHED, HUNG = "done", "skipped", "unfinished", "failed", "crashed", "hung"
FAULTS = (WRONG, FAILED, CRASHED, HUNG)
# How torch, CUDA, Triton, cuBLAS and our loader say it. Only torch's allocator and the loader have a class for it.
NO_MEMORY = re.compile("OutOfMemoryError|out of memory|ALLOC_FAILED|DoesNotFitError")


class Run(NamedTuple):
    """What a stage knows when it lists its cases."""

    out: Path
    is_tiny: bool
    earlier: list[Line]  # all that this run has reported so far


class NotApplicableError(Exception):
    """A case cannot run on this machine, which is no fault."""


def lacks_memory(error: Exception) -> bool:
    """Whether memory ran out. That is no fault of a case, since other workers share the GPU."""
    return bool(NO_MEMORY.search(f"{type(error).__name__}: {error}"))


class Results:
    """Appends lines to a file at once, so that none is lost if the command is killed. `lines` has only this run's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: list[Line] = []

    def add(self, line: Line) -> None:
        self.lines.append(line)
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def take_unfinished(self, part: str) -> list[Line]:
        """Return a part's lines about unfinished cases, which are to be tried again. Only the file keeps them."""
        unfinished = select(self.lines, "status", part=part, status=UNFINISHED)
        self.lines = [line for line in self.lines if line not in unfinished]
        return unfinished


def select(lines: list[Line], having: str, **equal: Any) -> list[Line]:
    """Return the lines that have a key, and these values for some others."""
    return [line for line in lines if having in line and equal.items() <= line.items()]
