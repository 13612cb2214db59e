"""Mixed requests at high concurrency, a fifth of them bad or abandoned. Nothing may hang, go wrong or leak.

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

from benchmarks.soak_requests import Case, catalogue, comparable
from handlers.bench.workloads import NO_SHORTCUTS
from tests.support import driving, hosts

HOSTS = {"DJL Serving": "serving", "embedded": "embedded"}
# So little room that prefixes are evicted and sequences preempted all the time.
CRAMPED = {"max_model_len": 512, "kv_cache_tokens": 2048}
PATIENCE_SECONDS = 120
WARM_UP_SHARE = 0.2
MAX_GROWTH = 0.05
FAULTS = ("hung", "wrong")


def send(server: hosts.Server, expected: dict[bytes, tuple[int, object]], case: Case) -> str:
    """What became of it."""
    try:
        with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE_SECONDS)) as connection:
            headers = {"Content-Type": "application/json", "Content-Length": str(len(case.body))}
            connection.request("POST", "/invocations", case.body[: -1 if case.leaves == "early" else None], headers)
            if case.leaves == "midway":
                with connection.getresponse() as response:
                    response.readline()
            if case.leaves:
                return "abandoned"
            response = connection.getresponse()
            got = response.status, comparable(response.status, response.read().decode())
    except TimeoutError:
        return "hung"
    except (OSError, HTTPException, ValueError) as error:
        got = 0, repr(error)
    if got != expected[case.body]:
        print(f"Wrong: {case.body[:200]!r} got {got!r:.400}", file=sys.stderr)
        return "wrong"
    return "right" if got[0] == 200 else "refused"


def resident_bytes(server: hosts.Server) -> int:
    """Of the launcher, and under DJL of the JVM and the worker too."""
    launcher = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in [launcher, *launcher.children(recursive=True)])


def pages_in_use(server: hosts.Server) -> float:
    """Once the abandoned requests have had time to end."""
    name = "djl_llm_kv_pages_used" if server.host == "embedded" else "KvPagesUsed"
    time.sleep(2)  # for a fresh metric line
    with suppress(AssertionError):
        hosts.wait_until(lambda: hosts.metrics(server)[name] == 0, PATIENCE_SECONDS)
    return hosts.metrics(server)[name]


def soak(name: str, model: str, cases: list[Case], expected: dict, concurrency: int) -> bool:
    started, outcomes, warm = time.monotonic(), Counter(), 0
    with (
        hosts.start(HOSTS[name], model, metrics_interval=1, **CRAMPED) as server,
        ThreadPoolExecutor(concurrency) as pool,
    ):
        for number, outcome in enumerate(pool.map(partial(send, server, expected), cases)):
            outcomes[outcome] += 1
            if number == int(len(cases) * WARM_UP_SHARE):
                warm = resident_bytes(server)
        leaked, last = pages_in_use(server), resident_bytes(server)
    counts = " | ".join(str(outcomes[each]) for each in ("right", "refused", "abandoned", *FAULTS))
    memory = f"{warm / 1e6:.0f} to {last / 1e6:.0f} ({last / warm - 1:+.1%})"
    print(f"| {name} | {counts} | {leaked:.0f} | {memory} | {time.monotonic() - started:.0f} |", flush=True)
    return not (any(outcomes[fault] for fault in FAULTS) or leaked or last / warm - 1 >= MAX_GROWTH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--server", choices=list(HOSTS), action="append")
    arguments, draw = parser.parse_args(), random.Random(0)
    good, bad, abandoned = catalogue(draw, size=max(arguments.requests // 16, 10))
    cases = [draw.choice(kind) for kind in draw.choices([good, bad, abandoned], [8, 1, 1], k=arguments.requests)]

    # What each request gets when it is alone, with nothing cached or guessed.
    alone, expected = driving.load(arguments.model, max_model_len=CRAMPED["max_model_len"], **NO_SHORTCUTS), {}
    for kind, status in [(good, 200), (bad, 400)]:
        for case in kind:
            chunks = driving.chunks_for(alone, case.body)
            if chunks[0].status != status:
                sys.exit(f"This model cannot be soaked with {json.loads(case.body)}: {chunks[0].data}")
            expected[case.body] = status, comparable(status, "".join(chunk.data for chunk in chunks))

    print("| Server | Right | Rightly refused | Abandoned | Hung | Wrong | Leaked pages | Memory, MB | Seconds |")
    print("|---" * 9 + "|", flush=True)
    passed = [soak(name, arguments.model, cases, expected, arguments.concurrency) for name in arguments.server or HOSTS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
