"""Measure what a head for multi-token prediction costs, on random weights in the shape of Qwen3.5-0.8B.

A random head is always wrong, so the rates show the worst case. What a real one gains depends on how often it is right.

Run from the repository's root: python -m benchmarks.engine.mtp_head
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import save_file

from benchmarks.engine.draft_model import load
from benchmarks.peers.random_models import WEIGHT_SCALE, random_checkpoint
from handlers.qwen3_5 import Qwen3_5Service
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.files import weight_files
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.safetensors_file import SafetensorsFile
from utilities.checkpoint.writer import write_json
from utilities.model.parameters import tensor_shapes
from utilities.types import Request, Sampling, Stopping

MODEL = "Qwen3.5-0.8B-random"
SAMPLED = Sampling(temperature=1.0, seed=(0,))  # a greedy random model loops, which prompt lookup would guess
# Each one's streams, prompt tokens and new tokens.
WORKLOADS = {"One stream": (1, 4, 128), "16 streams": (16, 4, 16), "A prompt of 512 tokens": (1, 512, 1)}


def add_head(source: Path, folder: Path) -> None:
    """Link to a checkpoint's files from the folder, and write a random head there."""
    checkpoint, generator = Checkpoint(source), torch.Generator().manual_seed(0)
    shapes = tensor_shapes(Qwen3_5Service().decoder_spec(checkpoint))
    head = {
        name: (torch.randn(shape, generator=generator) * WEIGHT_SCALE).bfloat16()
        for name, shape in shapes.items()
        if name.startswith("mtp.")
    }
    save_file(head, folder / "mtp.safetensors")
    for file in source.iterdir():
        if not file.name.endswith(".index.json"):
            (folder / file.name).hardlink_to(file)
    files = {name: file.name for file in weight_files(source) for name in SafetensorsFile(file).names}
    write_json({"weight_map": files | dict.fromkeys(head, "mtp.safetensors")}, folder / "model.safetensors.index.json")


def seconds_for(service: TextGenerationService, streams: int, prompt_tokens: int, new_tokens: int) -> float:
    for stream in range(streams):
        service.engine.add(Request(tuple(range(stream, stream + prompt_tokens)), Stopping(new_tokens), SAMPLED))
    started = time.perf_counter()
    while not service.engine.idle:
        service.engine.step()
    return time.perf_counter() - started


def time_calls(service: TextGenerationService) -> dict[int | str, list[float]]:
    """Return lists that gain the seconds of each guess, and of each of the model's steps by its number of rows."""
    times: dict[int | str, list[float]] = defaultdict(list)

    def time_method(owner: Any, method: str, key: Callable[[Any], int | str]) -> None:
        call = getattr(owner, method)

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            times[key(arguments[0])].append(time.perf_counter() - started)
            return result

        setattr(owner, method, timed)

    time_method(service.engine.runner, "forward", lambda batch: len(batch.token_ids))
    time_method(service.engine.draft_model, "guess", lambda _: "guess")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    source = random_checkpoint(MODEL)
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        add_head(source, Path(folder))
        plain = load(str(source), quantize=arguments.quantize, speculative_tokens="0")
        drafting = load(folder, quantize=arguments.quantize)
    for service in (plain, drafting):  # a warm-up
        seconds_for(service, 1, 4, 8)
    times = time_calls(drafting)
    print("| Workload | Time with a head that is always wrong, over that with none |\n| --- | ---: |")
    for name, sizes in WORKLOADS.items():
        ratios = [seconds_for(drafting, *sizes) / seconds_for(plain, *sizes) for _ in range(arguments.rounds)]
        print(f"| {name} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True)
    step, guess, with_draft = (median(times[key]) for key in (1, "guess", 2))
    print(
        f"\nA step takes {1000 * step:.1f} ms. A guess takes {guess / step:.0%} of that, and checking it adds", end=" "
    )
    print(f"{with_draft / step - 1:.0%}.")


if __name__ == "__main__":
    main()
