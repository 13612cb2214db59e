"""Send mixed requests at high concurrency, and fail if any hangs, gets a wrong reply or leaks memory.

A fifth of the requests are invalid or are abandoned by their client.
Run from the repository's root, with djl-serving on PATH: python -m benchmarks.soak MODEL
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException

import psutil

from benchmarks.soak_requests import Case, build_cases, normalize_reply
from handlers.bench.workloads import NO_SHORTCUTS
from tests.support import driving, hosts

HOSTS = {"DJL Serving": "serving", "embedded": "embedded"}
# The cache is so small that prefixes are evicted and sequences are preempted all the time.
SMALL_CACHE = {"max_model_len": 512, "kv_cache_tokens": 2048}
TIMEOUT_SECONDS = 120
WARM_UP_SHARE = 0.2
MAX_MEMORY_GROWTH = 0.05
OUTCOMES = ("right", "refused", "abandoned", "hung", "wrong")

ExpectedReplies = dict[bytes, tuple[int, object]]  # the status and the normalized reply, by request body


def send(server: hosts.Server, expected: ExpectedReplies, case: Case) -> str:
    """Send one request, and return which of OUTCOMES it had."""
    try:
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)) as connection:
            headers = {"Content-Type": "application/json", "Content-Length": str(len(case.body))}
            body = case.body[:-1] if case.disconnect == "during body" else case.body
            connection.request("POST", "/invocations", body, headers)
            if case.disconnect == "during reply":
                with connection.getresponse() as response:
                    response.readline()
            if case.disconnect:
                return "abandoned"
            response = connection.getresponse()
            got = response.status, normalize_reply(response.status, response.read().decode())
    except TimeoutError:
        return "hung"
    except (OSError, HTTPException, ValueError) as error:
        got = 0, repr(error)
    if got != expected[case.body]:
        print(f"Wrong: {case.body[:200]!r} got {got!r:.400}", file=sys.stderr)
        return "wrong"
    return "right" if got[0] == 200 else "refused"


def resident_bytes(server: hosts.Server) -> int:
    """Return the resident memory of the server's processes, which under DJL include the JVM and the worker."""
    launcher = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in [launcher, *launcher.children(recursive=True)])


def pages_in_use(server: hosts.Server) -> float:
    """Return the number of KV pages still in use, once the abandoned requests have had time to end."""
    name = "djl_llm_kv_pages_used" if server.host == "embedded" else "KvPagesUsed"
    time.sleep(2)  # DJL's metrics are only as fresh as the last line that the worker wrote.
    with suppress(AssertionError):
        hosts.wait_until(lambda: hosts.metrics(server)[name] == 0, TIMEOUT_SECONDS)
    return hosts.metrics(server)[name]


def soak(name: str, model: str, cases: list[Case], expected: ExpectedReplies, concurrency: int) -> bool:
    """Send every case to a new server, print a row of the table, and return whether the server passed."""
    started = time.monotonic()
    outcomes: Counter[str] = Counter()
    warm_bytes = 0
    with (
        hosts.start(HOSTS[name], model, metrics_interval=1, **SMALL_CACHE) as server,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        for number, outcome in enumerate(pool.map(partial(send, server, expected), cases)):
            outcomes[outcome] += 1
            if number == int(len(cases) * WARM_UP_SHARE):
                warm_bytes = resident_bytes(server)
        leaked_pages = pages_in_use(server)
        final_bytes = resident_bytes(server)

    growth = final_bytes / warm_bytes - 1
    counts = " | ".join(str(outcomes[outcome]) for outcome in OUTCOMES)
    memory = f"{warm_bytes / 1e6:.0f} to {final_bytes / 1e6:.0f} ({growth:+.1%})"
    print(f"| {name} | {counts} | {leaked_pages:.0f} | {memory} | {time.monotonic() - started:.0f} |", flush=True)
    has_faults = outcomes["hung"] > 0 or outcomes["wrong"] > 0
    return not has_faults and leaked_pages == 0 and growth < MAX_MEMORY_GROWTH


def expected_replies(model: str, valid: list[Case], invalid: list[Case]) -> ExpectedReplies:
    """Return the reply that each request gets when it runs alone, without prefix caching or speculative decoding."""
    service = driving.load(model, max_model_len=SMALL_CACHE["max_model_len"], **NO_SHORTCUTS)
    expected = {}
    for cases, status in [(valid, 200), (invalid, 400)]:
        for case in cases:
            chunks = driving.chunks_for(service, case.body)
            if chunks[0].status != status:
                sys.exit(f"This model cannot be soaked with {json.loads(case.body)}: {chunks[0].data}")
            expected[case.body] = status, normalize_reply(status, "".join(chunk.data for chunk in chunks))
    return expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--server", choices=list(HOSTS), action="append")
    arguments = parser.parse_args()

    rng = random.Random(0)
    valid, invalid, abandoned = build_cases(rng, size=max(arguments.requests // 16, 10))
    kinds = rng.choices([valid, invalid, abandoned], weights=[8, 1, 1], k=arguments.requests)
    cases = [rng.choice(kind) for kind in kinds]
    expected = expected_replies(arguments.model, valid, invalid)

    print("| Server | Right | Rightly refused | Abandoned | Hung | Wrong | Leaked pages | Memory, MB | Seconds |")
    print("|---" * 9 + "|", flush=True)
    passed = [soak(name, arguments.model, cases, expected, arguments.concurrency) for name in arguments.server or HOSTS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
