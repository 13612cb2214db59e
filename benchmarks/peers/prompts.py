"""The workloads, on prompts that are the same tokens whether they are sent as ids or as text."""

from __future__ import annotations

import re
from dataclasses import replace

from tokenizers import Tokenizer

from handlers.bench.workloads import Job, Workload, WorkloadSizes, workloads


def workloads_of_words(tokenizer: Tokenizer, sizes: WorkloadSizes) -> list[Workload]:
    """DJL's stock handler takes only text. Most runs of tokens do not survive decoding, but whole words do."""
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [token for token, text in enumerate(texts) if re.fullmatch(" [a-z]+", text)]
    words = [token for token in words if encode(tokenizer, texts[token]) == (token,)]
    words = words or list(range(len(texts)))  # then only the stock handler is lost

    def in_words(job: Job) -> Job:
        return replace(job, prompt=tuple(words[number] for number in job.prompt))

    return [replace(each, jobs=[in_words(job) for job in each.jobs]) for each in workloads(len(words), sizes)]


def encode(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    return tuple(tokenizer.encode(text).ids)
