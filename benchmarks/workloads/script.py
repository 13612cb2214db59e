"""Measure how a JumpStart script on `handlers.load_model` scales with its callers, under DJL's Python engine.

Run from the repository's root: python -m benchmarks.workloads.script MODEL
"""

from __future__ import annotations

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from handlers.bench.workloads import NO_SHORTCUTS
from tests.support import hosts
from tests.support.tools import ROOT

CALLERS = 16
NEW_TOKENS = 64


def total_rate(server: hosts.Server, callers: int) -> float:
    """Return the new tokens per second of wall time when each caller sends one request."""
    bodies = [
        {"text_inputs": f"Story number {number} begins", "max_new_tokens": NEW_TOKENS, "ignore_eos_token": True}
        for number in range(callers)
    ]
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(server.ask, bodies))
    return callers * NEW_TOKENS / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    script = ROOT / "examples" / "jumpstart_engine"
    for mode in ("async", "rolling"):
        with hosts.start("engine", arguments.model, mode, model_directory=script, **NO_SHORTCUTS) as server:
            total_rate(server, 1)  # to warm up
            rounds = [(total_rate(server, 1), total_rate(server, CALLERS)) for _ in range(arguments.rounds)]
        alone, together = (median(rates) for rates in zip(*rounds, strict=True))
        ratio = median(many / one for one, many in rounds)
        print(f"{mode}: 1 caller {alone:.1f} tokens/s, {CALLERS} callers {together:.1f} tokens/s, {ratio:.2f}x")


if __name__ == "__main__":
    main()
