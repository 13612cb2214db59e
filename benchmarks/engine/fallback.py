"""Measure what share of our decoder's rates the same model reaches on the fallback, in interleaved rounds.

Run from the repository's root: python -m benchmarks.engine.fallback MODEL
"""

from __future__ import annotations

import argparse

from benchmarks.peers.batched.rates import MIN_CONTEXT, short_cases
from benchmarks.peers.batched.table import Table, in_turn
from handlers.bench.contenders import time_jobs
from handlers.bench.workloads import NO_SHORTCUTS, WARM_UP
from handlers.generic import GenericService
from handlers.services.families import generation_service_for
from utilities.settings import QUANTIZE_VALUES

DECODER, FALLBACK = "Our decoder", "The fallback"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that our decoder runs")
    parser.add_argument("--quantize", choices=QUANTIZE_VALUES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    properties = {"model_id": arguments.model, "max_model_len": str(MIN_CONTEXT), **NO_SHORTCUTS}
    if arguments.quantize:
        properties["quantize"] = arguments.quantize

    services = {DECODER: generation_service_for(properties), FALLBACK: GenericService()}
    for name, service in services.items():
        service.initialize(properties)
        time_jobs(service.engine, WARM_UP, in_flight=1)
        print(f"{name}: {service.backend.description}")

    table = Table("Tokens per second")
    for number in range(arguments.rounds):
        for case in short_cases(divisor=1):
            jobs = case.jobs(services[DECODER].vocabulary.size)
            rates = {
                name: case.rates(time_jobs(services[name].engine, jobs, len(jobs)))
                for name in in_turn(services, number)
            }
            for column, rate in rates[DECODER].items():
                table.add(DECODER, column, rate, "{:.1f}")
                table.add(FALLBACK, column, rates[FALLBACK][column], "{:.1f}")
                table.add("The fallback's share", column, rates[FALLBACK][column] / rate, "{:.0%}")
    print(table.markdown())


if __name__ == "__main__":
    main()
