"""What `serve` measures, in the same way on our engine and on vLLM's. Neither has a server in front of it."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

from benchmarks.gpu.results import Line
from benchmarks.gpu.sizes import Sizes

SHORT_PROMPT, LONG_PROMPT = 128, 8192
ONE_STREAM, STREAMS, PROMPT = "1 stream", "64 streams", f"a prompt of {LONG_PROMPT}"


class Contender(Protocol):
    def add(self, prompt: list[int], new_tokens: int, is_sampled: bool) -> None:
        """Queue a request that ignores EOS."""

    def step(self) -> Sequence[object]:
        """Wait for some tokens, and return for each one something that stands for its request."""


class Workload(NamedTuple):
    """Requests that start together. With one new token each, it is their prompts that are timed."""

    prompts: list[int]  # their lengths
    new_tokens: int
    is_sampled: bool = False


def workloads(is_tiny: bool) -> dict[str, Workload]:
    """Return the workloads by name, the most important first."""
    sizes = Sizes(is_tiny)
    short, long = (2, sizes.length(LONG_PROMPT)) if is_tiny else (SHORT_PROMPT, LONG_PROMPT)

    def streams(count: int, is_sampled: bool = False) -> Workload:
        return Workload([short] * sizes.rows(count), 3 if is_tiny else 64 + count // 8, is_sampled)

    listed = {ONE_STREAM: streams(1), STREAMS: streams(64), PROMPT: Workload([long], 1)}
    listed |= {f"{count} streams": streams(count) for count in ([] if is_tiny else [256, 16, 4, 32, 128])}
    listed |= {f"{STREAMS}, sampled": streams(64, True), f"{ONE_STREAM}, sampled": streams(1, True)}
    return listed | {f"{STREAMS}, one long": streams(64)._replace(prompts=[long, *streams(64).prompts[1:]])}


def measure_all(contender: Contender, vocabulary: int, is_tiny: bool) -> Iterator[Line]:
    listed = workloads(is_tiny)
    for is_sampled in (False, True):
        measure(contender, listed[ONE_STREAM]._replace(new_tokens=2, is_sampled=is_sampled), vocabulary)
    for name, workload in listed.items():
        if name == PROMPT and not is_tiny:
            measure(contender, workload, vocabulary)  # its first run may allocate or compile
        yield {"workload": name, **measure(contender, workload, vocabulary)}


def measure(
    contender: Contender, workload: Workload, vocabulary: int, watch: AbstractContextManager[None] | None = None
) -> Line:
    """Return the rate from when every request has a token until one has all of its own. `watch` spans that time."""
    count, new_tokens = len(workload.prompts), workload.new_tokens
    prompts = [random.choices(range(vocabulary), k=length) for length in workload.prompts]
    tokens: Counter[object] = Counter()
    for prompt in prompts:
        contender.add(prompt, new_tokens, workload.is_sampled)
    while new_tokens > 1 and len(tokens) < count:
        tokens.update(contender.step())
    before = tokens.copy()
    with watch or nullcontext():
        started = time.perf_counter()
        while new_tokens not in tokens.values():
            tokens.update(contender.step())
        seconds = time.perf_counter() - started
    gains = [tokens[request] - before[request] for request in tokens]
    timed = sum(gains)
    while tokens.total() < count * new_tokens:
        tokens.update(contender.step())
    if not timed or min(gains) < max(gains) - 1:  # some were preempted, so the rate is that of fewer streams
        return {"reason": "The requests do not all fit in the KV cache at once."}
    counted = sum(workload.prompts) if new_tokens == 1 else timed
    return {"tokens_per_s": counted / seconds, "step_ms": 1000 * seconds * count / timed, "steps": timed / count}
