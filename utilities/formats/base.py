"""What every format turns a body into."""

from __future__ import annotations

import json
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar

from utilities.errors import RequestError
from utilities.formats.parameters import Parameters
from utilities.lora.registry import Adapters
from utilities.settings import Settings
from utilities.text.chat_templates import Chat
from utilities.text.grammar import Grammar
from utilities.text.tokenizer import Vocabulary
from utilities.types import FinishReason, Route, Token

MAX_PROMPTS = 1024
CONTAINER_NAMES: dict[type, str] = {dict: "an object", list: "a nested list"}

SomeRequest = TypeVar("SomeRequest", bound="ParsedRequest")
Framing: TypeAlias = Literal["json", "jsonlines", "sse"]  # the first is one whole reply, and the others are streams


@dataclass(frozen=True)
class ModelInfo:
    """What a format may know about the model."""

    settings: Settings
    vocabulary: Vocabulary
    chat: Chat
    adapters: Adapters


@dataclass(frozen=True)
class Prompt:
    text: str
    has_special_tokens: bool = False  # written out, so the tokenizer must not add them
    token_ids: tuple[int, ...] | None = None  # if that is how it came


@dataclass
class SequenceOutput:
    """One sequence's result, so far."""

    prompt: str
    prompt_length: int
    prompt_tokens: Sequence[Token] = ()  # if the order scores its prompts
    cached_tokens: int = 0
    tokens: list[Token] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None

    def shown(self, with_prompt: bool) -> str:
        return self.prompt + self.text if with_prompt else self.text


OutputGroups: TypeAlias = Sequence[Sequence[SequenceOutput]]  # one list per prompt, best first if they were ranked


@dataclass(frozen=True, kw_only=True)
class ParsedRequest(ABC):
    """Each format is a subclass. Replies and records are anything that `json.dumps` takes."""

    prompts: Sequence[Prompt]
    prompt_field: str  # for error messages
    parameters: Parameters
    keep_stop_string: bool
    ignored: Sequence[str]  # keys that had no effect, to be reported
    id: str = ""  # the one in the log, from when the order is started
    default_new_tokens: int | None = 30  # None for all that fit
    framing: Framing = "json"
    logprobs: int | None = None
    scores_prompts: bool = False
    grammar: Grammar | None = None
    adapters: Sequence[str] = ()  # none, or a name for each prompt, where "" is the base model

    def with_adapter(self: SomeRequest, named: str | Sequence[str] | None) -> SomeRequest:
        """There are several places to name one, and they must agree."""
        if not named:
            return self
        names, prompts = [named] if isinstance(named, str) else list(named), len(self.prompts)
        if len(names) not in (1, prompts):
            raise RequestError(f"adapters: should name 1, or 1 for each of the {prompts} prompts, got {len(names)}")
        names *= prompts // len(names)
        if self.adapters and self.adapters != names:
            raise RequestError(
                f"adapters: the request names both {reprlib.repr(self.adapters)} and {reprlib.repr(names)}"
            )
        return replace(self, adapters=names)

    @classmethod
    def parse(cls: type[SomeRequest], body: Any, model_info: ModelInfo, route: Route) -> SomeRequest:
        parsed = cls._parse(body, model_info, route)
        model = body.get("model") if isinstance(body, dict) else None
        # `model` often holds an endpoint's name, so it means the base unless it is an adapter's.
        if isinstance(model, str) and model in model_info.adapters:
            parsed = replace(parsed, ignored=[key for key in parsed.ignored if key != "model"]).with_adapter(model)
        if parsed.grammar and parsed.is_wholly_structured and parsed.parameters.stop_sequences:  # a cut would break it
            ignored = ["stop"] * bool({*parsed.parameters.stop_sequences} - {*model_info.chat.stops})
            parsed = replace(
                parsed, parameters=parsed.parameters.but(stop_sequences=[]), ignored=[*parsed.ignored, *ignored]
            )
        return parsed.with_adapter(parsed.parameters.adapters)

    @property
    def is_wholly_structured(self) -> bool:
        """Whether its grammar leaves no free text."""
        return True

    @classmethod
    @abstractmethod
    def _parse(cls: type[SomeRequest], body: Any, model_info: ModelInfo, route: Route) -> SomeRequest: ...

    @classmethod
    def refusal(cls, error: RequestError) -> tuple[int, Any]:
        """The status and the body. This is the body that DJL writes for us where it insists on writing it."""
        return error.status, {"code": error.status, "error": str(error)}

    @abstractmethod
    def whole_reply(self, outputs: OutputGroups) -> Any: ...

    def stream_records(self, index: int, output: SequenceOutput) -> list[Any]:
        """For the newest token of the answer with this index. Only formats that stream need it."""
        raise NotImplementedError

    def closing_records(self, outputs: OutputGroups) -> list[Any]:
        return []


def prompts_in(value: Any, field_name: str) -> list[Prompt]:
    prompts = listed_prompts(value if isinstance(value, list) else [value], field_name)
    for prompt in prompts:
        if not isinstance(prompt, str):
            found = CONTAINER_NAMES.get(type(prompt)) or json.dumps(prompt)
            raise RequestError(f"{field_name}: should be a string or a list of strings, got {found}")
        if not prompt:
            raise RequestError(f"{field_name}: a prompt should have at least 1 character")
    return [Prompt(text) for text in prompts]


def listed_prompts(prompts: list[Any], field_name: str) -> list[Any]:
    if not 1 <= len(prompts) <= MAX_PROMPTS:
        raise RequestError(f"{field_name}: should hold 1 to {MAX_PROMPTS} prompts, got {len(prompts)}")
    return prompts
