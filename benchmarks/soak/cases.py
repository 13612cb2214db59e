"""Build the soak test's requests, and reduce a reply to the parts that must never vary."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from tests.support import images

WORDS = "the a ship harbour storm sailed quietly towards north captain saw old green light and then it was gone".split()
# Ids, times, and the counts that the prefix cache changes. A token's id is a number, and must not vary.
VARYING_KEYS = frozenset(
    """
    id item_id call_id created created_at completed_at previous_response_id
    prompt_tokens_details input_tokens_details input_tokens cache_read_input_tokens
    """.split()
)
TOLERANCE = 1e-4  # for embeddings, whose last bits depend on their batch except on the C++ back end
NOT_JSON = [b'{"inputs": ', b"\xff\x00", b"[" * 1000]
IMAGES = 40

Task = Literal["text", "images", "embedding", "reranking"]
Reply = tuple[int, object]


@dataclass(frozen=True)
class Case:
    """A request's body, and the point at which its client disconnects, if it does."""

    body: bytes
    disconnect: Literal["during body", "after body", "during reply"] | None = None
    is_exact: bool = True
    next_turn: bytes | None = None  # a Responses body, which is then sent with the first reply's id

    def for_model(self, name: str) -> Case:
        return replace(
            self,
            body=_with_keys(self.body, model=name),
            next_turn=self.next_turn and _with_keys(self.next_turn, model=name),
        )

    def replies(self, post: Callable[[bytes], tuple[int, str]]) -> list[Reply]:
        """Send the request with `post`, and then any next turn. Return each status and normalized reply."""
        replies = [post(self.body)]
        status, text = replies[0]
        if self.next_turn and status == 200:
            replies.append(post(_with_keys(self.next_turn, previous_response_id=json.loads(text)["id"])))
        return [(status, normalize_reply(status, text, self.is_exact)) for status, text in replies]


class Approximately(float):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, float) and abs(self - other) < TOLERANCE


