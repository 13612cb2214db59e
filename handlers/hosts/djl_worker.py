"""How to know DJL's Python worker."""

from __future__ import annotations

from collections.abc import Sequence


def is_worker(command_line: Sequence[str]) -> bool:
    return any(argument.endswith("djl_python_engine.py") for argument in command_line)
