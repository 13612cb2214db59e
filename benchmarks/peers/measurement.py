"""Take turns between all contenders on one model. On a noisy machine only neighbouring runs can be compared."""

from __future__ import annotations

import logging
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenizers import Tokenizer
from transformers import AutoConfig

from benchmarks.peers.contenders import CONTENDERS, Run, Setup
from benchmarks.peers.processes import wait_until_idle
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
    """`rounds` is by workload. `file` is written after each round."""
    checkpoint = locate(Settings(model_id=model)).resolve()
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    workloads = workloads_of_words(tokenizer, sizes)
    setup = Setup(checkpoint, tokenizer, threads, sizes.in_flight, max(each.context for each in workloads) + 1)
    results = Results(model, f"{threads} threads of {_processor()}")
    with ExitStack() as stack:
        runs = _start(setup, workloads[0].jobs[0], stack, results)
        for number in range(max(rounds.values())):
            for workload in (each for each in workloads if number < rounds[each.name]):
                logger.info("%s: %s, round %d of %d", results.name, workload.name, number + 1, rounds[workload.name])
                turns = [name for name in runs if number == 0 or name not in FIRST_ROUND_ONLY]
                # Back and forth, so that a drift in the machine's speed favours nobody.
                rates = _take_turns(workload, runs, turns[::-1] if number % 2 else turns, results)
                results.rounds.setdefault(workload.name, []).append(rates | _rooflines(workload, setup, results))
                results.save(file)


def _start(setup: Setup, sample: Job, stack: ExitStack, results: Results) -> dict[str, Run]:
    runs = {}
    for name, start in CONTENDERS.items():
        logger.info("Starting %s ...", name)
        with _noting_failure(name, results):
            run = stack.enter_context(start(setup))
            for in_flight in (setup.in_flight, 1):
                run([Job(sample.prompt[:WARM_UP_TOKENS], WARM_UP_TOKENS)] * in_flight, in_flight)
            runs[name] = run
    return runs


def _take_turns(workload: Workload, runs: Mapping[str, Run], turns: Sequence[str], results: Results) -> Round:
    rates = {}
    for name in turns:
        wait_until_idle()
        with _noting_failure(name, results):
            rates[name] = workload.rate(runs[name](workload.jobs, workload.in_flight))
            logger.info("  %-34s%7.1f tokens/s", name, rates[name])
    return rates


def _rooflines(workload: Workload, setup: Setup, results: Results) -> Round:
    """Measured in every round, since a shared machine's bandwidth comes and goes."""
    wait_until_idle()
    with _noting_failure(ROOFLINE, results):
        shape, peaks = Shape.of(AutoConfig.from_pretrained(setup.checkpoint)), measure_peaks(setup.threads)
        results.peaks.append(peaks)
        return {name: bound(workload, shape, peaks, int8=name == ROOFLINE_INT8) for name in (ROOFLINE, ROOFLINE_INT8)}
    return {}


@contextmanager
def _noting_failure(name: str, results: Results) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("%s failed: %s", name, error)
        results.failures[name] = (str(error).strip() or repr(error)).splitlines()[0]


def _processor() -> str:
    description = Path("/proc/cpuinfo")
    named = description.is_file() and re.search(r"model name\s*: (.+)", description.read_text())
    return named[1] if named else platform.machine()
