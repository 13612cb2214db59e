"""What every format turns a body into."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from utilities.errors import RequestError
from utilities.formats.parameters import Parameters
from utilities.generation import FinishReason, Token

MOST_PROMPTS = 1024
CONTAINER_NAMES: dict[type, str] = {dict: "an object", list: "a nested list"}


@dataclass
class Answer:
    """One sequence's result, so far."""

    prompt: str
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def text(self, with_prompt: bool) -> str:
        return (self.prompt if with_prompt else "") + "".join(token.text for token in self.tokens)


@dataclass(frozen=True, kw_only=True)
class Order(ABC):
    prompts: Sequence[str]
    prompt_field: str  # for error messages
    parameters: Parameters
    keep_stop_string: bool
    ignored: Sequence[str]  # keys that had no effect, to be reported
    logprobs: int | None = None
    stream: bool = False

    @abstractmethod
    def whole_reply(self, answers: Sequence[Sequence[Answer]]) -> Any:
        """The JSON reply, from one list of answers per prompt."""

    def stream_record(self, answer: Answer) -> Any:
        """The JSON record for an answer's newest token. Only formats that set `stream` need it."""
        raise NotImplementedError


def prompts_in(value: Any, field_name: str) -> list[str]:
    prompts = value if isinstance(value, list) else [value]
    if not 1 <= len(prompts) <= MOST_PROMPTS:
        raise RequestError(f"{field_name}: should hold 1 to {MOST_PROMPTS} prompts, got {len(prompts)}")
    for prompt in prompts:
        if not isinstance(prompt, str):
            found = CONTAINER_NAMES.get(type(prompt)) or json.dumps(prompt)
            raise RequestError(f"{field_name}: should be a string or a list of strings, got {found}")
        if not prompt:
            raise RequestError(f"{field_name}: a prompt should have at least 1 character")
    return prompts
