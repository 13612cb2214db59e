"""Define the benchmark's three workloads. All are greedy, ignore EOS, and have random prompt tokens."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """One request of a workload."""

    prompt: tuple[int, ...]
    new_tokens: int


@dataclass(frozen=True)
class Timing:
    """When a run gave its first token and when it ended, in seconds from its start."""

    first_token: float
    end: float


@dataclass(frozen=True)
class Workload:
    """Some jobs, how many of them run at once, and how their rate is counted."""

    name: str
    jobs: Sequence[Job]
    in_flight: int
    rate: Callable[[Timing], float]  # tokens per second

    @property
    def context(self) -> int:
        """The number of positions that a padded batch of these jobs may need."""
        return max(len(job.prompt) for job in self.jobs) + max(job.new_tokens for job in self.jobs)


@dataclass(frozen=True)
class WorkloadSizes:
    """The size of the concurrent workload, and a scale for all three."""

    requests: int = 32
    in_flight: int = 16
    divisor: int = 1  # of every length, for a run that only checks the benchmark itself


# Every round repeats its prompts, and random ones make small models loop. Neither should count as speed.
NO_SHORTCUTS = {"enable_prefix_caching": "false", "speculative_tokens": "0"}
WARM_UP = [Job(prompt=(0,) * 8, new_tokens=4)]
STANDARD_SIZES = WorkloadSizes()


def workloads(vocab_size: int, sizes: WorkloadSizes = STANDARD_SIZES) -> list[Workload]:
    """Return the workloads, which are the same on every call: one stream, many streams, and one long prompt."""
    token_rng = random.Random(1)
    length_rng = random.Random(0)

    def random_job(prompt_tokens: int, new_tokens: int) -> Job:
        prompt = token_rng.choices(range(vocab_size), k=prompt_tokens // sizes.divisor)
        return Job(tuple(prompt), max(new_tokens // sizes.divisor, 1))

    single = random_job(prompt_tokens=32, new_tokens=128)
    prefill = random_job(prompt_tokens=512, new_tokens=1)
    mixed = [random_job(length_rng.randint(32, 256), length_rng.randint(16, 128)) for _ in range(sizes.requests)]

    def decode_rate(timing: Timing) -> float:
        return (single.new_tokens - 1) / (timing.end - timing.first_token)

    def total_rate(timing: Timing) -> float:
        return sum(job.new_tokens for job in mixed) / timing.end

    def prefill_rate(timing: Timing) -> float:
        return len(prefill.prompt) / timing.first_token

    return [
        Workload("single", [single], in_flight=1, rate=decode_rate),
        Workload("concurrent", mixed, in_flight=sizes.in_flight, rate=total_rate),
        Workload("prefill", [prefill], in_flight=1, rate=prefill_rate),
    ]
