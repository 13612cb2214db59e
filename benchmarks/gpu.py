"""Run the GPU tests, then measure random-weight models of real shapes beside transformers' generate.

Run from the repository's root: python -m benchmarks.gpu. It needs no network, no Java and no downloads.
With --tiny it runs at toy shapes, and in Triton's interpreter if there is no GPU.
"""

from __future__ import annotations

import argparse
import gc
import logging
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
BANDWIDTH_TARGET, CONCURRENT_TARGET = 0.75, 10
PEER_WORKING_BYTES = 16e9  # its KV cache and score matrices at 64 sequences

REAL_SIZES = WorkloadSizes(requests=512, in_flight=64)  # enough that the last, emptying batch counts for little
TINY_SIZES = WorkloadSizes(requests=4, in_flight=2, divisor=32)


def load_ours(config: dict, chosen: list[Workload]) -> EngineContender:
    options = {
        "max_rolling_batch_size": max(workload.in_flight for workload in chosen),
        "max_model_len": max(workload.context for workload in chosen),
        "attention_backend": "auto" if DEVICE.type == "cuda" else "triton",
    }
    return with_random_weights(config, DTYPE, **options)


def load_peer(config: dict, weight_bytes: int) -> TransformersContender | None:
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < weight_bytes + PEER_WORKING_BYTES:
        print("  transformers is left out: the card has no room for a second model")
        return None
    with DEVICE:
        return TransformersContender(
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=DTYPE).eval()
        )


def read_bandwidth() -> float:
    """Bytes per second, from summing a buffer far larger than the caches. The best of several passes."""
    buffer = torch.zeros(1 << 29 if DEVICE.type == "cuda" else 1 << 25, device=DEVICE)

    def seconds() -> float:
        started = time.perf_counter()
        sum(buffer.sum() for _ in range(10)).item()
        return (time.perf_counter() - started) / 10

    return buffer.nbytes / min(seconds() for _ in range(5))


def measure(name: str, config: dict, sizes: WorkloadSizes, rounds: int, bandwidth: float) -> None:
    print(name)
    chosen = workloads(config["vocab_size"], sizes)
    ours = load_ours(config, chosen)
    contenders = [ours, *filter(None, [load_peer(config, ours.weight_bytes)])]
    print(f"  {ours.description}")
    for contender in contenders:
        contender.run(WARM_UP, 1)
    for workload in chosen:
        rates = [
            [workload.rate(each.run(workload.jobs, workload.in_flight)) for each in contenders] for _ in range(rounds)
        ]
        rate = median(each[0] for each in rates)
        line = f"  {workload.name:11}{rate:10.1f} tokens/s"
        if len(contenders) > 1:
            ratio = median(our_rate / peer_rate for our_rate, peer_rate in rates)
            line += f", transformers {median(each[1] for each in rates):.1f}: {ratio:.2f}x"
            if workload.name == "concurrent":
                line += f" at {workload.in_flight} in flight (target {CONCURRENT_TARGET}x)"
        if workload.name == "single":
            line += f"; {rate * ours.bytes_per_token / bandwidth:.0%} of the bandwidth (target {BANDWIDTH_TARGET:.0%})"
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
    status = subprocess.call([sys.executable, "-m", "pytest", "-q", arguments.tests]) if arguments.tests else 0
    bandwidth = read_bandwidth()
    print(f"Measured read bandwidth: {bandwidth / 1e9:.0f} GB/s")
    shapes, sizes, rounds = (TINY_SHAPES, TINY_SIZES, 1) if arguments.tiny else (REAL_SHAPES, REAL_SIZES, 2)
    for name, config in shapes.items():
        measure(name, config, sizes, rounds, bandwidth)
        gc.collect()
        torch.cuda.empty_cache()
    print(f"Finished in {time.monotonic() - started:.0f} s{'. The tests FAILED' if status else ''}")
    return status


if __name__ == "__main__":
    sys.exit(main())
