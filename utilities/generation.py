"""The types that the formats and the engine share: a `Request` goes in, and `Event`s come out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias

from utilities.errors import RequestError

if TYPE_CHECKING:
    from utilities.model.adapters import LoadedAdapter
    from utilities.model.grammar import Grammar

FinishReason: TypeAlias = Literal["length", "eos_token", "stop_sequence"]


@dataclass(frozen=True)
class Sampling:
    """How to pick the next token. The defaults change nothing, and temperature 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Stopping:
    max_new_tokens: int
    min_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    keep_stop_string: bool = False
    max_time: float | None = None  # seconds from arrival


@dataclass(frozen=True, eq=False)
class Beams:
    """One beam search. The requests that share this object get its best results, in the order that they came."""

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence to generate. A call with several prompts or return sequences makes several."""

    prompt: tuple[int, ...]
    stopping: Stopping
    sampling: Sampling = field(default_factory=Sampling)
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one's log-probability
    skip_special_tokens: bool = True
    scores_prompt: bool = False
    grammar: Grammar | None = None
    beams: Beams | None = None
    adapter: LoadedAdapter | None = None
    source: tuple[int, ...] = ()  # for an encoder-decoder model, whose `prompt` is only the decoder's start


@dataclass(frozen=True)
class Token:
    id: int
    text: str
    special: bool
    logprob: float | None = None
    likeliest: tuple[Token, ...] = ()


@dataclass(frozen=True)
class Generated:
    """One more token. Its text is what became safe to show, so a request's texts join to its whole answer."""

    request: Request
    token: Token
    finish_reason: FinishReason | None = None
    prompt_tokens: tuple[Token, ...] = ()  # with the first token, if the request scores its prompt
    cached_tokens: int = 0  # with the first token: how much of the prompt was not computed again


@dataclass(frozen=True)
class Failed:
    request: Request
    error: RequestError


Event: TypeAlias = Generated | Failed
