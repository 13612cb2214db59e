"""What the prefix cache and speculation gain, and what speculation and sampling cost. Each pair takes turns.

Run from the repository's root: python -m benchmarks.shortcuts MODEL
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
COPYING = f"Original:\n{PASSAGE}\n\nAn exact copy of the original:\nThe harbour"
WRITING = [
    "Write a short story about a lighthouse keeper.",
    "Explain how a refrigerator works.",
    "What should I see on a weekend in Lisbon?",
]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "stop": "the very end", "seed": 0}
PREFIX_TOKENS, QUESTION_TOKENS, VOCABULARY = 2000, 16, 30_000


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def compare(name: str, pairs: list[tuple[Callable[[], object], Callable[[], object]]]) -> None:
    """Each pair is the same work without and with what is being measured."""
    times = [(seconds(without), seconds(with_it)) for without, with_it in pairs]
    before, after = map(median, zip(*times, strict=True))
    speed = median(without / with_it for without, with_it in times)
    print(f"{name:42}{before:7.2f} s ->{after:7.2f} s{speed:7.2f}x", flush=True)


def complete(llm: LLM, prompt: tuple[int, ...], new_tokens: int, **parameters: object) -> None:
    llm.generate([list(prompt)], max_tokens=new_tokens, ignore_eos=True, **parameters)


def run(llm: LLM, workload: Workload, **parameters: object) -> None:
    with ThreadPoolExecutor(workload.in_flight) as pool:
        list(pool.map(lambda job: complete(llm, job.prompt, job.new_tokens, **parameters), workload.jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds, draw = arguments.rounds, random.Random(0)
    plain = LLM(arguments.model, **NO_SHORTCUTS)
    caching, guessing = LLM(arguments.model, speculative_tokens=0), LLM(arguments.model, enable_prefix_caching=False)

    prefix, *questions = (
        tuple(draw.choices(range(VOCABULARY), k=length)) for length in [PREFIX_TOKENS] + [QUESTION_TOKENS] * rounds
    )
    complete(caching, prefix, 1)
    pairs = [tuple(partial(complete, llm, prefix + each, 1) for llm in (plain, caching)) for each in questions]
    compare(f"first token, {PREFIX_TOKENS} tokens cached", pairs)

    pair = tuple(partial(llm.generate, COPYING, max_tokens=100, ignore_eos=True) for llm in (plain, guessing))
    compare("speculation, copying", [pair] * 3 * rounds)
    chats = [[{"role": "user", "content": prompt}] for prompt in WRITING * rounds]
    pairs = [tuple(partial(llm.chat, chat, max_tokens=128) for llm in (plain, guessing)) for chat in chats]
    compare("speculation, writing", pairs)

    for workload in workloads(VOCABULARY)[:2]:
        pair = partial(run, plain, workload), partial(run, plain, workload, **SAMPLED)
        compare(f"top-p and a stop string, {workload.name}", [pair] * rounds)


if __name__ == "__main__":
    main()
