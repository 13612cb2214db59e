"""Load the models with random weights, and check that graphs and overlap leave their tokens as they are."""

from __future__ import annotations

import gc
import logging
import math
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from benchmarks.gpu.device import DTYPE, IS_CARD
from benchmarks.gpu.probes import verdict
from benchmarks.gpu.results import Line
from benchmarks.gpu.sizes import MODELS, Sizes
from benchmarks.support.shapes import GRANITE_MULTIPLIERS, REAL_SHAPES, TINY_SHAPES, write_checkpoint
from handlers.bench.workloads import NO_SHORTCUTS
from handlers.services.families import generation_service_for
from handlers.services.generation import TextGenerationService
from utilities.engine.engine import Engine
from utilities.kernels.gpu import graphs
from utilities.kernels.gpu.backend import TritonBackend
from utilities.types import Failed, Generated, Request, Stopping

CONTEXT = 8704  # a prompt of 8,192 tokens, and its reply
MAX_STREAMS = 256
# Of a greedy token's lead over the mean token, in log-probability. A wrong input or key takes away most of that lead.
ALLOWED_LOSS = 0.2


def config_of(name: str, is_tiny: bool, few_layers: bool = False) -> dict[str, Any]:
    """Return a model's config. With `few_layers` it has the same kernels, and one layer of each kind or two."""
    shape = MODELS[name].shape
    config = (TINY_SHAPES if is_tiny else REAL_SHAPES)[shape]
    if few_layers and not is_tiny:
        config = config | {key: 2 for key in ("n_layers", "num_hidden_layers") if key in config}
        config |= {key: TINY_SHAPES[shape][key] for key in ["layer_types"] if key in config}
        # With these, two layers would hardly change the embedding, and a fault in them would not show.
        config = {key: value for key, value in config.items() if key not in GRANITE_MULTIPLIERS}
    return config | {key: CONTEXT for key in ("max_seq_len", "max_position_embeddings") if key in config}


@contextmanager
def loaded(name: str, config: dict, is_tiny: bool, **options: Any) -> Iterator[tuple[TextGenerationService, Line]]:
    """Yield a service and the figures of its load. It raises where a server would warn and take a slower way."""
    options = {
        "load_format": "dummy",
        "quantize": MODELS[name].quantize,
        "attention_backend": "auto" if IS_CARD else "triton",
        "max_rolling_batch_size": Sizes(is_tiny).rows(MAX_STREAMS),
        "max_model_len": 64 if is_tiny else CONTEXT,
        "num_threads": torch.get_num_threads(),
        **NO_SHORTCUTS,
        **options,
    }
    log = BufferingHandler(capacity=1000)
    logging.getLogger("utilities").addHandler(log)
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), config, DTYPE)
            started, properties = time.monotonic(), options | {"model_id": folder}
            service = generation_service_for(properties)
            service.initialize(properties)
    finally:
        logging.getLogger("utilities").removeHandler(log)
    warnings = [record for record in log.buffer if record.levelno >= logging.WARNING]
    figures = {
        "load_seconds": time.monotonic() - started,
        "back_end": service.backend.description,
        "warnings": [record.getMessage() for record in warnings],
    }
    try:
        lost_triton = options["attention_backend"] != "torch" and not isinstance(service.backend, TritonBackend)
        if lost_triton or any(record.name == graphs.__name__ for record in warnings):
            raise RuntimeError(warnings[-1].getMessage() if lost_triton else " ".join(figures["warnings"]))
        yield service, figures
    finally:
        service.close()
        vars(service).clear()  # which frees its memory, though the caller still has it
        gc.collect()


def check_graphs_and_overlap(name: str, is_tiny: bool) -> Iterator[Line]:
    """Generate with graphs, and have eager steps and the torch back end score the same tokens.

    The tokens themselves may differ, since a graph's padding changes cuBLAS's rounding and random logits are close.
    The load is the first with an empty cache, and it leaves there the kernels that `serve` needs.
    """
    sizes, config = Sizes(is_tiny), config_of(name, is_tiny, few_layers=True)
    lengths = [30, 2] if is_tiny else [1, 2, 29, 30, 31, 32, 33, 64, 100, 500, 2500]
    prompts = [random_prompt(length, config["vocab_size"]) for length in lengths]
    # They end one by one, so that the batch passes through several graphs.
    limits = {prompt: Stopping(sizes.rows(8) + index) for index, prompt in enumerate(prompts)}
    small_cache = {"kv_cache_tokens": 256 if is_tiny else 4 * CONTEXT}

    replies = {}
    with loaded(name, config, is_tiny, **small_cache) as (service, figures):
        yield figures
        for way, overlaps in [("graphs", False), ("overlap", True)]:
            service.engine.capacity = replace(service.engine.capacity, overlaps=overlaps)
            requests = [Request(prompt, limit, logprobs=0) for prompt, limit in limits.items()]
            replies[way] = _generate(service.engine, requests)
    for reference, options in [("eager", {"enforce_eager": True}), ("torch", {"attention_backend": "torch"})]:
        with loaded(name, config, is_tiny, async_scheduling=False, **small_cache, **options) as (service, _):
            for way, events in replies.items():
                loss = _largest_loss(service.engine, events, config["vocab_size"])
                yield {"compared": f"{way} against {reference}", **verdict(loss, ALLOWED_LOSS)}


def random_prompt(length: int, vocabulary: int) -> tuple[int, ...]:
    return tuple(random.Random(length).choices(range(vocabulary), k=length))


def step(engine: Engine) -> list[Generated]:
    events = engine.step()
    for event in events:
        if isinstance(event, Failed):
            raise RuntimeError(f"A request failed: {event.error}")
    return events


def _generate(engine: Engine, requests: Sequence[Request]) -> list[list[Generated]]:
    events: dict[Request, list[Generated]] = {request: [] for request in requests}
    for request in events:
        engine.add(request)
    while not engine.idle:
        for event in step(engine):
            events[event.request].append(event)
    return list(events.values())


def _largest_loss(engine: Engine, replies: list[list[Generated]], vocabulary: int) -> float:
    """Return the largest difference between a token's log-probability and this engine's, over the mean lead."""
    texts = [reply[0].request.prompt + tuple(event.token.id for event in reply) for reply in replies]
    scored = _generate(engine, [Request(text, Stopping(1), scores_prompt=True) for text in texts])
    reported = [event.token.logprob for reply in replies for event in reply]
    expected = [
        token.logprob
        for reply, (score,) in zip(replies, scored, strict=True)
        for token in score.prompt_tokens[-len(reply) :]
    ]
    lead = fmean(reported) + math.log(vocabulary)
    return float((torch.tensor(reported) - torch.tensor(expected)).abs().max()) / abs(lead)
