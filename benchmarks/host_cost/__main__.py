"""Measure what a step costs in Python, with a model that costs nothing, beside another checkout of this project.

    python -m benchmarks.host_cost [--baseline CHECKOUT] [--rounds 5] [SCENARIO ...]

Each checkout runs its own worker.py in a process, and they take turns. The streams are read here, on the same cores.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import truediv
from pathlib import Path
from statistics import median

from benchmarks.support.shapes import llama_config, write_checkpoint

ROOT = Path(__file__).parents[2]
MODEL = llama_config(hidden=32, mlp=64, layers=1, heads=2, kv_heads=1, vocabulary=1024)
SCENARIOS = {
    "greedy": "steps per second, of 256 sequences on a null model",
    "penalty": "the same, with a repetition penalty",
    "streamed": "the same, greedy, streamed through the embedded server",
    "busy": "percent of the time that a device of 10 ms a step is busy, with 64 streams",
    "busy-256": "the same, at 20 ms a step, with 256 streams",
    "sampled": "tokens per second from handlers.LLM, for 256 sampled sequences on a model of one layer",
}
STREAMS = {"streamed": (256, 0), "busy": (64, 0.01), "busy-256": (256, 0.02)}  # how many, and a step's seconds
STREAM_TOKENS = 300


class Worker:
    """Runs one checkout's side of each scenario."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def measure(self, scenario: str) -> float:
        if scenario not in STREAMS:
            return self._ask(scenario)
        streams, step_seconds = STREAMS[scenario]
        port = int(self._ask(f"serve {step_seconds}"))
        started = time.perf_counter()
        asyncio.run(read_streams(port, streams))
        if scenario == "streamed":  # timed here, so that steps which the server has yet to send do not count
            return STREAM_TOKENS / (time.perf_counter() - started)
        return self._ask(f"report {step_seconds} {streams}")

    def _ask(self, command: str) -> float:
        print(command, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


@contextmanager
def start_worker(checkout: Path, model: str) -> Iterator[Worker]:
    command = [sys.executable, str(checkout / "benchmarks/host_cost/worker.py"), model]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        yield Worker(process)


async def read_streams(port: int, count: int) -> None:
    """Read this many streams of OpenAI's completions to their end. They are not parsed, to leave the cores free."""
    options = {"max_tokens": STREAM_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps({"prompt": list(range(1000)), **options})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body)}"

    async def read_stream() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        reply = await reader.read()
        writer.close()
        if reply.count(b"data: ") != STREAM_TOKENS + 1:
            raise RuntimeError(f"A stream lacks some of its tokens: {reply[-300:]!r}")

    await asyncio.gather(*(read_stream() for _ in range(count)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS), help=", ".join(SCENARIOS))
    parser.add_argument("--baseline", type=Path, help="a checkout to compare with, such as a git worktree of a release")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as model:
        write_checkpoint(Path(model), MODEL)
        for scenario in arguments.scenarios:
            with ExitStack() as stack:
                checkouts = filter(None, [ROOT, arguments.baseline])
                workers = [stack.enter_context(start_worker(checkout, model)) for checkout in checkouts]
                _warm_up, *rounds = [[each.measure(scenario) for each in workers] for _ in range(arguments.rounds + 1)]
            ours, *baseline = zip(*rounds, strict=True)
            line = f"{scenario:9}{median(ours):9.1f}"
            if baseline:
                ratios = list(map(truediv, ours, baseline[0]))
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                line += f", baseline {median(baseline[0]):.1f}: {median(ratios):.2f}x ({spread})"
            print(f"{line}  {SCENARIOS[scenario]}", flush=True)


if __name__ == "__main__":
    main()
