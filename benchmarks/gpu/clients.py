"""Keep some sampled streams open against a server. An HTTP library would take more time for a token than a GPU does."""

from __future__ import annotations

import asyncio
import json
import random
import time
from typing import NamedTuple

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "ignore_eos": True}


class Load(NamedTuple):
    """What each stream asks for, again and again. The lengths are drawn evenly from their ranges."""

    port: int
    vocab_size: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]
    seconds: float


class Reply(NamedTuple):
    """When a request was sent and when each of its tokens came, by `time.monotonic()`, which processes share."""

    sent: float
    arrivals: list[float]


def run_streams(load: Load, count: int) -> list[list[Reply]]:
    """Return each stream's replies. A stream sends its next request as soon as the last is answered."""

    async def keep_asking() -> list[Reply]:
        deadline = time.monotonic() + load.seconds
        replies = [await ask(load)]
        while time.monotonic() < deadline:
            replies.append(await ask(load))
        return replies

    async def run_all() -> list[list[Reply]]:
        return await asyncio.gather(*(keep_asking() for _ in range(count)))

    return asyncio.run(run_all())


async def ask(load: Load) -> Reply:
    prompt = random.choices(range(load.vocab_size), k=random.randint(*load.prompt_tokens))
    new_tokens = random.randint(*load.new_tokens)
    # With log-probabilities, even a token that has no text yet gets a record of its own.
    body = json.dumps({"prompt": prompt, "max_tokens": new_tokens, "stream": True, "logprobs": 0, **SAMPLING})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(body)}"
    reply = Reply(time.monotonic(), [])
    reader, writer = await asyncio.open_connection("127.0.0.1", load.port)
    writer.write(f"{head}\r\n\r\n{body}".encode())
    other_lines = []
    async for line in reader:
        if line.startswith(b'data: {"id"'):
            reply.arrivals.append(time.monotonic())
        elif b"error" in line:
            other_lines.append(line)
    writer.close()
    if len(reply.arrivals) != new_tokens:
        raise RuntimeError(f"A stream has {len(reply.arrivals)} of its {new_tokens} tokens: {other_lines}")
    return reply
