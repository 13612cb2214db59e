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


def workloads(vocab_size: int) -> list[Workload]:
    tokens, lengths = random.Random(1), random.Random(0)

    def job(prompt_tokens: int, new_tokens: int) -> Job:
        return Job(tuple(tokens.choices(range(vocab_size), k=prompt_tokens)), new_tokens)

    single, prefill = job(32, 128), job(512, 1)
    mixed = [job(lengths.randint(32, 256), lengths.randint(16, 128)) for _ in range(32)]
    return [
        Workload("single", [single], 1, lambda timing: (single.new_tokens - 1) / (timing.end - timing.first_token)),
        Workload("concurrent", mixed, 16, lambda timing: sum(each.new_tokens for each in mixed) / timing.end),
        Workload("prefill", [prefill], 1, lambda timing: len(prefill.prompt) / timing.first_token),
    ]
