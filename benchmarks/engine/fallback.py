"""Measure what batching gains on a model that runs through transformers: the total rate of 16 streams against one.

Run from the repository's root: python -m benchmarks.engine.fallback MODEL
"""

from __future__ import annotations

import argparse
import random
import time
from statistics import median

from handlers.bench.workloads import NO_SHORTCUTS
from handlers.generic import GenericService
from utilities.engine.engine import Engine
from utilities.types import Failed, Request, Stopping

STREAMS = 16
VOCAB_SIZE = 30_000


def decode_rate(engine: Engine, streams: int, prompt_tokens: int, new_tokens: int) -> float:
    """Return the tokens per second of all the streams together, once every prompt has been computed."""
    rng = random.Random(0)
    for _ in range(streams):
        engine.add(Request(tuple(rng.choices(range(VOCAB_SIZE), k=prompt_tokens)), Stopping(new_tokens)))
    decoding: set[Request] = set()
    while len(decoding) < streams:
        decoding.update(event.request for event in engine.step())
    events = []
    started = time.perf_counter()
    while not engine.idle:
        events += engine.step()
    seconds = time.perf_counter() - started
    for event in events:
        if isinstance(event, Failed):
            raise event.error
    return len(events) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=32)
    arguments = parser.parse_args()
    service = GenericService()
    service.initialize({"model_id": arguments.model, **NO_SHORTCUTS})

    def measure(streams: int) -> float:
        return decode_rate(service.engine, streams, arguments.prompt_tokens, arguments.new_tokens)

    measure(1)  # to warm up
    rounds = [(measure(1), measure(STREAMS)) for _ in range(arguments.rounds)]
    alone, together = zip(*rounds, strict=True)
    print(f"{service.backend.description}, {service.backend.dtype}")
    print(f"1 stream: {median(alone):.1f} tokens/s. {STREAMS} streams: {median(together):.1f} tokens/s.")
    print(f"Median ratio: {median(many / one for one, many in rounds):.2f}x")


if __name__ == "__main__":
    main()