def build_cases(rng: random.Random, task: Task, size: int) -> tuple[list[Case], list[Case], list[Case]]:
    """Return three lists: about `size` valid requests, the invalid ones, and those whose client disconnects."""

    def words(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=count))

    prefixes = [words(rng.randint(33, 100)) for _ in range(4)]

    def prompt() -> str:
        """Return a random prompt. A third of them start with one of the long prefixes, to use the prefix cache."""
        prefix = rng.choice(prefixes + [""] * 8)
        return f"{prefix} {words(rng.randint(1, 10))}".strip()

    moments = ("during body", "after body", "during reply", "during reply") * 10
    if task == "images":
        photos = [images.noise(seed=seed) for seed in range(IMAGES)]
        turns = ([*rng.choices(photos, k=rng.randint(1, 3)), words(rng.randint(1, 5))] for _ in range(size))
        bodies = [_encode(_image_body(parts, streams=number % 2 == 1)) for number, parts in enumerate(turns)]
        broken = [b"no image", images.file_of(photos[0])[:500]]
        return (
            [Case(body) for body in bodies],
            [Case(_encode(_image_body([file], streams=False))) for file in broken],
            [Case(rng.choice(bodies), when) for when in moments],
        )
    if task != "text":
        texts = ([words(rng.randint(1, 20)) for _ in range(rng.randint(1, 5))] for _ in range(size))
        bodies = [_encode(_embedding_body(task, number, each)) for number, each in enumerate(texts)]
        wrong = [{"inputs": []}, {"prompt": "a"}, {"input": ["a"] * 5000}, {"input": [1]}]
        return (
            [Case(body, is_exact=False) for body in bodies],
            [Case(_encode(body)) for body in wrong],
            [Case(rng.choice(bodies), when) for when in moments],
        )

    # A few replies are long enough for their turns to end.
    lengths = [140 if number % 101 == 0 else rng.randint(1, 10) for number in range(size)]
    valid = [_valid_body(number, prompt(), new_tokens) for number, new_tokens in enumerate(lengths)]
    invalid = [
        {"inputs": []},
        {"inputs": words(100_000)},
        {"inputs": "a", "parameters": {"top_p": 7}},
        {"inputs": "a", "parameters": {"max_new_tokens": 10**6}},
        {"inputs": "a", "adapters": "nope"},
        {"prompt": [10**9]},
        {"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 500},
        {"messages": [{"role": "nobody"}]},
        {"prompt": "a", "response_format": {"type": "regex", "value": "("}},
        {"input": "a", "previous_response_id": "resp_1"},
        {"anthropic_version": "1", "max_tokens": 1, "messages": [{"role": "tool", "content": "a"}]},
    ]
    long_reply = {"max_new_tokens": 20, "ignore_eos_token": True}
    abandoned = [
        Case(_encode({"inputs": prompt(), "parameters": long_reply, "stream": when == "during reply"}), when)
        for when in moments
    ]
    conversations = [
        Case(
            _encode(_turn(prompt()[-100:], seed)), next_turn=_encode(_turn(words(3), seed) | {"stream": seed % 2 == 1})
        )
        for seed in range(size // 5)
    ]
    return [Case(_encode(body)) for body in valid] + conversations, [Case(_encode(body)) for body in invalid], abandoned


def _turn(text: str, seed: int) -> dict[str, Any]:
    return {"input": text, "max_output_tokens": 8, "temperature": 0.9, "seed": seed}


def _image_body(parts: list[Any], streams: bool) -> dict[str, Any]:
    return {"messages": [images.user(*parts)], "max_tokens": 4, "temperature": 0, "logprobs": True, "stream": streams}


def _embedding_body(task: Task, number: int, texts: list[str]) -> dict[str, Any]:
    if task == "embedding":
        kinds = [{"input": texts}, {"input": texts[0], "dimensions": 8}, {"inputs": texts}]
    else:
        pairs = [{"text": "a ship", "text_pair": text} for text in texts]
        kinds = [{"query": texts[0], "documents": texts[-1:]}, {"query": "a storm", "texts": texts}, {"inputs": pairs}]
    return kinds[number % len(kinds)]


def _valid_body(number: int, prompt: str, new_tokens: int) -> dict[str, Any]:
    """Return a valid body, cycling through the formats and features as `number` grows.

    It asks for log-probabilities wherever the format has them, so that a single wrong bit shows in the reply.
    """
    greedy = {"max_new_tokens": new_tokens, "details": True}
    sampled = {"max_tokens": new_tokens, "temperature": 0.9, "top_p": 0.9, "seed": number}
    streams = number % 2 == 1
    chat = {"messages": [{"role": "user", "content": prompt[:30]}], "stream": streams, **sampled}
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
        {**chat, "logprobs": True},
        {**chat, "tools": [{"function": {"name": "sail"}}], "tool_choice": "required"},
        {**chat, "anthropic_version": "2023-06-01", "system": "Be brief."},
        {"anthropic_version": "2023-06-01", "messages": chat["messages"]},
        {"input": prompt[:30], "stream": streams, **sampled},
        {"input": prompt[:30], "stream": streams, "text": {"format": {"type": "json_object"}}, **sampled},
    ]
    return kinds[number % len(kinds)]


def _encode(body: dict[str, Any]) -> bytes:
    return json.dumps(body).encode()


def _with_keys(body: bytes, **keys: str) -> bytes:
    return _encode(json.loads(body) | keys)


def normalize_reply(status: int, text: str, is_exact: bool) -> object:
    """Return the parts of a reply that must be the same on every server and under any load.

    For an error that is only the message, because DJL writes the rest of the body itself.
    """
    if status != 200:
        error = json.loads(text)["error"]
        return error["message"] if isinstance(error, dict) else error
    lines = [line.removeprefix("data: ") for line in text.split("\n") if not line.startswith("event: ")]
    parse = partial(json.loads, object_hook=_drop_varying_keys, parse_float=float if is_exact else Approximately)
    return [parse(line) for line in lines if line not in ("", "[DONE]")]


def _drop_varying_keys(record: dict[str, Any]) -> dict[str, Any]:
    if isinstance(record.get("id"), int):
        return record
    return {key: value for key, value in record.items() if key not in VARYING_KEYS}
