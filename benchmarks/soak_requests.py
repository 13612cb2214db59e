"""Build the soak test's requests, and reduce a reply to the parts that must never vary."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass
from typing import Any, Literal

WORDS = "the a ship harbour storm sailed quietly towards north captain saw old green light and then it was gone".split()
VARYING_KEYS = ("id", "created", "prompt_tokens_details")


@dataclass(frozen=True)
class Case:
    """A request's body, and the point at which its client disconnects, if it does."""

    body: bytes
    disconnect: Literal["during body", "after body", "during reply"] | None = None


def build_cases(rng: random.Random, size: int) -> tuple[list[Case], list[Case], list[Case]]:
    """Return three lists: `size` valid requests, the invalid ones, and those whose client disconnects."""

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    prefixes = [words(rng.randint(33, 100)) for _ in range(4)]

    def prompt() -> str:
        """Return a random prompt. A third of them start with one of the long prefixes, to use the prefix cache."""
        prefix = rng.choice(prefixes + [""] * 8)
        return f"{prefix} {words(rng.randint(1, 10))}".strip()

    valid = [_valid_body(number, prompt(), new_tokens=rng.randint(1, 10)) for number in range(size)]
    invalid = [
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
    long_reply = {"max_new_tokens": 20, "ignore_eos_token": True}
    abandoned = [
        Case(_encode({"inputs": prompt(), "parameters": long_reply, "stream": when == "during reply"}), when)
        for when in ("during body", "after body", "during reply", "during reply") * 10
    ]
    return [Case(_encode(body)) for body in valid], [Case(_encode(body)) for body in invalid], abandoned


def _valid_body(number: int, prompt: str, new_tokens: int) -> dict[str, Any]:
    """Return a valid body, cycling through the formats and features as `number` grows.

    It asks for log-probabilities wherever the format has them, so that a single wrong bit shows in the reply.
    """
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


def _encode(body: bytes | dict[str, Any]) -> bytes:
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def normalize_reply(status: int, text: str) -> object:
    """Return the parts of a reply that must be the same on every server and under any load.

    For an error that is only the message, because DJL writes the rest of the body itself.
    """
    if status != 200:
        error = json.loads(text)["error"]
        return error["message"] if isinstance(error, dict) else error
    lines = (line.removeprefix("data: ") for line in text.split("\n") if line and line != "data: [DONE]")
    return [json.loads(line, object_hook=_drop_varying_keys) for line in lines]


def _drop_varying_keys(record: dict[str, Any]) -> dict[str, Any]:
    is_openai = "choices" in record or "total_tokens" in record
    if not is_openai:
        return record  # In LMI's format, `id` is a token's id, which must not vary.
    return {key: value for key, value in record.items() if key not in VARYING_KEYS}
