"""How cost grows with the context, with the number of requests and with the model.

Run from the repository's root: python -m benchmarks.scale MODEL. The 7B shape needs 16 GB of memory.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch

from benchmarks.shapes import REAL_SHAPES, with_random_weights
from handlers.bench.contenders import EngineContender
from handlers.bench.worker import peak_bytes
from handlers.bench.workloads import NO_SHORTCUTS, WARM_UP, Job

NEW_TOKENS = 32


def measure(name: str, load: Callable[[], EngineContender], requests: int, prompt_tokens: int) -> None:
    ours, draw = load(), random.Random(0)
    jobs = [Job(tuple(draw.choices(range(ours.vocab_size), k=prompt_tokens)), NEW_TOKENS) for _ in range(requests)]
    ours.run(WARM_UP, 1)
    timing = ours.run(jobs, requests)
    decoding = (timing.end - timing.first_token) / (NEW_TOKENS - 1)
    alone = f"{prompt_tokens / timing.first_token:.1f} | {decoding * 1e3:.1f}" if requests == 1 else " | "
    memory = f"{ours.weight_bytes / 1e9:.2f} | {peak_bytes() / 1e9:.2f}"
    print(f"| {name} | {requests} x {prompt_tokens} | {timing.end:.1f} | {alone} | {memory} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    small = partial(EngineContender.load, {"model_id": model, "max_rolling_batch_size": "160", **NO_SHORTCUTS})
    large = partial(with_random_weights, REAL_SHAPES["MPT-7B"], torch.bfloat16)
    cases = [(model, small, *size) for size in [(1, 512), (1, 5120), (16, 32), (160, 32)]]
    cases += [("MPT-7B's shape", large, 1, 128), ("the same in int8", partial(large, quantize="int8"), 1, 128)]
    print("| Model | Requests x prompt | Seconds | Prompt tokens/s | ms per new token | Weights, GB | Peak, GB |")
    print("|---" * 7 + "|", flush=True)
    for case in cases:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # so that its peak is its own
            process.submit(measure, *case).result()


if __name__ == "__main__":
    main()
