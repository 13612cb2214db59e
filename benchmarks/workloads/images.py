"""Compare the time to the first token of a question about an image with that of transformers' `generate`.

    python -m benchmarks.workloads.images [MODEL] [--rounds 3]

Both run in this process, and start from a JPEG file's bytes. Each round has a new image, and asks us a second question
about it. transformers runs in the type in which torch multiplies matrices fastest here. Last, it measures how long
another caller's stream pauses for an image, and for a prompt of text.
"""

from __future__ import annotations

import argparse
import base64
import io
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from handlers import LLM

SIZE = 1024, 768
PROMPT_WORDS = 860  # about as many tokens as SmolVLM gives such an image
FIRST, SECOND = "Describe this image.", "What colours does it have?"


def random_photo(seed: int) -> bytes:
    """Return a JPEG file of smooth blotches."""
    blotches = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize(SIZE).save(file, "JPEG")
    return file.getvalue()


def fastest_dtype() -> torch.dtype:
    def seconds_for(dtype: torch.dtype) -> float:
        x, weight = torch.randn(2, 768, 768).to(dtype)
        return min(timeit.repeat(partial(torch.nn.functional.linear, x, weight), number=1, repeat=3))

    return min((torch.float32, torch.bfloat16, torch.float16), key=seconds_for)


def ask_us(llm: LLM, photo: bytes, question: str) -> None:
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}}
    llm.chat([{"role": "user", "content": [image, {"type": "text", "text": question}]}], max_tokens=1)


def ask_transformers(model: Any, processor: Any, photo: bytes, question: str) -> None:
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(photo))], return_tensors="pt")
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)


def seconds(ask: Callable[[bytes, str], None], photo: bytes, question: str) -> float:
    started = time.perf_counter()
    ask(photo, question)
    return time.perf_counter() - started


def pauses_beside(llm: LLM, work: Callable[[], object]) -> list[float]:
    """Return the seconds between the tokens of a stream, for as long as other work takes."""
    with (
        closing(llm.stream("Once upon a time", max_tokens=4000, ignore_eos=True)) as stream,
        ThreadPoolExecutor() as pool,
    ):
        next(stream)
        times, done = [time.perf_counter()], pool.submit(work)
        for _ in stream:
            times.append(time.perf_counter())
            if done.done():
                break
        done.result()
    return list(np.diff(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    llm = LLM(arguments.model, device_id=-1, speculative_tokens=0)
    ours = partial(ask_us, llm)
    model = AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=fastest_dtype())
    theirs = partial(ask_transformers, model, AutoProcessor.from_pretrained(arguments.model))
    print(f"Our first image, which also loads the tower: {seconds(ours, random_photo(0), FIRST):.1f} s")
    rounds = []
    for photo in map(random_photo, range(1, arguments.rounds + 1)):
        rounds.append((seconds(theirs, photo, FIRST), seconds(ours, photo, FIRST), seconds(ours, photo, SECOND)))
        print("transformers in {}: {:.2f} s. Ours: {:.2f} s, and then {:.2f} s".format(model.dtype, *rounds[-1]))
    print(f"Ours, as a share of transformers': {median(first / other for other, first, _ in rounds):.3f}")
    print(f"The second question, as a share of the first: {median(second / first for _, first, second in rounds):.3f}")
    for name, work in {
        "a prompt of text": partial(llm.generate, "word " * PROMPT_WORDS, max_tokens=1),
        "an image": partial(ours, random_photo(arguments.rounds + 1), FIRST),
    }.items():
        pauses = pauses_beside(llm, work)
        longest = ", ".join(f"{pause:.2f}" for pause in sorted(pauses, reverse=True)[:4])
        print(f"Beside {name}, a stream got {len(pauses)} tokens in {sum(pauses):.1f} s. Longest pauses: {longest} s")


if __name__ == "__main__":
    main()
