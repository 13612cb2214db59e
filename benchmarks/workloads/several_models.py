"""Measure the RAG example's package under DJL Serving: its memory, and a chat stream's rate while it embeds texts.

    python -m benchmarks.workloads.several_models [--chat MODEL] [--texts 2000] [--rounds 3] [--server embedded]

The memory is compared with that of two servers, one for the chat model and one for the embedder. They have no reranker.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.peers.processes import wait_until_idle
from benchmarks.soak.cases import WORDS
from handlers.bench.workloads import NO_SHORTCUTS
from handlers.hosts.model_directory import read_options
from tests.support import hosts
from tests.support.tools import ROOT

EXAMPLE = read_options(ROOT / "examples/rag/serving.properties")
OTHER_MODELS = json.loads(EXAMPLE["models"])
NEW_TOKENS = 128
TEXTS_PER_REQUEST = 250
INDEXING_CLIENTS = 2  # so that the embedder always has work


class Stream(NamedTuple):
    rate: float  # tokens a second, from the first to the last
    longest_gap: float
    logprobs: list[float]


def stream_chat(server: hosts.Server) -> Stream:
    body = {"model": "chat", "messages": [{"role": "user", "content": "Tell me about the sea."}], "stream": True}
    body |= {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0, "logprobs": True}
    times, logprobs = [], []
    with server.client.stream("POST", "/invocations", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and (reported := json.loads(line[6:])["choices"][0].get("logprobs")):
                times.append(time.perf_counter())
                logprobs += [token["logprob"] for token in reported["content"]]
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return Stream((len(logprobs) - 1) / sum(gaps), max(gaps), logprobs)


def index(server: hosts.Server, texts: list[str]) -> float:
    """Embed the texts, and return how many that was a second."""

    def embed(start: int) -> None:
        server.ask(
            {"model": "embedder", "input": texts[start : start + TEXTS_PER_REQUEST], "encoding_format": "base64"}
        )

    started = time.perf_counter()
    with ThreadPoolExecutor(INDEXING_CLIENTS) as clients:
        list(clients.map(embed, range(0, len(texts), TEXTS_PER_REQUEST)))
    return len(texts) / (time.perf_counter() - started)


def chat_while_indexing(server: hosts.Server, texts: list[str]) -> tuple[list[Stream], float]:
    """Return the streams that ran wholly beside the indexing, and that one's rate."""
    streams = []
    with ThreadPoolExecutor(1) as pool:
        indexing = pool.submit(index, server, texts)
        while not indexing.done():
            streams.append(stream_chat(server))
    if len(streams) < 2:
        raise SystemExit("The indexing ended before a stream did. Raise --texts")
    return streams[:-1], indexing.result()


def memory_of(*servers: hosts.Server) -> int:
    """Return the bytes that the servers' processes hold, counting a page that several share once."""
    launchers = [psutil.Process(server.process.pid) for server in servers]
    processes = [process for launcher in launchers for process in (launcher, *launcher.children(recursive=True))]
    return sum(process.memory_full_info().pss for process in processes)


def measure_one_server(server: hosts.Server, texts: list[str], rounds: int) -> None:
    server.ask({"model": "reranker", "query": texts[0], "documents": texts[:20]})
    stream_chat(server)
    shares = []
    for _ in range(rounds):
        wait_until_idle()
        alone = [stream_chat(server) for _ in range(3)]
        texts_alone = index(server, texts)
        beside, texts_beside = chat_while_indexing(server, texts)
        if any(stream.logprobs != alone[0].logprobs for stream in alone + beside):
            raise SystemExit("A stream's log-probabilities changed")
        rate_alone, rate_beside = (statistics.median(stream.rate for stream in each) for each in (alone, beside))
        shares.append(rate_beside / rate_alone)
        print(
            f"Tokens a second: {rate_alone:.0f} alone, {rate_beside:.0f} while indexing, with gaps of up to "
            f"{max(stream.longest_gap for stream in beside):.2f} s. "
            f"Texts a second: {texts_alone:.0f} alone, {texts_beside:.0f} beside the stream"
        )
    print(f"The stream keeps {statistics.median(shares):.0%} of its rate, and all its log-probabilities")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chat", default=EXAMPLE["model_id"])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--server", choices=["serving", "embedded"], default="serving")
    arguments = parser.parse_args()
    draw = random.Random(0)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(20, 160))) for _ in range(arguments.texts)]

    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "package")
        options = [f"-omodels={EXAMPLE['models']}", "-oserved_model_name=chat"]
        subprocess.run([*hosts.DJL_LLM, "package", arguments.chat, package, *options], check=True)
        with hosts.start(arguments.server, package, **NO_SHORTCUTS) as server:
            measure_one_server(server, texts, arguments.rounds)
            together = memory_of(server)
    with (
        hosts.start(arguments.server, arguments.chat, **NO_SHORTCUTS) as chat,
        hosts.start(arguments.server, OTHER_MODELS["embedder"]) as embedder,
    ):
        stream_chat(chat)
        index(embedder, texts)
        apart = memory_of(chat, embedder)
    print(f"Memory: {together / 1e6:.0f} MB, and {apart / 1e6:.0f} MB for two servers. Ratio: {together / apart:.2f}")


if __name__ == "__main__":
    main()
