"""Put a closed-loop load on a running endpoint, and summarise its throughput and latencies."""

from __future__ import annotations

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count, pairwise
from math import ceil
from statistics import median

from handlers.bench.endpoint import Endpoint
from handlers.bench.streams import StreamError, TimedStream

# Common enough to be one token each, in any English vocabulary.
WORDS = """
    time year people way day man thing world life hand part child eye place work week case point number group problem
    fact water room mother area money story month book job word side kind head house friend power hour game line end
    law car city name team idea body back face level door art war party result change reason girl air food light road
    """.split()
SERIAL_DIGITS = 4


@dataclass(frozen=True)
class Latency:
    """A summary of some latencies, in milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Latency | None:
        """Summarise the samples, if there are any. The p99 is by nearest rank, so below 100 it is the largest."""
        if not seconds:
            return None
        p99_rank = ceil(0.99 * len(seconds))
        return cls(median=1000 * median(seconds), p99=1000 * sorted(seconds)[p99_rank - 1])


@dataclass(frozen=True)
class ConcurrencyReport:
    """The results at one level of concurrency."""

    concurrency: int
    requests: int
    failed: int
    errors: dict[str, int]  # how many requests failed in each way
    output_tokens: int
    output_tokens_per_second: float
    time_to_first_token_ms: Latency | None
    inter_token_latency_ms: Latency | None


def distinct_prompts(tokens: int) -> Iterator[str]:
    """Yield prompts of about `tokens` tokens that no prefix cache can help with.

    Each starts with a serial number, reversed so that neighbours differ in their first digit. The numbers start at
    random, so that runs differ too.
    """
    first_serial = random.randrange(10 ** (SERIAL_DIGITS - 1), 10**SERIAL_DIGITS // 2)
    for serial in count(first_serial):
        words = random.choices(WORDS, k=max(tokens - SERIAL_DIGITS, 0))
        yield " ".join([str(serial)[::-1], *words])


def measure(endpoint: Endpoint, prompts: Sequence[str], new_tokens: int, concurrency: int) -> ConcurrencyReport:
    """Send the prompts, `concurrency` at a time. Failed requests are counted, and left out of the figures."""

    def attempt(prompt: str) -> TimedStream | StreamError:
        try:
            return endpoint.generate(prompt, new_tokens)
        except StreamError as error:
            return error

    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        outcomes = list(pool.map(attempt, prompts))
    seconds = time.perf_counter() - started
    replies = [outcome for outcome in outcomes if isinstance(outcome, TimedStream)]
    output_tokens = sum(reply.new_tokens for reply in replies)
    token_gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)]
    return ConcurrencyReport(
        concurrency=concurrency,
        requests=len(prompts),
        failed=len(outcomes) - len(replies),
        errors=dict(Counter(str(outcome) for outcome in outcomes if isinstance(outcome, StreamError))),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=Latency.of([reply.arrivals[0] - reply.sent for reply in replies]),
        inter_token_latency_ms=Latency.of(token_gaps),
    )
