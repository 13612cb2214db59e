"""Load a running endpoint in a closed loop, and sum up its replies."""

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
from handlers.bench.streams import Reply, ReplyError

# Common enough to be one token each, in any English vocabulary.
WORDS = """
    time year people way day man thing world life hand part child eye place work week case point number group problem
    fact water room mother area money story month book job word side kind head house friend power hour game line end
    law car city name team idea body back face level door art war party result change reason girl air food light road
    """.split()
SERIAL_DIGITS = 4


@dataclass(frozen=True)
class Latency:
    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Latency | None:
        """In milliseconds. The p99 is by nearest rank, so under 100 samples it is the largest."""
        if not seconds:
            return None
        return cls(1000 * median(seconds), 1000 * sorted(seconds)[ceil(0.99 * len(seconds)) - 1])


@dataclass(frozen=True)
class Level:
    concurrency: int
    requests: int
    failed: int
    errors: dict[str, int]  # how many requests failed in each way
    output_tokens: int
    output_tokens_per_second: float
    time_to_first_token_ms: Latency | None
    inter_token_latency_ms: Latency | None


def distinct_prompts(tokens: int) -> Iterator[str]:
    """Of about `tokens` each. They differ from the first word, and from run to run, so no prefix cache can help."""
    for serial in count(random.randrange(10 ** (SERIAL_DIGITS - 1), 10**SERIAL_DIGITS // 2)):
        yield " ".join([str(serial)[::-1], *random.choices(WORDS, k=max(tokens - SERIAL_DIGITS, 0))])


def measure(endpoint: Endpoint, prompts: Sequence[str], new_tokens: int, concurrency: int) -> Level:
    def attempt(prompt: str) -> Reply | ReplyError:
        try:
            return endpoint.generate(prompt, new_tokens)
        except ReplyError as error:
            return error

    started = time.perf_counter()
    with ThreadPoolExecutor(concurrency) as pool:
        outcomes = list(pool.map(attempt, prompts))
    seconds = time.perf_counter() - started
    replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    output_tokens = sum(reply.new_tokens for reply in replies)
    return Level(
        concurrency=concurrency,
        requests=len(prompts),
        failed=len(outcomes) - len(replies),
        errors=dict(Counter(str(outcome) for outcome in outcomes if isinstance(outcome, ReplyError))),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=Latency.of([reply.arrivals[0] - reply.sent for reply in replies]),
        inter_token_latency_ms=Latency.of([b - a for reply in replies for a, b in pairwise(reply.arrivals)]),
    )
