"""Build workloads whose prompts are the same tokens whether they are sent as ids or as text."""

from __future__ import annotations

import re
from dataclasses import replace

from tokenizers import Tokenizer

from handlers.bench.workloads import Job, Workload, WorkloadSizes, workloads


def workloads_of_words(tokenizer: Tokenizer, sizes: WorkloadSizes) -> list[Workload]:
    """Return the standard workloads, with prompts made only of tokens that are whole words.

    DJL's stock handler takes only text. Most random tokens change when decoded and encoded again, but words do not.
    """
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
    words = [token for token, text in enumerate(texts) if re.fullmatch(" [a-z]+", text)]
    words = [token for token in words if encode(tokenizer, texts[token]) == (token,)]
    if not words:
        words = list(range(len(texts)))  # The stock handler will fail, but the others can still be measured.

    def in_words(job: Job) -> Job:
        return replace(job, prompt=tuple(words[number] for number in job.prompt))

    standard = workloads(len(words), sizes)
    return [replace(workload, jobs=[in_words(job) for job in workload.jobs]) for workload in standard]


def encode(tokenizer: Tokenizer, text: str) -> tuple[int, ...]:
    return tuple(tokenizer.encode(text).ids)
