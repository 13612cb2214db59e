"""The `serve` stage: how fast our engine loads and runs each model, and which kernels the time goes to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.gpu.device import kernel_times
from benchmarks.gpu.models import config_of, loaded, step
from benchmarks.gpu.results import Cases, Line, Run
from benchmarks.gpu.sizes import MODELS, SAMPLED
from benchmarks.gpu.workloads import ONE_STREAM, PROMPT, STREAMS, measure, measure_all, workloads
from utilities.engine.engine import Engine
from utilities.kernels.batch import PAGE_TOKENS
from utilities.model.parameters import active_weight_bytes
from utilities.types import Request, Sampling, Stopping

PROFILED_TOKENS = 12  # more would only make the profiler slow


class Ours:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def add(self, prompt: list[int], new_tokens: int, is_sampled: bool) -> None:
        sampling = Sampling(SAMPLED.temperature, top_p=SAMPLED.top_p) if is_sampled else Sampling()
        self._engine.add(Request(tuple(prompt), Stopping(new_tokens), sampling))

    def step(self) -> list[Request]:
        return [event.request for event in step(self._engine)]


def cases(run: Run) -> Cases:
    return {name: partial(serve, name, run.is_tiny) for name in MODELS}


def serve(name: str, is_tiny: bool) -> Iterator[Line]:
    config = config_of(name, is_tiny)
    with loaded(name, config, is_tiny) as (service, figures):
        yield figures | {
            "cache_tokens": service.engine.capacity.pages * PAGE_TOKENS,
            "gb_per_token": active_weight_bytes(service.spec, service.backend.float_weight_bytes) / 1e9,
        }
        ours = Ours(service.engine)
        yield from measure_all(ours, config["vocab_size"], is_tiny)
        # With overlap, a step's kernels would run before the profile that counts its tokens.
        service.engine.capacity = replace(service.engine.capacity, overlaps=False)
        for title in (ONE_STREAM, STREAMS, PROMPT):  # last, since the profiler slows all that follows it
            workload, seconds = workloads(is_tiny)[title], Counter[str]()
            workload = workload._replace(new_tokens=min(workload.new_tokens, PROFILED_TOKENS))
            if steps := measure(ours, workload, config["vocab_size"], kernel_times(seconds)).get("steps"):
                yield {"profiled": title, "kernel_ms": _by_short_name(seconds, 1000 / steps)}


def _by_short_name(seconds: Counter[str], factor: float) -> dict[str, float]:
    """Add up the kernels that differ only in C++'s template arguments, and put the slowest first."""
    totals: Counter[str] = Counter()
    for name, value in seconds.items():
        totals[re.split("[<(]", name.replace("(anonymous namespace)::", ""))[0].removeprefix("void ")] += value * factor
    return dict(totals.most_common())
