"""Bound what one request to a server may cost, before any of that work starts.

Each field has a limit of its own. Those here are on what the fields multiply to, and follow option.max_request_tokens.
docs/operations.md lists them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.formats.content import count_image_characters
from utilities.formats.jumpstart import holds_dialogs
from utilities.formats.request import ParsedRequest
from utilities.system.json_values import Size, measure
from utilities.text.tokenizer import CHARACTERS_PER_POSITION

MAX_BODY_VALUES = 1 << 18
RAW_PROMPT_KEYS = ("inputs", "prompt", "text_inputs")
TOKENS_PER_LOGPROB = 32  # a log-probability takes about this many times the memory of a token
REMEDY = "Split the request, or raise option.max_request_tokens"


@dataclass(frozen=True)
class Limits:
    """The most that one request may have, over all of its sequences."""

    tokens: int  # of its prompts and its replies
    logprobs: int  # of the chosen tokens and their alternatives
    body_characters: int  # outside images and raw prompts, of which only as much as fits is ever read
    repeated_characters: int  # of the prompts that the reply quotes, and of the grammar, which each sequence copies
    vector_numbers: int  # in a reply that writes embeddings as numbers

    @classmethod
    def of(cls, max_request_tokens: int, context_length: int) -> Limits:
        """Return a model's limits. They always allow one sequence that fills its context, with no alternatives."""
        tokens = max(max_request_tokens, context_length)
        characters = max(tokens, CHARACTERS_PER_POSITION * context_length)
        return cls(
            tokens=tokens,
            logprobs=max(tokens // TOKENS_PER_LOGPROB, context_length),
            body_characters=characters,
            repeated_characters=2 * characters,
            vector_numbers=tokens // 4,
        )


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"The request has at least {count} {what}, and the limit is {limit}. {REMEDY}")


def check_body(body: Body, limits: Limits) -> None:
    """Refuse a body that is too large to validate, put through a template or compile, whichever keys make it so."""
    if isinstance(body, str):
        return
    raw_prompts: dict[str, Any] = {key: "" for key in RAW_PROMPT_KEYS if key in body and not holds_dialogs(body[key])}
    size = check_value_count(body | raw_prompts)
    characters = size.characters - count_image_characters(body | raw_prompts)
    check_limit(characters, limits.body_characters, "characters outside raw prompts")


def check_value_count(body: Any) -> Size:
    """Return a body's size, or refuse one that has too many values to validate."""
    size = measure(body, MAX_BODY_VALUES)
    if size.values > MAX_BODY_VALUES:
        raise RequestError(
            f"The body has at least {size.values} JSON values outside raw prompts, and the limit is {MAX_BODY_VALUES}"
        )
    return size


class Cost:
    """Adds up what a request for text would take, and raises as soon as that passes a limit."""

    def __init__(self, parsed: ParsedRequest, limits: Limits) -> None:
        self._limits = limits
        self._sequences = parsed.sequence_count
        self._copies = parsed.engine_sequences_per_prompt
        self._tokens = 0
        self._logprobs = 0
        self._prompt_tokens = 0
        self._share_of_pixels = 0.0

        parameters = parsed.parameters
        scores_new_tokens = parsed.logprobs is not None or parameters.needs_ranking or parameters.num_beams > 1
        self._logprobs_per_new_token = 1 + (parsed.logprobs or 0) if scores_new_tokens else 0
        self._logprobs_per_prompt_token = 0 if parsed.prompt_logprobs is None else 1 + parsed.prompt_logprobs

        quotes = (parameters.sequences_per_prompt if parsed.echo_prompt else 0) + parsed.quotes_prompt
        self._characters = quotes * sum(len(prompt.text) for prompt in parsed.prompts)
        if parsed.grammar:
            self._characters += self._sequences * parsed.grammar.length
        what = "characters in the prompts that its reply repeats and in its sequences' grammars"
        check_limit(self._characters, limits.repeated_characters, what)

    @property
    def share(self) -> float:
        """How near the request comes to any limit, from 0 to 1. Its new tokens alone take too little to count."""
        limits = self._limits
        return max(
            self._prompt_tokens / limits.tokens,
            self._logprobs / limits.logprobs,
            self._characters / limits.repeated_characters,
            self._share_of_pixels,
        )

    @property
    def affordable_new_tokens(self) -> int:
        """How many new tokens each sequence could still have. It is at least 1."""
        new_tokens = self._limits.tokens - self._tokens
        if self._logprobs_per_new_token:
            new_tokens = min(new_tokens, (self._limits.logprobs - self._logprobs) // self._logprobs_per_new_token)
        return max(new_tokens // self._sequences, 1)

    def add_prompt(self, tokens: int) -> None:
        self._prompt_tokens += self._copies * tokens
        self._add(tokens, self._logprobs_per_prompt_token)

    def add_image(self, share_of_pixels: float) -> None:
        """Count an image's pixels, which its reader limits. Its tokens count as its prompt's."""
        self._share_of_pixels += share_of_pixels

    def add_new_tokens(self, tokens: int) -> None:
        """Count the most tokens that each sequence of one prompt may generate."""
        self._add(tokens, self._logprobs_per_new_token)

    def _add(self, tokens: int, logprobs_per_token: int) -> None:
        self._tokens += self._copies * tokens
        self._logprobs += self._copies * tokens * logprobs_per_token
        check_limit(self._tokens, self._limits.tokens, "prompt tokens and new tokens over all its sequences")
        check_limit(self._logprobs, self._limits.logprobs, "log-probabilities to report, alternatives included")
