"""Measure one model through the embedded server, which runs here. The clients run in other processes."""

from __future__ import annotations

import multiprocessing
import socket
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from benchmarks.gpu.clients import Load, Reply, run_streams
from benchmarks.gpu.device import BACKEND, DTYPE, BusyClock, measure_bandwidth
from benchmarks.support.shapes import write_checkpoint
from handlers.bench.contenders import EngineContender
from handlers.bench.serving import Latency
from handlers.hosts import embedded
from handlers.services.families import generation_service_for
from handlers.services.generation import TextGenerationService

STREAMS = (1, 16, 64, 256)
TINY_STREAMS = (1, 2)
STREAMS_PER_PROCESS = 64
SECONDS_PER_LEVEL = 30


def measure_server(config: dict, options: dict, is_tiny: bool) -> None:
    """Print the rate, the latencies and the device's busy share at each number of streams."""
    bandwidth = measure_bandwidth()
    levels = TINY_STREAMS if is_tiny else STREAMS
    service = load(config, options | {"max_rolling_batch_size": max(levels)})
    model, clock = EngineContender(service), BusyClock(service.engine.runner)
    print(f"  {model.description}, {service.engine.capacity.pages} pages, {bandwidth / 1e9:.0f} GB/s", flush=True)
    sizes = ((2, 4), (2, 3), 0) if is_tiny else ((32, 512), (64, 256), SECONDS_PER_LEVEL)
    client_load = Load(start_server(service), model.vocab_size, *sizes)

    processes = max(max(levels) // STREAMS_PER_PROCESS, 1)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(run_streams, client_load._replace(seconds=0)), [1] * processes))  # a warm-up
        for count in levels:
            shares = [min(STREAMS_PER_PROCESS, count - first) for first in range(0, count, STREAMS_PER_PROCESS)]
            streams = list(chain.from_iterable(pool.map(partial(run_streams, client_load), shares)))
            report(streams, clock, tokens_per_second_at_bandwidth=bandwidth / model.bytes_per_token)
    print(f"  Preemptions: {service.engine.scheduler.preemptions}")


def load(config: dict, options: dict) -> TextGenerationService:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, DTYPE)
        properties = {"model_id": folder, "load_format": "dummy", "attention_backend": BACKEND, **options}
        service = generation_service_for(properties)
        service.initialize(properties)
    return service


def start_server(service: TextGenerationService) -> int:
    listener, is_ready = socket.create_server(("127.0.0.1", 0)), threading.Event()
    threading.Thread(target=embedded.run, args=(service, listener, is_ready.set), daemon=True).start()
    is_ready.wait()
    port: int = listener.getsockname()[1]
    return port


def report(streams: list[list[Reply]], clock: BusyClock, tokens_per_second_at_bandwidth: float) -> None:
    """Print one level's line. Its rates count from the first request until the first stream has no more to send."""
    replies = list(chain.from_iterable(streams))
    start, end = min(reply.sent for reply in replies), min(stream[-1].arrivals[-1] for stream in streams)
    rate = sum(arrival <= end for reply in replies for arrival in reply.arrivals) / (end - start)
    first = Latency.of([reply.arrivals[0] - reply.sent for reply in replies])
    gap = Latency.of([later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)])
    line = (
        f"  {len(streams):3} streams: {rate:8.1f} tokens/s, first token {first.median:.0f} ms (p99 {first.p99:.0f}), "
        f"between tokens {gap.median:.1f} ms (p99 {gap.p99:.1f}), busy {clock.busy_share(start, end):.0%}"
    )
    if len(streams) == 1:
        line += f", {rate / tokens_per_second_at_bandwidth:.0%} of the bandwidth"
    print(line, flush=True)
