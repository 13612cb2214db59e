"""Send each heavy request, at a tenth of its limit and at its limit, to a server that is streaming small replies.

The models are tiny, so that the server's own work shows. Each request gets a new server, under a memory cap. The run
fails if a small stream waits too long, if a request takes too much memory, or if its time grows faster than its size.
Run from the repository's root, on Linux: python -m benchmarks.neighbours
"""

from __future__ import annotations

import argparse
import json
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.neighbours.heavy_requests import CONTEXT, HEAVY_REQUESTS, LABELS, WIDE_EMBEDDING, Heavy, ModelKind
from benchmarks.support.shapes import llama_config, write_checkpoint
from tests.support import checkpoints, hosts, images
from utilities.text.chat.templates import CHATML

MAX_GAP_SECONDS = 0.5
MEMORY_PER_BODY_BYTE = 10
SPARE_MEMORY_BYTES = 200e6
MEMORY_CAP_BYTES = 2 << 30  # beyond what the idle server has
MAX_GROWTH = 15  # of the time, for ten times the job, with room for noise
NOISE_SECONDS = 0.1
TIMEOUT_SECONDS = 700
SMALL_STREAM = {"prompt": "z", "max_tokens": 100, "ignore_eos": True, "stream": True}
SMALL_INPUT = {"input": "z"}


class Measurement(NamedTuple):
    body_bytes: int
    status: int
    seconds: float
    longest_gap: float
    added_bytes: int

    @property
    def allowed_bytes(self) -> float:
        return MEMORY_PER_BODY_BYTE * self.body_bytes + SPARE_MEMORY_BYTES

    @property
    def is_harmless(self) -> bool:
        return self.status < 500 and self.longest_gap <= MAX_GAP_SECONDS and self.added_bytes <= self.allowed_bytes


def write_model(kind: ModelKind, folder: Path) -> dict[str, object]:
    """Write a tiny model, and return the options that serve it."""
    if kind == "classifier":
        checkpoints.write_classifier(folder, num_labels=LABELS, max_position_embeddings=512)
        return {"chat_template": CHATML.template}
    if "embedding" in kind:
        width = WIDE_EMBEDDING if kind == "wide embedding" else 32
        checkpoints.write_encoder(folder, hidden_size=width, max_position_embeddings=512)
        return {"task": "text-embedding"}
    if kind == "vision":
        images.save_vision_model(folder, max_position_embeddings=CONTEXT)
        return {}
    vocabulary = 1 << 16 if kind == "large vocabulary" else 320
    config = llama_config(hidden=32, mlp=64, layers=1, heads=2, kv_heads=1, vocabulary=vocabulary)
    write_checkpoint(folder, config | {"max_position_embeddings": CONTEXT, "eos_token_id": 0})
    return {"load_format": "dummy"}


def connect(server: hosts.Server) -> closing[HTTPConnection]:
    return closing(HTTPConnection(server.url.removeprefix("http://"), timeout=TIMEOUT_SECONDS))


def small_replies(server: hosts.Server, body: dict[str, object], done: threading.Event) -> Iterator[float]:
    """Send one small request after another until `done`, and yield the time at which each record arrives."""
    while not done.is_set():
        with connect(server) as connection:
            connection.request("POST", "/invocations", json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"A small request got a {response.status}: {response.read()!r}")
            for _ in response:
                yield time.monotonic()


def send_heavy(server: hosts.Server, heavy: Heavy, body: bytes) -> int:
    """Send a heavy request, wait until the server has finished with it, and return its status."""
    with connect(server) as connection:
        connection.request("POST", heavy.path, body, {"Content-Type": heavy.content_type})
        response = connection.getresponse()
        while heavy.is_read and response.read(1 << 16):
            pass
        while not heavy.is_read and hosts.metrics(server)["djl_llm_running_sequences"] > 1:
            time.sleep(0.2)
        return response.status


def peak_bytes(process: psutil.Process) -> int:
    """Return the most resident memory that a process has had, or 0 if it has ended."""
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    return 0


def measure(server: hosts.Server, heavy: Heavy, share: float, idle_bytes: int) -> Measurement:
    """Run one heavy request beside the small ones. Memory includes the processes that try grammars."""
    process = psutil.Process(server.process.pid)
    body = heavy.encode(share)
    small_body = SMALL_STREAM if heavy.model in ("text", "large vocabulary", "vision") else SMALL_INPUT
    done = threading.Event()
    children_bytes = 0
    with ThreadPoolExecutor(2) as pool:
        arrivals = pool.submit(list, small_replies(server, small_body, done))
        time.sleep(0.2)
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
        started = time.monotonic()
        status = pool.submit(send_heavy, server, heavy, body)
        while not status.done():
            children_bytes = max(children_bytes, sum(map(peak_bytes, process.children())))
            time.sleep(0.02)
        seconds = time.monotonic() - started
        time.sleep(0.3)  # freeing a large request may stall too
        done.set()
    longest_gap = max(later - earlier for earlier, later in pairwise(arrivals.result()))
    added_bytes = peak_bytes(process) + children_bytes - idle_bytes
    return Measurement(len(body), status.result(), seconds, longest_gap, added_bytes)


def run(heavy: Heavy) -> bool:
    """Measure a heavy request at both sizes, print its row, and return whether it passed."""
    with tempfile.TemporaryDirectory() as folder:
        options = write_model(heavy.model, Path(folder))
        with hosts.start("embedded", folder, num_threads=1, **options) as server:
            if heavy.model == "vision":  # a server's first image imports the processor and the tower
                server.ask({"messages": [images.user(images.noise())], "max_tokens": 1})
            process = psutil.Process(server.process.pid)
            idle = process.memory_info()
            process.rlimit(resource.RLIMIT_DATA, (idle.data + MEMORY_CAP_BYTES,) * 2)
            tenth, whole = (measure(server, heavy, share, idle.rss) for share in (0.1, 1))

    grows_in_proportion = whole.seconds <= MAX_GROWTH * max(tenth.seconds, NOISE_SECONDS)
    passed = tenth.is_harmless and whole.is_harmless and grows_in_proportion
    cells = [
        heavy.name,
        f"{whole.body_bytes / 1e6:.1f}",
        f"{tenth.status}, {whole.status}",
        f"{tenth.seconds:.2f}, {whole.seconds:.2f}",
        f"{tenth.longest_gap:.2f}, {whole.longest_gap:.2f}",
        f"{tenth.added_bytes / 1e6:.0f}, {whole.added_bytes / 1e6:.0f}",
        "yes" if passed else "NO",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the requests whose names contain one of these")
    names = parser.parse_args().names or [""]

    print("Each pair is for a tenth of the limit, and then for the limit.\n")
    print("| Request | Body, MB | Status | Seconds | Longest gap, s | Added memory, MB | Passed |")
    print("|---" * 7 + "|", flush=True)
    passed = [run(heavy) for heavy in HEAVY_REQUESTS if any(name in heavy.name for name in names)]
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
