"""Run the GPU tests, then measure random-weight models of real shapes beside transformers' generate.

Run from the repository's root: python -m benchmarks.gpu. It needs no network, no Java and no downloads.
With --tiny it runs at toy shapes, and in Triton's interpreter if there is no GPU.
"""

from __future__ import annotations

import argparse
import gc
import logging
import operator
import os
import subprocess
import sys
import time
from statistics import median

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import REAL_SHAPES, TINY_SHAPES, with_random_weights
from handlers.bench.contenders import EngineContender, TransformersContender
from handlers.bench.workloads import WARM_UP, Workload, WorkloadSizes, workloads

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0) else torch.float16
PEER_WORKING_BYTES = 16e9  # transformers' KV cache and score matrices at 64 sequences

# There are enough requests that the end of the run, where the batch empties, has little effect on the rate.
REAL_SIZES = WorkloadSizes(requests=512, in_flight=64)
TINY_SIZES = WorkloadSizes(requests=4, in_flight=2, divisor=32)


def load_engine(config: dict, suite: list[Workload]) -> EngineContender:
    """Load our engine with random weights, and with room for the largest of these workloads."""
    options = {
        "max_rolling_batch_size": max(workload.in_flight for workload in suite),
        "max_model_len": max(workload.context for workload in suite),
        "attention_backend": "auto" if DEVICE.type == "cuda" else "triton",
    }
    return with_random_weights(config, DTYPE, **options)


def load_peer(config: dict, weight_bytes: int) -> TransformersContender | None:
    """Load the same model in transformers, or return None if the GPU has no room for it."""
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < weight_bytes + PEER_WORKING_BYTES:
        print("  transformers is left out: the GPU has no room for a second model")
        return None
    with DEVICE:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=DTYPE)
        return TransformersContender(model.eval())


def measure_bandwidth() -> float:
    """Measure the device's read bandwidth, in bytes per second.

    It is the best of several passes that sum a buffer far larger than the caches.
    """
    buffer = torch.zeros(1 << 29 if DEVICE.type == "cuda" else 1 << 25, device=DEVICE)

    def seconds() -> float:
        started = time.perf_counter()
        sum(buffer.sum() for _ in range(10)).item()
        return (time.perf_counter() - started) / 10

    return buffer.nbytes / min(seconds() for _ in range(5))


def measure(name: str, config: dict, sizes: WorkloadSizes, rounds: int, bandwidth: float) -> None:
    """Print one model's rate on each workload, taking turns with transformers."""
    print(name)
    suite = workloads(config["vocab_size"], sizes)
    engine = load_engine(config, suite)
    peer = load_peer(config, engine.weight_bytes)
    print(f"  {engine.description}")
    engine.run(WARM_UP, 1)
    if peer:
        peer.run(WARM_UP, 1)

    for workload in suite:
        engine_rates, peer_rates = [], []
        for _ in range(rounds):
            engine_rates.append(workload.rate(engine.run(workload.jobs, workload.in_flight)))
            if peer:
                peer_rates.append(workload.rate(peer.run(workload.jobs, workload.in_flight)))
        rate = median(engine_rates)
        line = f"  {workload.name:11}{rate:10.1f} tokens/s"
        if peer:
            ratio = median(map(operator.truediv, engine_rates, peer_rates))
            line += f", transformers {median(peer_rates):.1f}: {ratio:.2f}x"
            if workload.name == "concurrent":
                line += f" at {workload.in_flight} in flight"
        if workload.name == "single":
            line += f"; {rate * engine.bytes_per_token / bandwidth:.0%} of the bandwidth"
        print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy shapes, to check the command itself")
    parser.add_argument("--tests", default="tests/gpu", help="what pytest runs first. Empty to skip")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda" and not arguments.tiny:
        parser.error("there is no GPU. --tiny runs without one")
    logging.basicConfig(format="  %(levelname)s %(message)s")

    started = time.monotonic()
    status = 0
    if arguments.tests:
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", arguments.tests])
    bandwidth = measure_bandwidth()
    print(f"Measured read bandwidth: {bandwidth / 1e9:.0f} GB/s")
    shapes = TINY_SHAPES if arguments.tiny else REAL_SHAPES
    sizes = TINY_SIZES if arguments.tiny else REAL_SIZES
    rounds = 1 if arguments.tiny else 2
    for name, config in shapes.items():
        measure(name, config, sizes, rounds, bandwidth)
        gc.collect()
        torch.cuda.empty_cache()
    failure_note = ". The tests FAILED" if status else ""
    print(f"Finished in {time.monotonic() - started:.0f} s{failure_note}")
    return status


if __name__ == "__main__":
    sys.exit(main())
