"""Compare the texts embedded per second with a loop over sentence-transformers' `encode`.

    python -m benchmarks.workloads.embeddings [MODEL] [--callers 32] [--rounds 5]

Each caller sends one short text at a time to the embedded server, over a connection of its own. The callers run on the
same cores as the server.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import random
import statistics
import sys
import time

from sentence_transformers import SentenceTransformer

from benchmarks.peers.processes import free_port, serving, wait_until_idle

WORDS = "what where how is are the a of in for best cheap train city river weather recipe history python error".split()
TEXTS_PER_ROUND = 640


def short_texts(count: int) -> list[str]:
    """Return texts of 4 to 14 words, as search queries are."""
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(4, 14))) for _ in range(count)]


async def call_in_turn(port: int, texts: list[str]) -> None:
    """Send each text when the last is answered. An HTTP library would take more time than the model does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for text in texts:
        body = json.dumps({"input": text, "encoding_format": "base64"})
        writer.write(f"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
        reply = await reader.readexactly(int(head.partition("content-length:")[2].split()[0]))
        if not head.startswith("http/1.1 200"):
            raise RuntimeError(reply.decode())
    writer.close()


async def rate_of_server(port: int, texts: list[str], callers: int) -> float:
    started = time.perf_counter()
    await asyncio.gather(*(call_in_turn(port, texts[caller::callers]) for caller in range(callers)))
    return len(texts) / (time.perf_counter() - started)


def rate_of_loop(model: SentenceTransformer, texts: list[str]) -> float:
    started = time.perf_counter()
    for text in texts:
        model.encode(text, show_progress_bar=False)
    return len(texts) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    texts = short_texts(TEXTS_PER_ROUND)
    model = SentenceTransformer(arguments.model, device="cpu")
    port = free_port()
    command = [sys.executable, "-m", "handlers.cli", "serve", arguments.model, "--server", "embedded", "--port", port]
    rounds = []
    with serving(command, port, "/ping"):
        for _ in range(arguments.rounds + 1):
            wait_until_idle()
            server_rate = asyncio.run(rate_of_server(port, texts, arguments.callers))
            wait_until_idle()
            rounds.append((server_rate, rate_of_loop(model, texts)))
    del rounds[0]  # it warmed both up
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = [server / loop for server, loop in rounds]
    print(f"Texts per second: {ours:.0f} from our server, and {theirs:.0f} from the loop")
    print(f"Ratio: {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
