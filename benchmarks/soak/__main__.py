"""Send mixed requests at high concurrency, and fail if any hangs, gets a wrong reply or leaks memory.

A fifth of the requests are invalid or are abandoned by their client. With no MODEL it soaks one server with five small
random models: a mixture of experts in int4 with a draft model, a hybrid, a vision model, an embedder and a reranker.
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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.cases import NOT_JSON, Case, Reply, Task, build_cases
from handlers.bench.workloads import NO_SHORTCUTS
from tests.support import checkpoints, driving, hosts, hybrids, images

HOSTS = {"DJL Serving": "serving", "embedded": "embedded"}
# The cache is so small that prefixes are evicted and sequences are preempted all the time.
SMALL_CACHE = {"max_model_len": 1024, "kv_cache_tokens": 2048}
SMALL_STORE = {"stored_responses_mb": 2}  # and so are stored responses, though not before their next turn
TEXT_WEIGHT = 3  # a model for text gets this many times the requests of another
TIMEOUT_SECONDS = 120
WARM_UP_SHARE = 0.2
QUIET_SHARE = 0.1  # these last requests are sent two at a time, since speculative decoding needs a small batch
MAX_MEMORY_GROWTH = 0.05
OUTCOMES = ("right", "refused", "abandoned", "hung", "wrong")

ExpectedReplies = dict[Case, list[Reply]]


class Model(NamedTuple):
    name: str
    task: Task
    folder: str
    options: dict[str, object]


def write_small_models(folder: Path) -> list[Model]:
    """Write the default models. The draft is the same checkpoint, which in int8 often guesses what int4 says."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    experts = str(checkpoints.write_model(folder / "experts", checkpoints.LLAMA_DESCENDANTS["mixtral"] | sizes))
    hybrid = str(hybrids.write_hybrid(folder / "hybrid", hybrids.QWEN3_5))
    vision = str(images.save_vision_model(folder / "vision"))
    return [
        Model("experts", "text", experts, SMALL_CACHE | {"quantize": "int4", "speculative_draft_model": experts}),
        Model("hybrid", "text", hybrid, SMALL_CACHE),
        Model("vision", "images", vision, {"max_model_len": 256, "kv_cache_tokens": 1024}),
        Model("embedder", "embedding", str(checkpoints.write_encoder(folder / "embedder")), {"task": "text-embedding"}),
        Model("reranker", "reranking", str(checkpoints.write_reranker(folder / "reranker")), {}),
    ]


@contextmanager
def request(server: hosts.Server, body: bytes, is_whole: bool = True) -> Iterator[HTTPConnection]:
    """Send a body, or all but its last byte, on a connection of its own."""
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)) as connection:
        headers = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        connection.request("POST", "/invocations", body if is_whole else body[:-1], headers)
        yield connection


def post(server: hosts.Server, body: bytes) -> tuple[int, str]:
    with request(server, body) as connection, connection.getresponse() as response:
        return response.status, response.read().decode()


def send(server: hosts.Server, expected: ExpectedReplies, case: Case) -> str:
    """Send one case, and return which of OUTCOMES it had."""
    try:
        if case.disconnect:
            with request(server, case.body, is_whole=case.disconnect != "during body") as connection:
                if case.disconnect == "during reply":
                    with connection.getresponse() as response:
                        response.readline()
            return "abandoned"
        got = case.replies(partial(post, server))
    except TimeoutError:
        return "hung"
    except (OSError, HTTPException, ValueError) as error:
        got = [(0, repr(error))]
    if got != expected.get(case):
        print(f"Wrong: {case.body[:200]!r} got {got!r:.400}", file=sys.stderr)
        return "wrong"
    return "right" if got[0][0] == 200 else "refused"


def resident_bytes(server: hosts.Server) -> int:
    """Return the resident memory of the server's processes, which under DJL include the JVM and the worker."""
    launcher = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in [launcher, *launcher.children(recursive=True)])


def read_metric(port: int, name: str) -> float:
    """Return a metric's sum over the models."""
    families = text_string_to_metric_families(httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text)
    values = [sample.value for family in families for sample in family.samples if sample.name == f"djl_llm_{name}"]
    if not values:
        sys.exit(f"The server has no metric {name}")
    return sum(values)


def pages_in_use(port: int) -> float:
    """Return the number of KV pages still in use, once the abandoned requests have had time to end."""
    with suppress(AssertionError):
        hosts.wait_until(lambda: read_metric(port, "kv_pages_used") == 0, TIMEOUT_SECONDS)
    return read_metric(port, "kv_pages_used")


