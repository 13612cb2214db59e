"""Measure what prefix caching and speculative decoding gain, and what sampling costs.

Run from the repository's root: python -m benchmarks.engine.shortcuts MODEL
"""

from __future__ import annotations

import argparse
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from handlers import LLM
from handlers.bench.workloads import NO_SHORTCUTS, Workload, workloads

PASSAGE = (
    "The harbour was quiet that morning, and the fishing boats lay in rows along the old stone wall. A boy with a red "
    "bucket walked to the end of the pier, where his grandfather sat mending a net. Neither of them spoke. Far out, "
    "beyond the lighthouse, a bank of grey cloud was gathering, and the gulls had begun to move inland. By noon the "
    "wind had turned to the north, the market had closed its shutters, and every rope in the village had been checked "
    "twice. Only the ferry kept to its timetable, as it had done for forty years."
)
COPYING_PROMPT = f"Original:\n{PASSAGE}\n\nAn exact copy of the original:\nThe harbour"
WRITING_PROMPTS = [
    "Write a short story about a lighthouse keeper.",
    "Explain how a refrigerator works.",
    "What should I see on a weekend in Lisbon?",
]
SAMPLING_PARAMETERS = {"temperature": 0.8, "top_p": 0.9, "stop": "the very end", "seed": 0}
PREFIX_TOKENS = 2000
SUFFIX_TOKENS = 16
VOCAB_SIZE = 30_000

Run = Callable[[], object]


def time_run(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def compare(name: str, pairs: list[tuple[Run, Run]]) -> None:
    """Time each pair of runs in turn, and print the median times and the median speed-up.

    A pair does the same work twice: first without the feature that is being measured, then with it.
    """
    times = [(time_run(baseline), time_run(variant)) for baseline, variant in pairs]
    baseline_times, variant_times = zip(*times, strict=True)
    speedup = median(baseline / variant for baseline, variant in times)
    print(f"{name:42}{median(baseline_times):7.2f} s ->{median(variant_times):7.2f} s{speedup:7.2f}x", flush=True)


def complete(llm: LLM, prompt: tuple[int, ...], new_tokens: int, **parameters: object) -> None:
    llm.generate([list(prompt)], max_tokens=new_tokens, ignore_eos=True, **parameters)


def run_workload(llm: LLM, workload: Workload, **parameters: object) -> None:
    with ThreadPoolExecutor(workload.in_flight) as pool:
        list(pool.map(lambda job: complete(llm, job.prompt, job.new_tokens, **parameters), workload.jobs))


def measure_prefix_caching(plain: LLM, caching: LLM, rounds: int) -> None:
    """Time the first token of prompts that share a long, cached prefix and differ in a short suffix."""
    rng = random.Random(0)
    prefix = tuple(rng.choices(range(VOCAB_SIZE), k=PREFIX_TOKENS))
    prompts = [prefix + tuple(rng.choices(range(VOCAB_SIZE), k=SUFFIX_TOKENS)) for _ in range(rounds)]
    complete(caching, prefix, 1)
    pairs = [(partial(complete, plain, prompt, 1), partial(complete, caching, prompt, 1)) for prompt in prompts]
    compare(f"first token, {PREFIX_TOKENS} tokens cached", pairs)


def measure_speculation(plain: LLM, speculating: LLM, rounds: int) -> None:
    """Time speculative decoding at its best, copying a passage, and at its worst, writing freely."""

    def copy(llm: LLM) -> Run:
        return partial(llm.generate, COPYING_PROMPT, max_tokens=100, ignore_eos=True)

    def write(llm: LLM, prompt: str) -> Run:
        return partial(llm.chat, [{"role": "user", "content": prompt}], max_tokens=128)

    compare("speculation, copying", [(copy(plain), copy(speculating))] * 3 * rounds)
    pairs = [(write(plain, prompt), write(speculating, prompt)) for prompt in WRITING_PROMPTS]
    compare("speculation, writing", pairs * rounds)


def measure_sampling(plain: LLM, rounds: int) -> None:
    """Time sampling with a stop string against greedy decoding."""
    single, concurrent, _ = workloads(VOCAB_SIZE)
    for workload in (single, concurrent):
        greedy = partial(run_workload, plain, workload)
        sampled = partial(run_workload, plain, workload, **SAMPLING_PARAMETERS)
        compare(f"top-p and a stop string, {workload.name}", [(greedy, sampled)] * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    plain = LLM(arguments.model, **NO_SHORTCUTS)
    caching = LLM(arguments.model, speculative_tokens=0)
    speculating = LLM(arguments.model, enable_prefix_caching=False)

    measure_prefix_caching(plain, caching, arguments.rounds)
    measure_speculation(plain, speculating, arguments.rounds)
    measure_sampling(plain, arguments.rounds)


if __name__ == "__main__":
    main()
