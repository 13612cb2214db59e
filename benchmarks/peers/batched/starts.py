"""Measure the seconds from a server's command to its first token, in 4 bits."""

from __future__ import annotations

import logging
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.peers import installation
from benchmarks.peers.batched.engines import INT4
from benchmarks.peers.batched.table import RATIO, Table, in_turn
from benchmarks.peers.contenders import Run, Setup, engine_served, llama_cpp
from handlers.bench.workloads import Job
from utilities.kernels.cpu.library import library_file, load_library
from utilities.system.machine import CACHE_VARIABLE, default_threads

logger = logging.getLogger(__name__)

LLAMA_SERVER = f"llama-server, {INT4.gguf}"
IMPORT_TORCH = "`import torch`"
FIRST_REQUEST = [Job(prompt=(100, 200, 300, 400), new_tokens=1)]

Seconds = dict[str, float]  # by row


def compare(checkpoint: Path, rounds: int, table: Table) -> Iterator[None]:
    """Add each round's figures to the table, and yield after it."""
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    setup = Setup(checkpoint, tokenizer, default_threads(), in_flight=1, context=1024)
    gguf, package = installation.gguf_weights(checkpoint, INT4.gguf), installation.int4_package(checkpoint)
    installation.llama_program("llama-server")  # built now, so that no timed start waits for it
    turns: list[Callable[[], Seconds]] = [
        partial(_our_starts, setup, ["djl-llm int4, first start", "djl-llm int4, restart"], quantize="int4"),
        partial(_yardsticks, setup, gguf),
        partial(_our_starts, replace(setup, checkpoint=package), ["djl-llm, an int4 package, first start"]),
        partial(_our_starts, replace(setup, checkpoint=gguf), [f"djl-llm, {INT4.gguf}, first start"]),
    ]
    for number in range(rounds):
        seconds = {row: taken for turn in in_turn(turns, number) for row, taken in turn().items()}
        yardstick = seconds[LLAMA_SERVER] + seconds[IMPORT_TORCH]
        for row, taken in seconds.items():
            logger.info("  %-40s%7.2f s", row, taken)
            table.add(row, "Seconds", taken, "{:.1f}")
            if row not in (LLAMA_SERVER, IMPORT_TORCH):
                table.add(row, f"To llama-server plus {IMPORT_TORCH}", taken / yardstick, RATIO)
        yield


def _our_starts(setup: Setup, rows: list[str], **options: str) -> Seconds:
    """Start our server once for each row, with a cache folder that at first holds only the compiled kernels."""
    _read_into_memory(setup.checkpoint)
    with tempfile.TemporaryDirectory(dir=installation.HOME) as cache:
        shutil.copy(library_file(load_library().instruction_set), cache)
        return {row: _first_token(engine_served(setup, "embedded", {CACHE_VARIABLE: cache}, **options)) for row in rows}


def _yardsticks(setup: Setup, gguf: Path) -> Seconds:
    _read_into_memory(gguf)
    return {LLAMA_SERVER: _first_token(llama_cpp(setup, INT4.gguf)), IMPORT_TORCH: _import_torch()}


def _first_token(server: AbstractContextManager[Run]) -> float:
    started = time.perf_counter()
    with server as run:
        return time.perf_counter() - started + run(FIRST_REQUEST, 1).first_token


def _import_torch() -> float:
    """Time a Python that only imports torch. It skips its clean-up, which a first token does not wait for either."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


def _read_into_memory(model: Path) -> None:
    """Read a model's files, so that they are in the page cache and no start waits for the disk."""
    for file in filter(Path.is_file, [model, *model.rglob("*")]):
        with file.open("rb") as stream:
            while stream.read(1 << 20):
                pass
