"""Compare the texts embedded per second through our server with ONNX Runtime and OpenVINO in process.

    python -m benchmarks.peers.embeddings [--model MODEL --texts 512] [--rounds 3] [--option quantize=int8]

The texts have 20 to 160 words. Our server gets them as one request, and writes its reply as JSON numbers. The peers get
them in batches sorted by length. The model must pool by the mean.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from benchmarks.peers import installation
from benchmarks.peers.processes import free_port, serving, stop_process_tree, wait_until_idle
from utilities.checkpoint.files import locate
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig
from utilities.settings import Settings
from utilities.system.machine import usable_cores

TEXTS_BY_MODEL = {"sentence-transformers/all-MiniLM-L6-v2": 512, "sentence-transformers/all-mpnet-base-v2": 128}
PEERS = ("ONNX Runtime", "OpenVINO")
BATCHES = 32  # that a peer cuts the texts into, so that it pads little however many they are
WORKER = ("-m", "benchmarks.peers.encoder_worker")

Contender: TypeAlias = Callable[[list[str]], tuple[float, list[list[float]]]]  # the seconds, and the vectors


def passages(count: int) -> list[str]:
    """Return runs of 20 to 160 words from the manual."""
    manual = " ".join(file.read_text() for file in sorted((installation.ROOT / "docs").glob("*.md")))
    words = [word for word in manual.split() if re.fullmatch("[A-Za-z]+[.,]?", word)]
    draw = random.Random(0)
    starts = (draw.randrange(len(words) - 160) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(20, 160)]) for start in starts]


@contextmanager
def our_server(checkpoint: Path, options: list[str]) -> Iterator[Contender]:
    port = free_port()
    command = [sys.executable, "-m", "handlers.cli", "serve", checkpoint, "--server", "embedded", "--port", port]
    with serving([*command, *(f"--option={option}" for option in options)], port, "/ping") as url:

        def embed(texts: list[str]) -> tuple[float, list[list[float]]]:
            started = time.perf_counter()
            body, headers = json.dumps({"input": texts}).encode(), {"Content-Type": "application/json"}
            with urllib.request.urlopen(urllib.request.Request(f"{url}/v1/embeddings", body, headers)) as reply:
                vectors = [entry["embedding"] for entry in json.load(reply)["data"]]
            return time.perf_counter() - started, vectors

        yield embed


@contextmanager
def peer(engine: str, checkpoint: Path) -> Iterator[Contender]:
    python, max_length = installation.python(), SentenceTransformersConfig.read(checkpoint).max_length
    weights = installation.cached(
        checkpoint,
        f"{engine} encoder",
        lambda out: installation.run(python, *WORKER, "export", engine, checkpoint, out),
    )
    process = subprocess.Popen(
        [python, *WORKER, "serve", engine, checkpoint, weights, str(usable_cores())],
        env=installation.offline_environment(),
        cwd=installation.ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )

    def embed(texts: list[str]) -> tuple[float, list[list[float]]]:
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write(json.dumps([texts, max(len(texts) // BATCHES, 1), max_length]).encode() + b"\n")
        process.stdin.flush()
        seconds, vectors = json.loads(process.stdout.readline())
        return seconds, vectors

    try:
        yield embed
    finally:
        stop_process_tree(process)


def compare(model: str, texts: list[str], rounds: int, options: list[str]) -> None:
    checkpoint = locate(Settings(model_id=model))
    with ExitStack() as stack:
        contenders = {engine: stack.enter_context(peer(engine, checkpoint)) for engine in PEERS}
        contenders["Ours"] = stack.enter_context(our_server(checkpoint, options))
        for embed in contenders.values():
            embed(texts[: len(texts) // 8])  # to warm up
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        vectors = {}
        for _ in range(rounds):
            for name, embed in contenders.items():
                wait_until_idle()
                seconds, vectors[name] = embed(texts)
                rates[name].append(len(texts) / seconds)
    ratios = [ours / max(theirs) for *theirs, ours in zip(*rates.values(), strict=True)]
    print(f"{model}, {len(texts)} texts")
    for name, own_rates in rates.items():
        cosine = np.multiply(vectors[name], vectors[PEERS[0]]).sum(1).min()
        print(f"  {name}: {statistics.median(own_rates):.1f} texts a second, least cosine with {PEERS[0]} {cosine:.6f}")
    print(f"  Ratio to the better peer: {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append")
    parser.add_argument("--texts", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--option", action="append", default=[], help="of our server, as NAME=VALUE")
    arguments = parser.parse_args()
    for model in arguments.model or TEXTS_BY_MODEL:
        count = arguments.texts or TEXTS_BY_MODEL.get(model, 128)
        compare(model, passages(count), arguments.rounds, arguments.option)


if __name__ == "__main__":
    main()
