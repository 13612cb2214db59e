"""Compare our engine with llama.cpp's `llama-batched-bench`, and with the same program from its forks.

Run from the repository's root: python -m benchmarks.peers.batched MODEL

No server takes part, so this suits a model that is too large for the full comparison. Every contender gets random
tokens, because rows that all hold the same token would go to the same experts.
"""

from __future__ import annotations

import argparse
import random
import shlex
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.peers import installation
from handlers.bench.workloads import NO_SHORTCUTS
from handlers.families import service_for
from handlers.service import TextGenerationService
from utilities.machine import usable_cores
from utilities.model_source import checkpoint_folder
from utilities.settings import Settings
from utilities.types import Request, Stopping


class Case(NamedTuple):
    """A batch of equal requests. Its rate is that of decoding, or that of the prompt if it has no decode steps."""

    streams: int
    prompt_tokens: int
    decode_steps: int


CASES = {"one stream": Case(1, 4, 32), "16 streams": Case(16, 4, 32), "prompt": Case(1, 512, 0)}
CONTEXT = 1024


def measure_engine(service: TextGenerationService, case: Case) -> float:
    """Return our engine's tokens per second, sampling and detokenizing included."""
    assert service.spec is not None, "This model does not run on our decoder"
    engine = service.engine
    rng = random.Random(0)
    for _ in range(case.streams):
        prompt = tuple(rng.choices(range(service.spec.vocab_size), k=case.prompt_tokens))
        engine.add(Request(prompt, Stopping(case.decode_steps + 1)))
    started = time.perf_counter()
    engine.step()  # the prompts, which fit in one step
    if case.decode_steps:
        started = time.perf_counter()
    while not engine.idle:
        engine.step()
    return case.streams * (case.decode_steps or case.prompt_tokens) / (time.perf_counter() - started)


def measure_peer(command: list[str], weights: Path, case: Case) -> float:
    """Return the tokens per second that a `llama-batched-bench` reports.

    It runs the case twice, and the second counts, so that the weights are in memory as ours are.
    """
    sizes = {"-npp": case.prompt_tokens, "-ntg": max(case.decode_steps, 1), "-npl": f"{case.streams},{case.streams}"}
    flags = {"-m": weights, "-c": CONTEXT * case.streams, "-t": usable_cores(), **sizes}
    arguments = [str(word) for pair in flags.items() for word in pair]
    output = subprocess.check_output([*command, *arguments], stderr=subprocess.STDOUT, text=True, errors="replace")
    rows = [[cell.strip() for cell in line.split("|")] for line in output.splitlines() if line.count("|") > 8]
    column = rows[0].index("S_TG t/s" if case.decode_steps else "S_PP t/s")
    return float(rows[-1][column])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "COMMAND"),
        help="Another llama-batched-bench, with any flags of its own.",
    )
    arguments = parser.parse_args()

    weights = installation.gguf_weights(checkpoint_folder(Settings(model_id=arguments.model)), "f16")
    properties = {"model_id": arguments.model, "device_id": -1, "max_model_len": CONTEXT, **NO_SHORTCUTS}
    service = service_for(properties)
    service.initialize(properties)
    measure_engine(service, CASES["16 streams"])  # a warm-up

    contenders: dict[str, Callable[[Case], float]] = {
        "ours": partial(measure_engine, service),
        "llama.cpp": partial(measure_peer, [str(installation.llama_program("llama-batched-bench"))], weights),
    }
    contenders |= {name: partial(measure_peer, shlex.split(command), weights) for name, command in arguments.peer}
    for case_name, case in CASES.items():
        rounds = [{name: measure(case) for name, measure in contenders.items()} for _ in range(arguments.rounds)]
        for name in contenders:
            rate = median(rates[name] for rates in rounds)
            speedup = median(rates["ours"] / rates[name] for rates in rounds)
            print(f"{case_name:12}{name:24}{rate:8.1f} tokens/s   ours is {speedup:.2f}x", flush=True)


if __name__ == "__main__":
    main()
