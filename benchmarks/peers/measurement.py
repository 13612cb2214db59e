"""Measure every contender on one model.

The contenders take turns, because on a noisy machine only runs that are close in time can be compared.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoConfig

from benchmarks.peers.contenders import CONTENDERS, Run, Setup
from benchmarks.peers.processes import wait_until_idle
from benchmarks.peers.processor import processor_name
from benchmarks.peers.prompts import workloads_of_words
from benchmarks.peers.results import ROOFLINE, ROOFLINE_INT8, STOCK_HANDLER, TRANSFORMERS, Results, Round
from benchmarks.peers.roofline import Shape, bound, measure_peaks
from handlers.bench.workloads import Job, Workload, WorkloadSizes
from utilities.checkpoint.files import locate
from utilities.settings import Settings

logger = logging.getLogger(__name__)

FIRST_ROUND_ONLY = (TRANSFORMERS, STOCK_HANDLER)  # together they take as long as all the others
WARM_UP_TOKENS = 8


def measure(model: str, rounds: Mapping[str, int], sizes: WorkloadSizes, threads: int, file: Path) -> None:
    """Run each workload for its number of `rounds`, and save the results to `file` after every round."""
    checkpoint = locate(Settings(model_id=model)).resolve()
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    workloads = workloads_of_words(tokenizer, sizes)
    context = max(workload.context for workload in workloads) + 1
    setup = Setup(checkpoint, tokenizer, threads, in_flight=sizes.in_flight, context=context)
    results = Results(model, f"{threads} threads of {processor_name()}")
    with ExitStack() as stack:
        runs = _start_contenders(setup, workloads[0].jobs[0], stack, results)
        for number in range(max(rounds.values())):
            for workload in workloads:
                if number >= rounds[workload.name]:
                    continue
                logger.info("%s: %s, round %d of %d", results.name, workload.name, number + 1, rounds[workload.name])
                turns = [name for name in runs if number == 0 or name not in FIRST_ROUND_ONLY]
                if number % 2 == 1:
                    turns.reverse()  # Alternate the order, so that a drift in the machine's speed favours nobody.
                rates = _take_turns(workload, runs, turns, results)
                rates |= _measure_rooflines(workload, setup, results)
                results.rounds.setdefault(workload.name, []).append(rates)
                results.save(file)


def _start_contenders(setup: Setup, sample: Job, stack: ExitStack, results: Results) -> dict[str, Run]:
    """Start and warm up every contender, and return those that work. `stack` stops them when it closes."""
    runs = {}
    for name, start in CONTENDERS.items():
        logger.info("Starting %s ...", name)
        with _record_failure(name, results):
            run = stack.enter_context(start(setup))
            for in_flight in (setup.in_flight, 1):
                run([Job(sample.prompt[:WARM_UP_TOKENS], WARM_UP_TOKENS)] * in_flight, in_flight)
            runs[name] = run
    return runs


def _take_turns(workload: Workload, runs: Mapping[str, Run], turns: Sequence[str], results: Results) -> Round:
    """Run the workload once on each contender in `turns`, and return their rates."""
    rates = {}
    for name in turns:
        wait_until_idle()
        with _record_failure(name, results):
            rates[name] = workload.rate(runs[name](workload.jobs, workload.in_flight))
            logger.info("  %-34s%7.1f tokens/s", name, rates[name])
    return rates


def _measure_rooflines(workload: Workload, setup: Setup, results: Results) -> Round:
    """Return the workload's 16-bit and int8 rooflines.

    They are measured in every round, because a shared machine's bandwidth varies.
    """
    wait_until_idle()
    with _record_failure(ROOFLINE, results):
        shape = Shape.of(AutoConfig.from_pretrained(setup.checkpoint))
        peaks = measure_peaks(setup.threads)
        results.peaks.append(peaks)
        return {
            ROOFLINE: bound(workload, shape, peaks, int8=False),
            ROOFLINE_INT8: bound(workload, shape, peaks, int8=True),
        }
    return {}


@contextmanager
def _record_failure(name: str, results: Results) -> Iterator[None]:
    """Record an exception as this contender's failure, so that the others can still be measured."""
    try:
        yield
    except Exception as error:
        logger.warning("%s failed: %s", name, error)
        results.failures[name] = (str(error).strip() or repr(error)).splitlines()[0]
