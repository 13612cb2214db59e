"""Measure how time and memory grow with the prompt's length, the number of requests and the model's size.

Run from the repository's root: python -m benchmarks.engine.scale MODEL. The 7B shape needs 16 GB of memory.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

from benchmarks.support.shapes import REAL_SHAPES, with_random_weights
from handlers.bench.contenders import EngineContender
from handlers.bench.worker import peak_bytes
from handlers.bench.workloads import NO_SHORTCUTS, WARM_UP, Job

NEW_TOKENS = 32
HEADER = "| Model | Requests x prompt | Seconds | Prompt tokens/s | ms per new token | Weights, GB | Peak, GB |\n"
HEADER += "|---" * 7 + "|"


def measure(name: str, load: Callable[[], EngineContender], requests: int, prompt_tokens: int) -> None:
    """Load a model, run this many requests at once, and print a row of the table."""
    engine = load()
    rng = random.Random(0)
    jobs = [Job(tuple(rng.choices(range(engine.vocab_size), k=prompt_tokens)), NEW_TOKENS) for _ in range(requests)]
    engine.run(WARM_UP, 1)
    timing = engine.run(jobs, requests)

    rates = " | "  # With several requests, prefill and decode overlap, so neither has a rate of its own.
    if requests == 1:
        seconds_per_token = (timing.end - timing.first_token) / (NEW_TOKENS - 1)
        rates = f"{prompt_tokens / timing.first_token:.1f} | {seconds_per_token * 1e3:.1f}"
    memory = f"{engine.weight_bytes / 1e9:.2f} | {peak_bytes() / 1e9:.2f}"
    print(f"| {name} | {requests} x {prompt_tokens} | {timing.end:.1f} | {rates} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    load_small = partial(EngineContender.load, {"model_id": model, "max_rolling_batch_size": "160", **NO_SHORTCUTS})
    load_large = partial(with_random_weights, REAL_SHAPES["MPT-7B"], torch.bfloat16)
    cases = [  # name, loader, requests, prompt tokens
        (model, load_small, 1, 512),
        (model, load_small, 1, 5120),
        (model, load_small, 16, 32),
        (model, load_small, 160, 32),
        ("MPT-7B's shape", load_large, 1, 128),
        ("the same in int8", partial(load_large, quantize="int8"), 1, 128),
        ("the same in int4", partial(load_large, quantize="int4"), 1, 128),
    ]
    print(HEADER, flush=True)
    for case in cases:
        # Each case runs in a new process, so that its peak memory does not include an earlier case's.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(measure, *case).result()


if __name__ == "__main__":
    main()
