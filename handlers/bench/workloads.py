"""The three workloads: greedy, with EOS ignored, on random prompt tokens."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    prompt: tuple[int, ...]
    new_tokens: int


@dataclass(frozen=True)
class Timing:
    """Seconds from the start of a run."""

    first_token: float
    end: float


@dataclass(frozen=True)
class Workload:
    name: str
    jobs: Sequence[Job]
    in_flight: int
    rate: Callable[[Timing], float]  # tokens per second

    @property
    def context(self) -> int:
        """What a padded batch may need."""
        return max(len(job.prompt) for job in self.jobs) + max(job.new_tokens for job in self.jobs)


@dataclass(frozen=True)
class WorkloadSizes:
    requests: int = 32
    in_flight: int = 16
    divisor: int = 1  # of every length, for a run that only checks the benchmark itself


# Every round repeats its prompts, and random ones make small models loop. Neither should count as speed.
NO_SHORTCUTS = {"enable_prefix_caching": "false", "speculative_tokens": "0"}
WARM_UP = [Job(prompt=(0,) * 8, new_tokens=4)]
STANDARD_SIZES = WorkloadSizes()


def workloads(vocab_size: int, sizes: WorkloadSizes = STANDARD_SIZES) -> list[Workload]:
    tokens, lengths = random.Random(1), random.Random(0)

    def job(prompt_tokens: int, new_tokens: int) -> Job:
        prompt = tokens.choices(range(vocab_size), k=prompt_tokens // sizes.divisor)
        return Job(tuple(prompt), max(new_tokens // sizes.divisor, 1))

    single, prefill = job(32, 128), job(512, 1)
    mixed = [job(lengths.randint(32, 256), lengths.randint(16, 128)) for _ in range(sizes.requests)]
    wanted = sum(each.new_tokens for each in mixed)
    return [
        Workload("single", [single], 1, lambda timing: (single.new_tokens - 1) / (timing.end - timing.first_token)),
        Workload("concurrent", mixed, sizes.in_flight, lambda timing: wanted / timing.end),
        Workload("prefill", [prefill], 1, lambda timing: len(prefill.prompt) / timing.first_token),
    ]
