"""The core types: what a host gives a service and gets back, and what the formats give the engine and get back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal, TypeAlias

from utilities.errors import RequestError

if TYPE_CHECKING:
    from utilities.lora.registry import LoadedAdapter
    from utilities.text.grammar import Grammar

FinishReason: TypeAlias = Literal["length", "eos_token", "stop_sequence"]


ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"

Route: TypeAlias = Literal["invocations", "openai", "tgi", "generate", "generate_stream"]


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
    top_logprobs: tuple[Token, ...] = ()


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


@dataclass(frozen=True)
class RawRequest:
    body: bytes | None  # None for a form, of which DJL keeps only the fields
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    route: Route = "invocations"  # all that DJL ever shows


@dataclass(frozen=True)
class Chunk:
    """A whole reply, or one record of a stream. Only a reply's first chunk has headers or an error."""

    data: str
    last: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)
    error: RequestError | None = None

    @property
    def status(self) -> int:
        return self.error.status if self.error else 200


Send: TypeAlias = Callable[[Chunk], None]
Cancel: TypeAlias = Callable[[], None]


def wait_for_chunks(start: Callable[[Send], Cancel]) -> Iterator[Chunk]:
    """Starts at once, and blocks only when read. A reader that leaves early cancels the work."""
    queue: SimpleQueue[Chunk] = SimpleQueue()
    cancel = start(queue.put)

    def read() -> Iterator[Chunk]:
        try:
            while not (chunk := queue.get()).last:
                yield chunk
            yield chunk
        finally:
            cancel()

    return read()
