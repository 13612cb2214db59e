"""Run the scenarios of benchmarks/host_cost on this checkout, and print a figure for each command.

A later checkout runs this file as its baseline, so the commands must keep their meaning.
"""

from __future__ import annotations

import random
import socket
import sys
import threading
import time
from functools import cache
from typing import Any

import torch

from handlers import LLM
from handlers.hosts import embedded
from handlers.services.families import model_service_for
from utilities.types import Request, Sampling, Stopping

SEQUENCES = 256
CONTEXT_TOKENS = 1000
NEW_TOKENS = 100
OPTIONS = {
    "model_id": sys.argv[1],
    "load_format": "dummy",
    "attention_backend": "cpu",
    "max_model_len": 2048,
    "max_rolling_batch_size": SEQUENCES,
    "max_rolling_batch_prefill_tokens": 16384,
    "enable_prefix_caching": False,
    "speculative_tokens": 0,
}
LETTERS = slice(66, 92)  # their ids in the model's tokenizer


class NullModel:
    """Replaces a runner's forward pass with the same logits every time, and notes when each step is launched."""

    def __init__(self, runner: Any, vocab_size: int) -> None:
        self.launches: list[tuple[float, int]] = []  # each step's time, and its number of tokens
        runner.forward = self.forward
        self._logits = torch.randn(SEQUENCES, vocab_size, generator=torch.Generator().manual_seed(0))
        self._logits[:, LETTERS] += 100  # so that every token is a record of a stream

    def forward(self, batch: Any) -> torch.Tensor:
        self.launches.append((time.perf_counter(), len(batch.token_ids)))
        return self._logits[: len(batch.sampled_rows)]

    def take_rate(self, sequences: int) -> float:
        """Return the steps per second while all of the sequences were decoding."""
        times = [launched for launched, tokens in self.launches if tokens == sequences]
        count = sum(times[0] < launched <= times[-1] for launched, _ in self.launches)
        self.launches.clear()
        return count / (times[-1] - times[0])


class StandInDevice:
    """Wraps a runner, so that its steps wait in line for a fixed time each, as they do on a GPU."""

    def __init__(self, runner: Any, step_seconds: float) -> None:
        self._runner = runner
        self._step_seconds = step_seconds
        self._free_at = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def launch(self, *arguments: Any) -> Any:
        result = self._runner.launch(*arguments)
        self._free_at = max(self._free_at, time.perf_counter()) + self._step_seconds
        return result

    def sample(self, *arguments: Any) -> Any:
        sampler, done_at = self._runner.sample(*arguments), self._free_at
        collect = sampler.collect

        def collect_when_done() -> Any:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return collect()

        sampler.collect = collect_when_done
        return sampler


@cache
def load(step_seconds: float) -> tuple[Any, NullModel]:
    """Load the null model, on a stand-in device unless its steps take no time."""
    options = OPTIONS | {"async_scheduling": step_seconds > 0, "num_threads": 1}
    service = model_service_for(options)
    service.initialize(options)
    model = NullModel(service.engine.runner, service.vocabulary.size)
    if step_seconds:
        service.engine.runner = StandInDevice(service.engine.runner, step_seconds)
    return service, model


@cache
def serve(step_seconds: float) -> int:
    """Start the embedded server, and return its port."""
    listener, is_ready = socket.create_server(("127.0.0.1", 0)), threading.Event()
    threading.Thread(target=embedded.run, args=(load(step_seconds)[0], listener, is_ready.set), daemon=True).start()
    is_ready.wait()
    port: int = listener.getsockname()[1]
    return port


def step_engine(sampling: Sampling) -> float:
    service, model = load(0.0)
    draw = random.Random(0)
    for _ in range(SEQUENCES):
        prompt = tuple(draw.choices(range(service.vocabulary.size), k=CONTEXT_TOKENS))
        service.engine.add(Request(prompt, Stopping(NEW_TOKENS), sampling))
    while not service.engine.idle:
        service.engine.step()
    return model.take_rate(SEQUENCES)


@cache
def load_llm() -> LLM:
    options = dict(OPTIONS)
    return LLM(str(options.pop("model_id")), **options)


def sample_in_process() -> float:
    prompts = [f"Prompt {number}" for number in range(SEQUENCES)]
    started = time.perf_counter()
    load_llm().generate(prompts, max_tokens=NEW_TOKENS, temperature=0.8, top_p=0.95, ignore_eos=True)
    return SEQUENCES * NEW_TOKENS / (time.perf_counter() - started)


def run(command: list[str]) -> float:
    match command:
        case ["greedy"]:
            return step_engine(Sampling())
        case ["penalty"]:
            return step_engine(Sampling(repetition_penalty=1.1))
        case ["sampled"]:
            return sample_in_process()
        case ["serve", step_seconds]:
            return serve(float(step_seconds))
        case ["report", step_seconds, streams]:
            return 100 * float(step_seconds) * load(float(step_seconds))[1].take_rate(int(streams))
    raise ValueError(f"Unknown command: {command}")


if __name__ == "__main__":
    for line in sys.stdin:
        print(run(line.split()), flush=True)
