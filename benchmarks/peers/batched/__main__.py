"""Compare our engine with llama.cpp, ik_llama.cpp and OpenVINO, on models of a realistic size.

Run from the repository's root: python -m benchmarks.peers.batched --help
"""

from __future__ import annotations

import enum
import gc
import json
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peers import installation
from benchmarks.peers.batched import accuracy, rates, starts
from benchmarks.peers.batched.engines import INT4, INT8, SIXTEEN_BITS
from benchmarks.peers.batched.table import Table
from benchmarks.peers.divergence import PASSAGE_TOKENS
from benchmarks.peers.processor import processor_name
from benchmarks.peers.random_models import RANDOM_MODELS, random_checkpoint
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings
from utilities.system.machine import default_threads

logger = logging.getLogger("benchmarks.peers.batched")

MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
TINY_DIVISOR = 16

Measurement = tuple[str, Callable[[Table], Iterator[None]]]  # a table's title, and what fills it round by round


class Part(str, enum.Enum):
    sixteen_bits = "16-bit"
    int8 = "int8"
    int4 = "int4"
    long = "long"
    divergence = "divergence"
    start = "start"
    peaks = "peaks"


def main(
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", show_default=", ".join(MODELS))] = None,
    parts: Annotated[list[Part] | None, typer.Option("--part", help="Repeatable.", show_default="all")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    long_rounds: Annotated[int, typer.Option(min=1, help="Rounds of the long prompt, which is the slowest.")] = 1,
    same_file: Annotated[bool, typer.Option("--same-file", help="Also run our engine on the GGUF files.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Only check the benchmark itself, with few tokens.")] = False,
) -> None:
    """Measure MODELs on our engine and its peers in turn, and print Markdown tables.

    The parts `long` and `start` use only the first MODEL. Qwen3.5-0.8B-random and gemma-4-E2B-random have the
    shapes of those models, with random weights.
    """
    checkpoints = {Path(model).name: _checkpoint(model) for model in models or MODELS}
    first_name, first = next(iter(checkpoints.items()))
    divisor = TINY_DIVISOR if tiny else 1

    def measurements(part: Part) -> Iterator[Measurement]:
        if part is Part.long:
            compare = partial(rates.compare, first, INT4, rates.long_cases(divisor), long_rounds, same_file)
            yield f"{first_name}, int4, a long prompt: tokens a second", compare
        elif part is Part.divergence:
            for name, checkpoint in checkpoints.items():
                compare = partial(accuracy.compare, checkpoint, PASSAGE_TOKENS // divisor)
                yield f"{name}, 16 bits: against fp32", compare
        elif part is Part.start:
            yield f"{first_name}: from the command to the first token", partial(starts.compare, first, rounds)
        elif part is Part.peaks:
            yield "Peaks, in billions a second", partial(rates.machine_peaks, rounds)
        else:
            weights = {Part.sixteen_bits: SIXTEEN_BITS, Part.int8: INT8, Part.int4: INT4}[part]
            for name, checkpoint in checkpoints.items():
                compare = partial(rates.compare, checkpoint, weights, rates.short_cases(divisor), rounds, same_file)
                yield f"{name}, {weights.name}: tokens a second", compare

    folder = installation.HOME / ("tiny-results" if tiny else "results") / time.strftime("batched-%Y%m%d-%H%M%S")
    logger.info("The tables and every round's figures are saved in %s.", folder)
    if failed := run([each for part in parts or Part for each in measurements(part)], folder):
        sys.exit(f"These failed: {'; '.join(failed)}")


def _checkpoint(model: str) -> Path:
    return random_checkpoint(model) if model in RANDOM_MODELS else checkpoint_folder(Settings(model_id=model))


def run(measurements: Sequence[Measurement], folder: Path) -> list[str]:
    """Print each table once it is full, and save them all after every round. Return the titles of any that failed."""
    machine = f"{default_threads()} threads of {processor_name()}"
    print(f"{machine}\n", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    tables, failed = [], []
    for title, fill in measurements:
        logger.info("%s ...", title)
        table = Table(title)
        tables.append(table)
        try:
            for _ in fill(table):
                figures = {"machine": machine, "tables": [asdict(each) for each in tables]}
                (folder / "figures.json").write_text(json.dumps(figures, indent=2) + "\n")
                (folder / "tables.md").write_text("\n".join([f"{machine}\n", *map(Table.markdown, tables)]))
            print(table.markdown(), flush=True)
        except Exception:
            logger.exception("%s failed.", title)
            failed.append(title)
        gc.collect()  # frees our engine's weights
    return failed


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Exit cleanly, to stop the servers.
    typer.run(main)
