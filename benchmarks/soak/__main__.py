"""Send mixed requests at high concurrency, and fail if any hangs, gets a wrong reply or leaks memory.

A fifth of the requests are invalid or are abandoned by their client. With no MODEL it soaks three small random ones: a
mixture of experts in int4 with a draft model, an embedding model and a reranker.
Run from the repository's root, with djl-serving on PATH: python -m benchmarks.soak [MODEL]
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.soak.cases import Case, Task, build_cases, normalize_reply
from handlers.bench.workloads import NO_SHORTCUTS
from tests.support import checkpoints, driving, hosts

HOSTS = {"DJL Serving": "serving", "embedded": "embedded"}
# The cache is so small that prefixes are evicted and sequences are preempted all the time.
SMALL_CACHE = {"max_model_len": 1024, "kv_cache_tokens": 2048}
TIMEOUT_SECONDS = 120
WARM_UP_SHARE = 0.2
QUIET_SHARE = 0.1  # these last requests are sent two at a time, since speculative decoding needs a small batch
MAX_MEMORY_GROWTH = 0.05
OUTCOMES = ("right", "refused", "abandoned", "hung", "wrong")

ExpectedReplies = dict[bytes, tuple[int, object]]  # the status and the normalized reply, by request body


class Model(NamedTuple):
    name: str
    task: Task
    folder: str
    options: dict[str, object]


def write_small_models(folder: Path) -> list[Model]:
    """Write the default models. The draft is the same checkpoint, which in int8 often guesses what int4 says."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    experts = str(checkpoints.write_model(folder / "experts", checkpoints.LLAMA_DESCENDANTS["mixtral"] | sizes))
    return [
        Model("experts", "text", experts, SMALL_CACHE | {"quantize": "int4", "speculative_draft_model": experts}),
        Model("embedder", "embedding", str(checkpoints.write_encoder(folder / "embedder")), {"task": "text-embedding"}),
        Model("reranker", "reranking", str(checkpoints.write_reranker(folder / "reranker")), {}),
    ]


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
            got = response.status, normalize_reply(response.status, response.read().decode(), case.is_exact)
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


def soak(name: str, model: Model, cases: list[Case], expected: ExpectedReplies, concurrency: int) -> bool:
    """Send every case to a new server, print a row of the table, and return whether the server passed."""
    started = time.monotonic()
    outcomes: Counter[str] = Counter()
    warm, quiet = int(len(cases) * WARM_UP_SHARE), int(len(cases) * (1 - QUIET_SHARE))
    with hosts.start(HOSTS[name], model.folder, metrics_interval=1, **model.options) as server:

        def send_all(part: list[Case], clients: int) -> None:
            with ThreadPoolExecutor(clients) as pool:
                outcomes.update(pool.map(partial(send, server, expected), part))

        send_all(cases[:warm], concurrency)
        warm_bytes = resident_bytes(server)
        send_all(cases[warm:quiet], concurrency)
        send_all(cases[quiet:], 2)
        leaked_pages = pages_in_use(server) if model.task == "text" else 0
        final_bytes = resident_bytes(server)
        metrics = hosts.metrics(server)

    growth = final_bytes / warm_bytes - 1
    guessed = metrics.get("djl_llm_accepted_draft_tokens_total") or metrics.get("AcceptedDraftTokens", 0)
    figures = [*(outcomes[outcome] for outcome in OUTCOMES), leaked_pages, guessed, time.monotonic() - started]
    memory = f"{warm_bytes / 1e6:.0f} to {final_bytes / 1e6:.0f} ({growth:+.1%})"
    print(f"| {model.name} | {name} | {' | '.join(f'{figure:.0f}' for figure in figures)} | {memory} |", flush=True)
    has_faults = outcomes["hung"] > 0 or outcomes["wrong"] > 0
    return not has_faults and leaked_pages == 0 and growth < MAX_MEMORY_GROWTH


def expected_replies(model: Model, valid: list[Case], invalid: list[Case]) -> ExpectedReplies:
    """Return the reply that each request gets when it runs alone, without prefix caching or speculative decoding."""
    options = {key: value for key, value in model.options.items() if key != "speculative_draft_model"}
    service = driving.load(model.folder, **options | (NO_SHORTCUTS if model.task == "text" else {}))
    expected = {}
    for cases, status in [(valid, 200), (invalid, 400)]:
        for case in cases:
            chunks = driving.chunks_for(service, case.body)
            if chunks[0].status != status:
                sys.exit(f"This model cannot be soaked with {json.loads(case.body)}: {chunks[0].data}")
            expected[case.body] = (
                status,
                normalize_reply(status, "".join(chunk.data for chunk in chunks), case.is_exact),
            )
    return expected


def soak_servers(model: Model, servers: list[str], requests: int, concurrency: int) -> list[bool]:
    rng = random.Random(0)
    valid, invalid, abandoned = build_cases(rng, model.task, size=max(requests // 16, 20))
    kinds = rng.choices([valid, invalid, abandoned], weights=[8, 1, 1], k=requests)
    cases = [rng.choice(kind) for kind in kinds]
    expected = expected_replies(model, valid, invalid)
    return [soak(name, model, cases, expected, concurrency) for name in servers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="one that generates text")
    parser.add_argument("-o", "--option", action="append", default=[], metavar="KEY=VALUE", help="for MODEL")
    parser.add_argument("--only", help="the name of one of the small models")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--server", choices=list(HOSTS), action="append")
    arguments = parser.parse_args()
    options = SMALL_CACHE | dict(option.split("=", 1) for option in arguments.option)

    columns = "Right | Rightly refused | Abandoned | Hung | Wrong | Leaked pages | Draft tokens accepted | Seconds"
    print(f"| Model | Server | {columns} | Memory, MB |")
    print("|---" * 11 + "|", flush=True)
    passed = []
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model:
            models = [Model(Path(arguments.model).name, "text", arguments.model, options)]
        else:
            models = [model for model in write_small_models(Path(folder)) if arguments.only in (None, model.name)]
        for model in models:
            passed += soak_servers(model, arguments.server or list(HOSTS), arguments.requests, arguments.concurrency)
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
