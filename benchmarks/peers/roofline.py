"""Compute a workload's roofline: its best possible rate, given this machine's peak bandwidth and arithmetic."""

from __future__ import annotations

import json
import os
import platform
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.peers import installation
from benchmarks.peers.results import Peaks
from handlers.bench.workloads import Job, Timing, Workload
from utilities.quantization.formats import INT8


@dataclass(frozen=True)
class Shape:
    """The multiply-adds that a model needs for one token. A matrix needs one for each of its weights."""

    every_token: int  # in the matrices that every token goes through
    sampled_token: int  # in the head and in the last layer after its QKV, which only sampled tokens go through
    per_key: int  # in one layer's attention, for each key that the token reads
    layers: int
    cached_per_token: int  # the numbers that a token adds to the KV cache
    experts: int  # the weights of all the experts, or of the MLPs if there are none
    chosen_share: float  # of the experts, by one token

    @classmethod
    def of(cls, config: Any) -> Shape:
        """Count the multiply-adds of a model with a Llama-style or Mixtral-style config."""
        hidden = config.hidden_size
        layers = config.num_hidden_layers
        heads = config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        qkv = hidden * head_dim * (heads + 2 * config.num_key_value_heads)
        mlp = 3 * hidden * config.intermediate_size
        experts, chosen = getattr(config, "num_local_experts", 1), getattr(config, "num_experts_per_tok", 1)
        output_and_mlp = hidden * heads * head_dim + chosen * mlp
        return cls(
            every_token=layers * qkv + (layers - 1) * output_and_mlp,
            sampled_token=output_and_mlp + hidden * config.vocab_size,
            per_key=2 * heads * head_dim,
            layers=layers,
            cached_per_token=2 * layers * config.num_key_value_heads * head_dim,
            experts=layers * experts * mlp,
            chosen_share=chosen / experts,
        )

    def prompt_operations(self, tokens: int) -> float:
        attention = tokens * (tokens + 1) / 2 * self.per_key * self.layers
        return 2 * (tokens * self.every_token + self.sampled_token + attention)

    def decode_operations(self, context: float) -> float:
        """Return the operations for one new token, after `context` others."""
        return 2 * (self.every_token + self.sampled_token + context * self.per_key * self.layers)

    def step_bytes(self, weight_bytes: int, streams: int, context: float) -> float:
        """Return the bytes that a decode step reads, with a KV cache of 16 bits and experts that are chosen evenly."""
        weights = self.every_token + self.sampled_token + self.experts * (1 - self.chosen_share)
        unread = self.experts * (1 - self.chosen_share) ** streams
        return weight_bytes * (1 - unread / weights) + 2 * streams * context * self.cached_per_token


def bound(workload: Workload, shape: Shape, peaks: Peaks, int8: bool) -> float:
    """Return the most tokens per second that this workload could reach.

    Each phase takes the longer of two times: doing its arithmetic, and reading the weights once for each step.
    """
    bytes_per_weight = INT8.bytes_per_weight if int8 else 2
    weight_bytes = (shape.every_token + shape.sampled_token) * bytes_per_weight
    linear_peak = (peaks.int16 or peaks.int8) if int8 else peaks.fp32

    def reading_seconds(steps: float) -> float:
        return steps * weight_bytes / peaks.bandwidth

    def arithmetic_seconds(jobs: Sequence[Job]) -> float:
        lengths = [len(job.prompt) + job.new_tokens - 1 for job in jobs]
        linear = sum(lengths) * shape.every_token + sum(job.new_tokens for job in jobs) * shape.sampled_token
        attention = sum(length * (length + 1) // 2 for length in lengths) * shape.per_key * shape.layers
        return 2 * linear / linear_peak + 2 * attention / peaks.fp32

    steps = sum(job.new_tokens for job in workload.jobs) / workload.in_flight
    first_prefill = Job(workload.jobs[0].prompt, new_tokens=1)
    first_token = max(arithmetic_seconds([first_prefill]), reading_seconds(1))
    end = max(arithmetic_seconds(workload.jobs), first_token + reading_seconds(steps - 1))
    return workload.rate(Timing(first_token, end))


def measure_peaks(threads: int) -> Peaks:
    """Run peaks.c with this many threads."""
    printed = subprocess.check_output([_build_peaks_program()], env=os.environ | {"OMP_NUM_THREADS": str(threads)})
    return Peaks(**json.loads(printed))


@cache
def _build_peaks_program() -> Path:
    source = Path(__file__).with_name("peaks.c")
    program = installation.HOME / "peaks"
    program.parent.mkdir(exist_ok=True)
    native = "-mcpu=native" if platform.machine() == "aarch64" else "-march=native"
    installation.run("cc", "-O3", native, "-ffp-contract=fast", "-fopenmp", source, "-o", program)
    return program
