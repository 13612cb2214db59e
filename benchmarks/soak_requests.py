"""What the soak sends, and which parts of a reply must never vary."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass
from typing import Any, Literal

WORDS = "the a ship harbour storm sailed quietly towards north captain saw old green light and then it was gone".split()
VARYING = ("id", "created", "prompt_tokens_details")


@dataclass(frozen=True)
class Case:
    body: bytes
    leaves: Literal["early", "at once", "midway"] | None = None  # before its body is whole, after it, or in the reply


def catalogue(draw: random.Random, size: int) -> tuple[list[Case], list[Case], list[Case]]:
    """The good requests, the bad ones, and those whose client leaves."""

    def words(count: int) -> str:
        return " ".join(draw.choices(WORDS, k=count))

    openings = [words(draw.randint(33, 100)) for _ in range(4)]

    def prompt() -> str:
        """A third share a long opening."""
        return f"{draw.choice([*openings, *[''] * 8])} {words(draw.randint(1, 10))}".strip()

    good = [_good(number, prompt(), new_tokens=draw.randint(1, 10)) for number in range(size)]
    bad = [
        b'{"inputs": ',
        b"\xff\x00",
        b"[" * 1000,
        {"inputs": ""},
        {"inputs": words(100_000)},
        {"inputs": "a", "parameters": {"top_p": 7}},
        {"inputs": "a", "parameters": {"max_new_tokens": 10**6}},
        {"inputs": "a", "adapters": "nope"},
        {"prompt": [10**9]},
        {"messages": [{"role": "nobody"}]},
        {"prompt": "a", "response_format": {"type": "regex", "value": "("}},
    ]
    long = {"max_new_tokens": 20, "ignore_eos_token": True}
    abandoned = [
        Case(_bytes({"inputs": prompt(), "parameters": long, "stream": leaves == "midway"}), leaves)
        for leaves in ("early", "at once", "midway", "midway") * 10
    ]
    return [Case(_bytes(body)) for body in good], [Case(_bytes(body)) for body in bad], abandoned


def _good(number: int, prompt: str, new_tokens: int) -> dict[str, Any]:
    """With log-probabilities wherever the format has them, so that one wrong bit shows."""
    greedy = {"max_new_tokens": new_tokens, "details": True}
    sampled = {"max_tokens": new_tokens, "temperature": 0.9, "top_p": 0.9, "seed": number}
    kinds = [
        {"inputs": prompt, "parameters": greedy},
        {"inputs": prompt, "parameters": greedy | {"stop": [" the", "."]}, "stream": True},
        {"inputs": prompt, "parameters": sampled | {"repetition_penalty": 1.2}, "stream": True},
        {"inputs": [prompt, "Monday, Tuesday,"], "parameters": greedy},
        {"inputs": prompt, "parameters": greedy | {"grammar": {"type": "regex", "value": "[0-9]{3}"}}},
        {"inputs": prompt[-40:], "parameters": greedy | {"decoder_input_details": True}},
        {"text_inputs": prompt[-20:], "max_new_tokens": min(new_tokens, 3), "num_beams": 2},
        {"prompt": prompt, "n": 2, "logprobs": 1, **sampled},
        {"prompt": prompt, "logprobs": 0, "stream": True, **sampled},
        {
            "messages": [{"role": "user", "content": prompt[:30]}],
            "logprobs": True,
            "stream": number % 4 == 1,
            **sampled,
        },
    ]
    return kinds[number % len(kinds)]


def _bytes(body: bytes | dict[str, Any]) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def comparable(status: int, text: str) -> object:
    """Of an error, only the message: DJL writes the rest."""
    if status != 200:
        error = json.loads(text)["error"]
        return error["message"] if isinstance(error, dict) else error
    lines = (line.removeprefix("data: ") for line in text.split("\n") if line and line != "data: [DONE]")
    return [json.loads(line, object_hook=_without_what_varies) for line in lines]


def _without_what_varies(record: dict[str, Any]) -> dict[str, Any]:
    is_openais = "choices" in record or "total_tokens" in record
    return {key: value for key, value in record.items() if not (is_openais and key in VARYING)}
