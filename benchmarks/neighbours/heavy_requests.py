"""The heavy requests. Each is built from a function that scales its size: to its limit, or to a tenth of that."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tests.support import images
from utilities.formats.chat_turn import MAX_TOOLS
from utilities.formats.messages import MAX_MESSAGES
from utilities.formats.parameters import (
    MAX_BAD_WORDS,
    MAX_BIASES,
    MAX_MODEL_NAME_LENGTH,
    MAX_SEQUENCES,
    MAX_STOP_TOKENS,
    MAX_STOPS,
)
from utilities.formats.pooling.base import MAX_TEXTS
from utilities.formats.pooling.classification import NUMBERS_PER_LABEL
from utilities.formats.request import MAX_PROMPTS
from utilities.formats.tokenize import MAX_LISTED_TOKENS
from utilities.media.reader import PIXELS_PER_TOKEN
from utilities.serving.request_limits import MAX_BODY_VALUES, Limits
from utilities.settings import Settings
from utilities.text.tokenizer import MIN_CHARACTER_LIMIT

CONTEXT = 8192
LIMITS = Limits.of(Settings().max_request_tokens, CONTEXT)
BODY_BYTES = (64 << 20) - 200
BATCH = 32
WIDE_EMBEDDING = LIMITS.vector_numbers // MAX_TEXTS
LABELS = LIMITS.vector_numbers // NUMBERS_PER_LABEL // MAX_TEXTS
LETTER = 91  # the id of "z", of which the tiny tokenizer makes no longer token
ENDLESS = {"ignore_eos": True}
PHOTO_PIXELS = 12_000_000
USER = [{"role": "user", "content": "z"}]

Scale = Callable[[int], int]
ModelKind = Literal["text", "large vocabulary", "vision", "embedding", "wide embedding", "classifier"]


@dataclass(frozen=True)
class Heavy:
    name: str
    body: Callable[[Scale], Any]  # returns JSON, or the text itself
    model: ModelKind = "text"
    path: str = "/invocations"
    content_type: str = "application/json"
    is_read: bool = True

    def encode(self, share: float) -> bytes:
        body = self.body(lambda limit: max(int(limit * share), 1))
        text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        return text.encode()


def _completion(prompt: Any = "z", max_tokens: int = 1, **options: Any) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": max_tokens, **ENDLESS, **options}


def _guided(schema: dict[str, Any], **options: Any) -> dict[str, Any]:
    """Return a completion that follows a schema. It leaves out `ignore_eos`, with which a grammar is refused."""
    return {"prompt": "z", "max_tokens": 20, "guided_json": schema, **options}


def _numbered_prompts(count: int, length: int) -> list[str]:
    """Return prompts of about this many tokens, which share no prefix."""
    return [f"{number:04}".ljust(length, "z") for number in range(count)]


def _nearly_matching_stops(count: int) -> dict[str, Any]:
    return {"stop": [f"{number:03}".rjust(1024, "z") for number in range(count)], "logit_bias": {LETTER: 100}}


def _schema(properties: int) -> dict[str, Any]:
    return {"type": "object", "properties": {f"p{number}": {"type": "integer"} for number in range(properties)}}


def _tools(count: int) -> list[dict[str, Any]]:
    return [{"function": {"name": f"f{number}", "parameters": _schema(8)}} for number in range(count)]


def _photos(count: int, pixels: int, grain: int) -> dict[str, Any]:
    """Return a chat about square photos with details `grain` pixels wide. One more byte sets each file apart."""
    side = math.isqrt(pixels)
    details = images.noise(*2 * [side // grain + 1])
    file = images.file_of(details.resize((side, side)), "JPEG")
    return {"messages": [images.user(*(file + bytes([number]) for number in range(count)))], "max_tokens": 1}


HEAVY_REQUESTS = [
    # Large bodies.
    Heavy("A 64 MiB prompt, truncated", lambda scale: _completion("🦊" + "z" * scale(BODY_BYTES), truncate=8)),
    Heavy("5 MB echoed 128 times", lambda scale: _completion("word " * scale(10**6), truncate=8, echo=True, n=128)),
    Heavy(
        "The longest echo",
        lambda scale: _completion("🦊" * scale(LIMITS.repeated_characters // 128), truncate=8, echo=True, n=128),
    ),
    Heavy("1,024 prompts of token ids", lambda scale: _completion([[LETTER + 200] * 2047] * scale(MAX_PROMPTS))),
    Heavy("1,024 prompts of text", lambda scale: _completion(_numbered_prompts(scale(MAX_PROMPTS), 4095))),
    Heavy(
        "Unknown parameters",
        lambda scale: _completion(**{f"k{number}": 1 for number in range(scale(MAX_BODY_VALUES - 3))}),
    ),
    Heavy(
        "100,000 records",
        lambda scale: '{"prompt":"z","max_tokens":1}\n' * scale(100_000),
        content_type="application/jsonlines",
    ),
    # Templates and tokenizing.
    Heavy("16,384 messages", lambda scale: {"messages": USER * scale(MAX_MESSAGES), "truncate": 8, "max_tokens": 1}),
    Heavy(
        "The longest message",
        lambda scale: {"input": "🦊" * scale(LIMITS.body_characters - 100), "truncate": 8, "max_output_tokens": 1},
        path="/v1/responses",
    ),
    Heavy(
        "Counting tokens",
        lambda scale: {"messages": [{"role": "user", "content": "鱼" * scale(MIN_CHARACTER_LIMIT // 3 - 100)}]},
        path="/v1/messages/count_tokens",
    ),
    Heavy("Listing tokens", lambda scale: {"inputs": "z" * scale(MAX_LISTED_TOKENS)}, path="/tokenize"),
    # Images.
    Heavy(
        "The most photos of 12 megapixels",
        lambda scale: _photos(scale(PIXELS_PER_TOKEN * LIMITS.tokens // PHOTO_PIXELS), PHOTO_PIXELS, grain=36),
        model="vision",
    ),
    Heavy("The largest photo", lambda scale: _photos(1, scale(Settings().max_image_pixels), grain=1), model="vision"),
    # Large replies.
    Heavy(
        "The most new tokens",
        lambda scale: _completion(["z"] * scale(MAX_PROMPTS), LIMITS.tokens // MAX_PROMPTS - 1),
    ),
    Heavy(
        "20 alternatives for each new token",
        lambda scale: {
            "messages": USER,
            "max_tokens": LIMITS.logprobs // (21 * MAX_SEQUENCES),
            "n": scale(MAX_SEQUENCES),
            "logprobs": True,
            "top_logprobs": 20,
            **ENDLESS,
        },
    ),
    Heavy(
        "Details of each new token",
        lambda scale: {
            "inputs": "z",
            "parameters": {"n": scale(MAX_SEQUENCES), "max_tokens": LIMITS.logprobs // MAX_SEQUENCES, **ENDLESS},
        },
    ),
    Heavy(
        "Scoring prompts",
        lambda scale: _completion(_numbered_prompts(scale(128), LIMITS.logprobs // 128 - 1), echo=True, logprobs=0),
    ),
    Heavy(
        "A stream that is not read",
        lambda scale: _completion("z", scale(8000), n=MAX_SEQUENCES, stream=True, model="m" * MAX_MODEL_NAME_LENGTH),
        is_read=False,
    ),
    # Work for each token.
    Heavy(
        "256 stop strings", lambda scale: _completion("z", 2000, n=BATCH, **_nearly_matching_stops(scale(MAX_STOPS)))
    ),
    Heavy("N-gram bans", lambda scale: _completion("z" * scale(8000), 100, n=BATCH, no_repeat_ngram_size=128)),
    Heavy(
        "N-gram bans for 32 similar prompts",
        lambda scale: _completion([f"{'z' * scale(8000)}{n}" for n in range(BATCH)], 20, no_repeat_ngram_size=128),
    ),
    Heavy(
        "Banned words and stop tokens",
        lambda scale: _completion(
            max_tokens=500,
            min_tokens=500,
            n=BATCH,
            bad_words=[f"{number:03}".rjust(128, "z") for number in range(scale(MAX_BAD_WORDS))],
            stop_token_ids=list(range(1000, 1000 + scale(MAX_STOP_TOKENS))),
        ),
        model="large vocabulary",
    ),
    Heavy(
        "65,536 biases",
        lambda scale: _completion("z", 100, n=BATCH, logit_bias=dict.fromkeys(range(scale(MAX_BIASES)), 1)),
        model="large vocabulary",
    ),
    Heavy(
        "1,024 beams",
        lambda scale: _completion(_numbered_prompts(scale(32), 8), 100, num_beams=32, **_nearly_matching_stops(256)),
    ),
    Heavy("32 long beams, all returned", lambda scale: _completion("z", scale(4000), num_beams=32, n=32)),
    # Grammars.
    Heavy("16,000 optional properties", lambda scale: _guided(_schema(scale(16_000)))),
    Heavy("A multiple of 1,000,003", lambda scale: _guided({"type": "integer", "multipleOf": scale(1_000_003)})),
    Heavy(
        "A schema for 128 sequences",
        lambda scale: _guided(_schema(scale(2000)), n=MAX_SEQUENCES),
        model="large vocabulary",
    ),
    Heavy(
        "512 tools",
        lambda scale: {
            "messages": USER,
            "tools": _tools(scale(MAX_TOOLS)),
            "tool_choice": "required",
            "truncate": 8,
            "max_tokens": 100,
        },
        model="large vocabulary",
    ),
    # Embeddings.
    Heavy("2,048 long texts to embed", lambda scale: {"input": ["z" * 30_000] * scale(MAX_TEXTS)}, model="embedding"),
    Heavy("The most numbers in vectors", lambda scale: {"input": ["z"] * scale(MAX_TEXTS)}, model="wide embedding"),
    Heavy("The most labels", lambda scale: {"inputs": [["z"]] * scale(MAX_TEXTS)}, model="classifier"),
    Heavy(
        "16,384 messages to classify",
        lambda scale: {"messages": USER * scale(MAX_MESSAGES), "truncate_prompt_tokens": -1},
        model="classifier",
    ),
]
