"""Compare our engine with llama.cpp and ik_llama.cpp on models of a realistic size, in each format of weights.

Run from the repository's root: python -m benchmarks.peers.batched

The peers run as `llama-batched-bench`. llama.cpp's is built here, and ik_llama.cpp's takes part if it is on the PATH.
No server is involved. Our contender and llama.cpp get random tokens, because rows that all hold the same token would go
to the same experts.
"""

from __future__ import annotations

import argparse
import logging
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.peers import installation
from handlers.bench.workloads import NO_SHORTCUTS
from handlers.services.families import service_for
from handlers.services.generation import TextGenerationService
from utilities.loading.model_source import checkpoint_folder
from utilities.model.parameters import weight_bytes
from utilities.settings import Settings
from utilities.system.machine import usable_cores
from utilities.types import Request, Stopping

MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
# Each of the peers' formats, with our values of option.quantize that compete with it. GGUF is the peers' own file.
GGUF = "the same file"
FORMATS = {"Q4_K_M": ["int4", GGUF], "q8_0": ["int8", GGUF], "f16": [None]}
PROGRAM = "llama-batched-bench"
CONTEXT = 1024


class Case(NamedTuple):
    """A batch of equal requests. Its rate is that of decoding, or that of the prompt if it has no decode steps."""

    streams: int
    prompt_tokens: int
    decode_steps: int


class Contender(NamedTuple):
    name: str
    weight_bytes: int
    measure: Callable[[Case], float]


CASES = {"One stream": Case(1, 4, 32), "16 streams": Case(16, 4, 32), "Prompt": Case(1, 512, 0)}


def measure_engine(service: TextGenerationService, case: Case) -> float:
    """Return our engine's tokens per second, sampling and detokenizing included."""
    assert service.spec is not None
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

    A quarter of the case runs first and does not count, so that the weights are in memory as ours are.
    """
    if case.decode_steps:
        sizes = {"-npp": case.prompt_tokens, "-ntg": f"{case.decode_steps // 4},{case.decode_steps}"}
    else:
        sizes = {"-npp": f"{case.prompt_tokens // 4},{case.prompt_tokens}", "-ntg": 1}
    flags = {"-m": weights, "-c": CONTEXT * case.streams, "-npl": case.streams, "-t": usable_cores(), **sizes}
    arguments = [str(word) for pair in flags.items() for word in pair]
    with tempfile.TemporaryDirectory() as scratch:  # ik_llama.cpp leaves a log where it runs
        output = subprocess.check_output([*command, *arguments], cwd=scratch, stderr=subprocess.STDOUT)
    lines = output.decode(errors="replace").splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if line.count("|") > 8]
    heading = "S_TG t/s" if case.decode_steps else "S_PP t/s"
    return float(rows[-1][next(row.index(heading) for row in rows if heading in row)])


def peer_commands() -> dict[str, list[str]]:
    commands = {"llama.cpp": [str(installation.llama_program(PROGRAM))]}
    if on_path := shutil.which(PROGRAM):
        with tempfile.TemporaryDirectory() as scratch:
            usage = subprocess.run([on_path, "--help"], cwd=scratch, capture_output=True, check=False).stdout
        if b"--run-time-repack" in usage:  # which only ik_llama.cpp has
            commands["ik_llama.cpp"] = [on_path, "--flash-attn", "on", "--run-time-repack"]
    return commands


def our_contender(checkpoint: Path, gguf: Path, quantize: str | None) -> Contender:
    model = {"model_id": gguf} if quantize == GGUF else {"model_id": checkpoint, "quantize": quantize}
    properties = {**model, "device_id": -1, "max_model_len": CONTEXT, **NO_SHORTCUTS}
    service = service_for(properties)
    service.initialize(properties)
    assert service.spec is not None, "This model does not run on our decoder"
    measure_engine(service, Case(16, 32, 2))  # a warm-up
    size = weight_bytes(service.spec, service.backend.float_weight_bytes)
    return Contender(f"djl-llm, {quantize or '16 bits'}", size, partial(measure_engine, service))


def compare(ours: list[Contender], peers: list[Contender], rounds: int) -> None:
    """Print a row for each contender. Ours also have their median ratio to the better peer of the same round."""
    contenders = [*ours, *peers]
    cells = {contender: [contender.name, f"{contender.weight_bytes / 1e9:.2f}"] for contender in contenders}
    for case in CASES.values():
        rates = [{contender: contender.measure(case) for contender in contenders} for _ in range(rounds)]
        for contender in contenders:
            ratio = median(each[contender] / max(each[peer] for peer in peers) for each in rates)
            rate = f"{median(each[contender] for each in rates):.1f}"
            cells[contender].append(f"{rate} ({ratio:.2f}x)" if contender in ours else rate)
    for row in cells.values():
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="The peers' formats.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    commands = peer_commands()
    for model in arguments.models:
        checkpoint = checkpoint_folder(Settings(model_id=model))
        print(f"\n| {Path(model).name} | GB | {' | '.join(CASES)} |\n| --- |{' ---: |' * (1 + len(CASES))}")
        for name in arguments.formats:
            gguf = installation.gguf_weights(checkpoint, name)
            peers = [
                Contender(f"{peer}, {name.upper()}", gguf.stat().st_size, partial(measure_peer, command, gguf))
                for peer, command in commands.items()
            ]
            compare([our_contender(checkpoint, gguf, quantize) for quantize in FORMATS[name]], peers, arguments.rounds)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("benchmarks").setLevel(logging.INFO)
    main()
