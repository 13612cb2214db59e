"""Run a workload over HTTP, and check that the server did all of the work."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from tokenizers import Tokenizer

from benchmarks.peers.prompts import encode
from handlers.bench.streams import post, stream
from handlers.bench.workloads import Job, Timing

# The stock handler reports no token counts, so its text is tokenized again. That can give fewer tokens than it
# generated, so only a large shortfall counts as a failure.
MIN_RECOUNTED_SHARE = 0.5


def run_completions(url: str, jobs: Sequence[Job], in_flight: int) -> Timing:
    """Time these jobs as OpenAI completions, with the prompts sent as token ids.

    Every reply is streamed, because that costs a server the most.
    """

    def first_token_time(job: Job) -> float:
        body = {"prompt": job.prompt, "max_tokens": job.new_tokens, "temperature": 0, "ignore_eos": True}
        reply = stream(url, body | {"stream": True, "stream_options": {"include_usage": True}})
        cached = (reply.usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        counts = (reply.usage["prompt_tokens"] - cached, reply.usage["completion_tokens"])
        if counts != (len(job.prompt), job.new_tokens):
            raise RuntimeError(f"Asked for {len(job.prompt)} tokens in and {job.new_tokens} out, it did {counts}")
        return reply.arrivals[0]

    started = time.perf_counter()
    with ThreadPoolExecutor(in_flight) as pool:
        first_token = min(pool.map(first_token_time, jobs))
    return Timing(first_token - started, time.perf_counter() - started)


def run_stock_handler(url: str, tokenizer: Tokenizer, jobs: Sequence[Job], in_flight: int) -> Timing:
    """Time these jobs on DJL's stock handler, one dynamic batch at a time.

    The handler cannot stream, so a single job's first token is timed by a second request for just one token.
    """
    seconds = sum(
        _time_dynamic_batch(url, tokenizer, jobs[first : first + in_flight]) for first in range(0, len(jobs), in_flight)
    )
    if len(jobs) == 1 and jobs[0].new_tokens > 1:
        return Timing(_time_dynamic_batch(url, tokenizer, [replace(jobs[0], new_tokens=1)]), seconds)
    return Timing(seconds, seconds)


def _time_dynamic_batch(url: str, tokenizer: Tokenizer, jobs: Sequence[Job]) -> float:
    """Send these jobs at once, and return the seconds until all have been answered."""
    # The handler fails a batch whose requests have different parameters, so all of them ask for the longest reply.
    new_tokens = max(job.new_tokens for job in jobs)
    parameters = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
    prompts = [tokenizer.decode(list(job.prompt)) for job in jobs]
    if any(encode(tokenizer, prompt) != job.prompt for prompt, job in zip(prompts, jobs, strict=True)):
        raise RuntimeError("With this tokenizer, the prompts would be other tokens if sent as text")

    def continuation(prompt: str) -> str:
        (reply,) = json.loads(b"".join(post(url, {"inputs": prompt, "parameters": parameters})))
        text: str = reply["generated_text"]
        if not text.startswith(prompt):
            raise RuntimeError("Its reply does not echo the whole prompt")
        return text.removeprefix(prompt)

    started = time.perf_counter()
    with ThreadPoolExecutor(len(jobs)) as pool:
        texts = list(pool.map(continuation, prompts))
    seconds = time.perf_counter() - started
    recounted = sum(len(encode(tokenizer, text)) for text in texts)
    if recounted < int(MIN_RECOUNTED_SHARE * new_tokens * len(jobs)):
        raise RuntimeError(f"Asked for {new_tokens * len(jobs)} tokens, it wrote about {recounted}")
    return seconds