def soak(name: str, models: list[Model], cases: list[Case], expected: ExpectedReplies, concurrency: int) -> bool:
    """Send every case to a new server, print a row of the table, and return whether the server passed."""
    started = time.monotonic()
    outcomes: Counter[str] = Counter()
    warm, quiet = int(len(cases) * WARM_UP_SHARE), int(len(cases) * (1 - QUIET_SHARE))
    main_model, *others = models
    metrics_port = hosts.free_port()
    options = main_model.options | SMALL_STORE | {"served_model_name": main_model.name, "metrics_port": metrics_port}
    entries = {model.name: {"model_id": model.folder, **model.options} for model in others}
    with hosts.start(HOSTS[name], main_model.folder, models=json.dumps(entries), **options) as server:

        def send_all(part: list[Case], clients: int) -> None:
            with ThreadPoolExecutor(clients) as pool:
                outcomes.update(pool.map(partial(send, server, expected), part))

        send_all(cases[:warm], concurrency)
        warm_bytes = resident_bytes(server)
        send_all(cases[warm:quiet], concurrency)
        send_all(cases[quiet:], 2)
        leaked_pages = pages_in_use(metrics_port)
        final_bytes = resident_bytes(server)
        guessed = read_metric(metrics_port, "accepted_draft_tokens_total")

    growth = final_bytes / warm_bytes - 1
    figures = [*(outcomes[outcome] for outcome in OUTCOMES), leaked_pages, guessed, time.monotonic() - started]
    memory = f"{warm_bytes / 1e6:.0f} to {final_bytes / 1e6:.0f} ({growth:+.1%})"
    print(f"| {name} | {' | '.join(f'{figure:.0f}' for figure in figures)} | {memory} |", flush=True)
    has_faults = outcomes["hung"] > 0 or outcomes["wrong"] > 0
    return not has_faults and leaked_pages == 0 and growth < MAX_MEMORY_GROWTH


def expected_replies(model: Model, valid: list[Case], invalid: list[Case]) -> ExpectedReplies:
    """Return the replies that each case gets from its model alone, without prefix caching or speculative decoding."""
    options = {key: value for key, value in model.options.items() if key != "speculative_draft_model"}
    options |= NO_SHORTCUTS if model.task in ("text", "images") else {}
    with closing(driving.load(model.folder, served_model_name=model.name, **options)) as service:

        def post_alone(body: bytes) -> tuple[int, str]:
            chunks = driving.chunks_for(service, body)
            return chunks[0].status, "".join(chunk.data for chunk in chunks)

        expected = {case: case.replies(post_alone) for case in valid + invalid}
    for cases, statuses in [(valid, [200]), (invalid, [400, 404])]:
        for case in cases:
            if any(status not in statuses for status, _ in expected[case]):
                sys.exit(f"{model.name} cannot be soaked with {case.body[:200]!r}: {expected[case]!r:.400}")
    return expected


def draw_cases(models: list[Model], requests: int) -> tuple[list[Case], ExpectedReplies]:
    """Return the cases in the order in which to send them, and their replies. A model for text gets the most."""
    rng = random.Random(0)
    weights = [TEXT_WEIGHT if model.task == "text" else 1 for model in models]
    kinds, expected = [], {}
    for model, weight in zip(models, weights, strict=True):
        size = max(requests * weight // sum(weights) // 16, 20)
        built = build_cases(rng, model.task, size)
        valid, invalid, abandoned = ([case.for_model(model.name) for case in kind] for kind in built)
        invalid += [Case(body) for body in NOT_JSON] if model is models[0] else []
        expected |= expected_replies(model, valid, invalid)
        kinds.append([valid] * 8 + [invalid, abandoned])
    return [rng.choice(rng.choice(of_model)) for of_model in rng.choices(kinds, weights, k=requests)], expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="one that generates text")
    parser.add_argument("-o", "--option", action="append", default=[], metavar="KEY=VALUE", help="for MODEL")
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--server", choices=list(HOSTS), action="append")
    arguments = parser.parse_args()
    options = SMALL_CACHE | dict(option.split("=", 1) for option in arguments.option)

    columns = "Right | Rightly refused | Abandoned | Hung | Wrong | Leaked pages | Draft tokens accepted | Seconds"
    print(f"| Server | {columns} | Memory, MB |")
    print("|---" * 10 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model:
            models = [Model(Path(arguments.model).name, "text", arguments.model, options)]
        else:
            models = write_small_models(Path(folder))
        cases, expected = draw_cases(models, arguments.requests)
        passed = [soak(name, models, cases, expected, arguments.concurrency) for name in arguments.server or HOSTS]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
