"""Measure what a draft model gains on ordinary chat replies, and what it costs a full batch.

Run from the repository's root: python -m benchmarks.engine.draft_model
"""

from __future__ import annotations

import argparse
import time
from statistics import median

from handlers.services.families import model_service_for
from handlers.services.generation import TextGenerationService
from utilities.types import Request, Sampling, Stopping

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Write a short email that asks my manager for a day off on Friday.",
    "What are some good ways to save money on groceries?",
]
REPLY_TOKENS = 96
BATCH_STREAMS, BATCH_REPLY_TOKENS = 16, 24
SAMPLED = Sampling(temperature=0.7, top_p=0.9, seed=(0,))


def load(model: str, **options: str | None) -> TextGenerationService:
    properties = {"model_id": model, "device_id": -1, "max_model_len": 1024, "enable_prefix_caching": False, **options}
    service = model_service_for(properties)
    service.initialize(properties)
    return service


def generate(
    service: TextGenerationService, questions: list[str], new_tokens: int, sampling: Sampling
) -> tuple[list[list[int]], float]:
    """Return the tokens of replies that are written together, and the seconds that all but their first ones took."""
    engine = service.engine
    for question in questions:
        messages = [{"role": "user", "content": question}]
        text = service.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        stopping = Stopping(new_tokens, end_tokens=service.vocabulary.end_ids)
        engine.add(Request(service.vocabulary.encode(text, False), stopping, sampling))
    sequences = list(engine.scheduler.waiting)
    lengths = [len(sequence.tokens) for sequence in sequences]
    while len(sequences[-1].tokens) == lengths[-1]:
        engine.step()
    started = time.perf_counter()
    while not engine.idle:
        engine.step()
    seconds = time.perf_counter() - started
    return [sequence.tokens[length + 1 :] for sequence, length in zip(sequences, lengths, strict=True)], seconds


def compare(
    name: str, services: list[TextGenerationService], batches: list[list[str]], new_tokens: int, sampling: Sampling
) -> None:
    """Print a row. The two services take turns at each batch of questions, and must write the same replies."""
    tokens, seconds = 0, []
    for batch in batches:
        (replies, without), (same_replies, drafted) = (generate(each, batch, new_tokens, sampling) for each in services)
        assert replies == same_replies, "The draft model changed a reply"
        tokens += sum(map(len, replies))
        seconds.append((without, drafted))
    rates = [tokens / sum(column) for column in zip(*seconds, strict=True)]
    ratios = [without / drafted for without, drafted in seconds]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"| {name} | {rates[0]:.1f} | {rates[1]:.1f} | {median(ratios):.2f}x ({spread}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("draft_model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize")
    arguments = parser.parse_args()

    services = [
        load(arguments.model, quantize=arguments.quantize, speculative_tokens="0"),
        load(arguments.model, quantize=arguments.quantize, speculative_draft_model=arguments.draft_model),
    ]
    for service in services:  # a warm-up
        generate(service, QUESTIONS[:1], 8, Sampling())
    print("| Tokens per second | Without | With the draft model | Median ratio |\n| --- | ---: | ---: | ---: |")
    alone = [[question] for question in QUESTIONS]
    compare("One stream, greedy", services, alone, REPLY_TOKENS, Sampling())
    compare("One stream, sampled", services, alone, REPLY_TOKENS, SAMPLED)
    batch = QUESTIONS * (BATCH_STREAMS // len(QUESTIONS))
    compare(f"{BATCH_STREAMS} streams", services, [batch] * 3, BATCH_REPLY_TOKENS, Sampling())


if __name__ == "__main__":
    main()
