"""Recognise the Python process that DJL starts for a model, and have DJL replace it."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

MANAGEMENT_PORT_VARIABLE = "DJL_LLM_MANAGEMENT_PORT"  # by which `djl-llm serve` has the worker serve that port
ONLY_FOR_THE_LIST = "only_for_the_list"  # marks the worker's own call to DJL, for an adapter that it has loaded
EXIT_DELAY_SECONDS = 1  # for the errors of the open requests to reach their clients


def is_worker(command_line: Sequence[str]) -> bool:
    """Whether this is the command line of a DJL worker."""
    return any(argument.endswith("djl_python_engine.py") for argument in command_line)


def exit_for_restart() -> None:
    """End this worker shortly. DJL then starts a new one, which loads the model again."""
    threading.Timer(EXIT_DELAY_SECONDS, os._exit, [1]).start()
