"""The fastest that a workload could run, given this machine's measured bandwidth and arithmetic peaks."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.peers import installation
from benchmarks.peers.results import Peaks
from handlers.bench.workloads import Job, Timing, Workload
from utilities.quantization.int8 import INT8


@dataclass(frozen=True)
class Shape:
    """Counts of multiply-adds for one token, which for a matrix is also its number of weights."""

    every_token: int
    sampled_token: int  # the head, and the last layer after its keys and values: no other token needs them
    per_key: int  # of attention, in one layer
    layers: int

    @classmethod
    def of(cls, config: Any) -> Shape:
        """From a config like Llama's."""
        hidden, layers, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        qkv = hidden * head_dim * (heads + 2 * config.num_key_value_heads)
        rest = hidden * (heads * head_dim + 3 * config.intermediate_size)
        return cls(layers * qkv + (layers - 1) * rest, rest + hidden * config.vocab_size, 2 * heads * head_dim, layers)


def bound(workload: Workload, shape: Shape, peaks: Peaks, int8: bool) -> float:
    """Each phase takes the longer of its arithmetic and of reading the weights once for each step."""
    weight_bytes = (shape.every_token + shape.sampled_token) * (INT8.bytes_per_weight if int8 else 2)

    def seconds(jobs: list[Job], steps: float) -> float:
        lengths = [len(job.prompt) + job.new_tokens - 1 for job in jobs]
        linear = sum(lengths) * shape.every_token + sum(job.new_tokens for job in jobs) * shape.sampled_token
        attention = sum(length * (length + 1) // 2 for length in lengths) * shape.per_key * shape.layers
        arithmetic = 2 * linear / (peaks.int16 if int8 else peaks.fp32) + 2 * attention / peaks.fp32
        return max(arithmetic, steps * weight_bytes / peaks.bandwidth)

    jobs = list(workload.jobs)
    steps = sum(job.new_tokens for job in jobs) / workload.in_flight
    first_token = seconds([Job(jobs[0].prompt, 1)], steps=1)
    return workload.rate(Timing(first_token, max(seconds(jobs, steps), first_token + seconds([], steps - 1))))


def measure_peaks(threads: int) -> Peaks:
    printed = subprocess.check_output([_program()], env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    return Peaks(**json.loads(printed))


@cache
def _program() -> Path:
    source, program = Path(__file__).with_name("peaks.c"), installation.HOME / "peaks"
    program.parent.mkdir(exist_ok=True)
    installation.run("cc", "-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", program)
    return program
