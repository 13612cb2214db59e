"""Measure the tokens per second of our engine and its peers in turn, and our share of the machine's peaks."""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig

from benchmarks.peers import installation
from benchmarks.peers.batched import engines
from benchmarks.peers.batched.engines import Contender, Format
from benchmarks.peers.batched.table import RATIO, Table, in_turn
from benchmarks.peers.processes import wait_until_idle
from benchmarks.peers.results import Peaks
from benchmarks.peers.roofline import Shape, measure_peaks
from handlers.bench.workloads import Job, Timing
from utilities.system.machine import default_threads

logger = logging.getLogger(__name__)

OURS = "djl-llm"
MIN_CONTEXT = 1024


class Case(NamedTuple):
    """A batch of equal requests, with the headings of its two rates. A rate with no heading is not reported."""

    streams: int
    prompt_tokens: int
    decode_steps: int
    prompt_column: str | None = None
    decode_column: str | None = None

    def jobs(self, vocab_size: int) -> list[Job]:
        """Return jobs of random tokens, because rows that all held the same token would go to the same experts."""
        rng = random.Random(0)
        prompts = (rng.choices(range(vocab_size), k=self.prompt_tokens) for _ in range(self.streams))
        return [Job(tuple(prompt), self.decode_steps + 1) for prompt in prompts]

    def rates(self, timing: Timing) -> dict[str, float]:
        """Return the tokens per second, by column."""
        rates = {}
        if self.prompt_column:
            rates[self.prompt_column] = self.streams * self.prompt_tokens / timing.first_token
        if self.decode_column:
            rates[self.decode_column] = self.streams * self.decode_steps / (timing.end - timing.first_token)
        return rates


def short_cases(divisor: int) -> list[Case]:
    steps, tokens = 32 // divisor, 512 // divisor
    return [
        Case(1, 4, steps, decode_column="One stream"),
        Case(16, 4, steps, decode_column="16 streams"),
        Case(1, tokens, 0, prompt_column=f"A prompt of {tokens}"),
    ]


def long_cases(divisor: int) -> list[Case]:
    tokens = 4096 // divisor
    return [Case(1, tokens, 32 // divisor, f"A prompt of {tokens:,}", "The stream after it")]


def compare(
    checkpoint: Path, weights: Format, cases: Sequence[Case], rounds: int, same_file: bool, table: Table
) -> Iterator[None]:
    """Add each round's figures to the table, and yield after it. With `same_file`, we also run on the GGUF file."""
    config = AutoConfig.from_pretrained(checkpoint)
    has_one_kind_of_layer = len(set(getattr(config, "layer_types", None) or ())) <= 1
    shape = Shape.of(config) if has_one_kind_of_layer else None
    context = max(MIN_CONTEXT, *(case.prompt_tokens + case.decode_steps + 1 for case in cases))
    gguf = installation.gguf_weights(checkpoint, weights.gguf)
    with ExitStack() as stack:
        peers = engines.gguf_peers(gguf)
        if shape and shape.chosen_share == 1:  # OpenVINO is compared only on dense models like Llama
            peers.append(stack.enter_context(engines.openvino(checkpoint, weights.openvino)))
        engine = engines.our_engine(checkpoint, weights.quantize, context)
        logger.info("  %s: %s", OURS, engine.description)
        contenders = [Contender(OURS, engine.weight_bytes, engine.run), *peers]
        if same_file:
            on_gguf = engines.our_engine(gguf, None, context)
            contenders.append(Contender(f"{OURS}, {weights.gguf.upper()}", on_gguf.weight_bytes, on_gguf.run))
        for contender in contenders:
            table.add(contender.name, "GB", contender.weight_bytes / 1e9, "{:.2f}")
        for number in range(rounds):
            for case in cases:
                timings, peaks = _take_turns(in_turn(contenders, number), case.jobs(config.vocab_size))
                add_rates(table, case, timings, [peer.name for peer in peers])
                if shape:
                    add_shares(table, case, timings[OURS], shape, engine.bytes_per_token, peaks, weights.arithmetic)
            yield


def add_rates(table: Table, case: Case, timings: Mapping[str, Timing], peers: Sequence[str]) -> None:
    """Add one round's rates, and our ratio to the peer that was best in that round and column."""
    rates = {name: case.rates(timing) for name, timing in timings.items()}
    for column, ours in rates[OURS].items():
        for name in rates:
            table.add(name, column, rates[name][column], "{:.1f}")
        table.add("Ours to the best peer", column, ours / max(rates[peer][column] for peer in peers), RATIO)


def add_shares(
    table: Table, case: Case, timing: Timing, shape: Shape, weight_bytes: int, peaks: Peaks, arithmetic: Sequence[str]
) -> None:
    """Add the shares of the peak arithmetic and of the bandwidth that our timing stands for."""
    name = max(arithmetic, key=lambda name: getattr(peaks, name))
    peak, arithmetic_row = getattr(peaks, name), f"Our share of the {name} peak"
    if case.prompt_column:
        operations = case.streams * shape.prompt_operations(case.prompt_tokens)
        table.add(arithmetic_row, case.prompt_column, operations / timing.first_token / peak, "{:.0%}")
    if case.decode_column:
        step_seconds = (timing.end - timing.first_token) / case.decode_steps
        context = case.prompt_tokens + case.decode_steps / 2
        operations = case.streams * shape.decode_operations(context)
        read = shape.step_bytes(weight_bytes, case.streams, context)
        table.add(arithmetic_row, case.decode_column, operations / step_seconds / peak, "{:.0%}")
        table.add("Our share of the bandwidth", case.decode_column, read / step_seconds / peaks.bandwidth, "{:.0%}")


def machine_peaks(rounds: int, table: Table) -> Iterator[None]:
    """Add each round's peaks to the table, and yield after it."""
    for _ in range(rounds):
        for name, rate in asdict(measure_peaks(default_threads())).items():
            if rate:
                table.add("Bytes or operations", name, rate / 1e9, "{:,.1f}")
        yield


def _take_turns(contenders: Sequence[Contender], jobs: Sequence[Job]) -> tuple[dict[str, Timing], Peaks]:
    """Time each contender. The peaks drift, so they are measured straight after our turn."""
    timings = {}
    for contender in contenders:
        wait_until_idle()
        timings[contender.name] = contender.run(jobs, len(jobs))
        logger.info("  %-24s%7.2f s", contender.name, timings[contender.name].end)
        if contender.name == OURS:
            wait_until_idle()
            peaks = measure_peaks(default_threads())
    return timings, peaks
