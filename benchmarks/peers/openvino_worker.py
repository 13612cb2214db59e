"""Run workloads on OpenVINO GenAI, in the peers' environment.

Its arguments are the weights' folder and the pipeline's properties as JSON. Each line of stdin is a workload as JSON,
and each line of stdout is its timing.
"""

from __future__ import annotations

import json
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from itertools import count

import numpy as np
import openvino
import openvino_genai as genai

from handlers.bench.workloads import Job, Timing

_request_ids = count()


def load(weights: str, properties: dict[str, object]) -> genai.ContinuousBatchingPipeline:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1  # In GB. Without a fixed size, the cache would grow during a measurement.
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = 512
    return genai.ContinuousBatchingPipeline(weights, scheduler, "CPU", properties)


def run(pipeline: genai.ContinuousBatchingPipeline, jobs: Sequence[Job], in_flight: int) -> Timing:
    """Time these jobs, starting the next one whenever fewer than `in_flight` are running."""
    waiting = deque(jobs)
    running: list[genai.GenerationHandle] = []
    new_tokens = 0
    first_token = 0.0
    started = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < in_flight:
            running.append(_add_request(pipeline, waiting.popleft()))
        pipeline.step()
        for handle in running:
            while handle.can_read():
                new_tokens += sum(len(output.generated_ids) for output in handle.read().values())
        if new_tokens and not first_token:
            first_token = time.perf_counter() - started
        running = [handle for handle in running if handle.get_status() == genai.GenerationStatus.RUNNING]
    wanted = sum(job.new_tokens for job in jobs)
    if new_tokens != wanted:
        raise RuntimeError(f"Asked for {wanted} tokens, it wrote {new_tokens}")
    return Timing(first_token, time.perf_counter() - started)


def _add_request(pipeline: genai.ContinuousBatchingPipeline, job: Job) -> genai.GenerationHandle:
    greedy = genai.GenerationConfig(max_new_tokens=job.new_tokens, ignore_eos=True)
    return pipeline.add_request(next(_request_ids), openvino.Tensor(np.array([job.prompt], np.int64)), greedy)


def main(weights: str, properties: str) -> None:
    pipeline = load(weights, json.loads(properties))
    for line in sys.stdin:
        jobs, in_flight = json.loads(line)
        timing = run(pipeline, [Job(**job) for job in jobs], in_flight)
        print(json.dumps(asdict(timing)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
