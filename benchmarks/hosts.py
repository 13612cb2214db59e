"""What each host costs: the benchmark's workloads over HTTP, interleaved with the same engine in this process.

Run from the repository's root: python -m benchmarks.hosts MODEL
"""

from __future__ import annotations

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median

from handlers.bench.contenders import Ours
from handlers.bench.workloads import Job, Timing, workloads
from tests.support import hosts

ROUNDS = 5
ONE_TOKEN = " the"


def over_http(server: hosts.Server, jobs: list[Job], in_flight: int) -> Timing:
    """Every reply is streamed, which costs the host the most."""
    started = time.perf_counter()

    def first_token_time(job: Job) -> float:
        prompt = ONE_TOKEN * len(job.prompt)
        with server.open_stream(prompt, max_new_tokens=job.new_tokens, ignore_eos_token=True) as response:
            arrivals = [time.perf_counter() for _ in response.raise_for_status().iter_lines()]
        if len(arrivals) != job.new_tokens:
            raise RuntimeError(f"Expected {job.new_tokens} records, got {len(arrivals)}")
        return arrivals[0] - started

    with ThreadPoolExecutor(in_flight) as pool:
        return Timing(min(pool.map(first_token_time, jobs)), time.perf_counter() - started)


def main(model: str) -> None:
    ours = Ours.load({"model_id": model})
    deployments = [("embedded", "async")]
    deployments += [("serving", "async"), ("serving", "rolling")] if shutil.which("djl-serving") else []
    with ExitStack() as stack:
        runs = {"in process": ours.run}
        for host, mode in deployments:
            runs[f"{host}, {mode}"] = partial(over_http, stack.enter_context(hosts.start(host, model, mode)))
        for workload in workloads(ours.vocab_size):
            rounds = [
                {name: workload.rate(run(workload.jobs, workload.in_flight)) for name, run in runs.items()}
                for _ in range(ROUNDS)
            ]
            for name in runs:
                rate = median(rates[name] for rates in rounds)
                share = median(rates[name] / rates["in process"] for rates in rounds)
                print(f"{workload.name:11}{name:18}{rate:8.1f} tokens/s{share:6.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
