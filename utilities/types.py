"""The core types: what a host gives a service and gets back, and what the formats give the engine and get back."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar

from utilities.errors import RequestError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from utilities.lora.registry import LoadedAdapter
    from utilities.text.grammar.compiler import Grammar
    from utilities.text.reasoning import Reasoning

FinishReason: TypeAlias = Literal["length", "eos_token", "stop_sequence"]
# The kind of URL that a request was sent to. "anthropic" is either of the next two, when only a header tells of it.
Route: TypeAlias = Literal[
    "invocations",
    "openai",
    "responses",
    "anthropic",
    "messages",
    "count_tokens",
    "tgi",
    "generate",
    "generate_stream",
    "tokenize",
    "embeddings",
    "embed",
    "similarity",
    "rerank",
    "predict",
    "classify",
    "models",
]
POOLING_ROUTES: tuple[Route, ...] = ("embeddings", "embed", "similarity", "rerank", "predict", "classify")

Vectors: TypeAlias = "NDArray[np.float32]"  # [texts, dimensions]
Shared = TypeVar("Shared")

ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
COMPONENT_HEADER = "x-amzn-sagemaker-inference-component"
MAX_TOP_LOGPROBS = 20  # alternatives for one token, as at OpenAI


@dataclass(frozen=True)
class Sampling:
    """How to choose the next token. The defaults change nothing, and temperature 0 is greedy."""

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
    banned_sequences: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the generated ones never contain
    seed: tuple[int, ...] | None = None  # the client's seed and the sequence's number


@dataclass(frozen=True)
class Stopping:
    """When a sequence ends."""

    max_new_tokens: int
    min_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    keep_stop_string: bool = False
    max_time: float | None = None  # seconds from arrival


@dataclass(frozen=True, eq=False)
class Beams:
    """The settings of one beam search, compared by identity.

    Requests that hold the same instance share the search: the first gets the best beam, and the second the next best.
    """

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image in a prompt: the tokens that stand for it, and what the vision tower computes their embeddings from."""

    digest: bytes  # of all that `inputs` depend on
    positions: tuple[int, ...]  # of those tokens, in order. Others may lie between them, such as the ends of its rows
    inputs: Mapping[str, Tensor]  # what transformers' image processor returns for this image alone

    @property
    def span(self) -> range:
        return range(self.positions[0], self.positions[-1] + 1)


class RequestGroup:
    """Joins the sequences of one client's request. They share one turn in the engine's queue, and their set-up."""

    def __init__(self, arrival_time: float | None = None) -> None:
        self.arrival_time = arrival_time or time.monotonic()  # its deadline counts from here
        self.start_time: float | None = None  # when the scheduler first put any of its tokens in a step
        self._shared: dict[str, tuple[object, Any]] = {}

    def share(self, name: str, make: Callable[[], Shared], source: object = None) -> Shared:
        """Return what the first sequence to ask for this name made.

        If that depends on a `source` that differs between sequences, such as the prompt, only the latest is kept.
        """
        if name not in self._shared or self._shared[name][0] is not source:
            self._shared[name] = source, make()
        value: Shared = self._shared[name][1]
        return value


@dataclass(frozen=True, eq=False)
class Request:
    """One sequence to generate. A client's request with several prompts or return sequences makes several."""

    prompt: tuple[int, ...]
    stopping: Stopping
    sampling: Sampling = field(default_factory=Sampling)
    logprobs: int | None = None  # how many alternatives to report for each token; None for no log-probabilities
    skip_special_tokens: bool = True
    scores_prompt: bool = False  # whether the prompt's tokens get log-probabilities too
    prompt_logprobs: int = 0  # if so, how many alternatives to report for each
    grammar: Grammar | None = None
    reasoning: Reasoning | None = None  # set if the reply may begin with a thought
    beams: Beams | None = None
    adapter: LoadedAdapter | None = None
    caller: bytes = b""  # it shares cached pages only with requests that have the same one
    source: tuple[int, ...] = ()  # the encoder's input, if there is one; `prompt` is then only the decoder's start
    group: RequestGroup = field(default_factory=RequestGroup)
    number: int = 0  # its place in the group
    images: tuple[PromptImage, ...] = ()  # in the prompt's order

    @property
    def input_length(self) -> int:
        """The number of tokens that the client sent."""
        return len(self.source or self.prompt)


class Text(NamedTuple):
    """A text, or a pair of texts, as a model that pools takes it."""

    token_ids: list[int]
    type_ids: Sequence[int] = ()  # with none, they are all 0
    unpooled: int = 0  # how many of the first tokens the pooling leaves out


@dataclass(frozen=True, eq=False, kw_only=True)
class PoolingRequest(Request):
    """All the texts of a client's request for vectors or scores. It has no prompt, and generates nothing."""

    texts: Sequence[Text]
    prompt: tuple[int, ...] = ()
    stopping: Stopping = Stopping(max_new_tokens=0)


class Token(NamedTuple):
    """A token as it is reported to a client."""

    id: int
    text: str
    special: bool
    logprob: float | None = None
    top_logprobs: tuple[Token, ...] = ()


class Generated(NamedTuple):
    """The event of one generated token.

    `token.text` is the newly released text. It is empty while a partial character or a possible stop string is held
    back, so the texts of all the tokens join to the whole output. A thought is no part of that.
    """

    request: Request
    token: Token
    finish_reason: FinishReason | None = None
    prompt_tokens: tuple[Token, ...] = ()  # with the first token, if the request scores its prompt
    cached_tokens: int = 0  # with the first token: how much of the prompt was not computed again
    reasoning: str | None = None  # the newly released text of the thought, if the token is in one
    stop_string: str | None = None  # the one that ended the request, if any


@dataclass(frozen=True)
class Failed:
    """The event that ends a request with an error."""

    request: Request
    error: RequestError


class Pooled(NamedTuple):
    """The one event of a `PoolingRequest` that succeeds."""

    request: Request
    vectors: Vectors


Event: TypeAlias = Generated | Failed
EngineEvent: TypeAlias = Event | Pooled


@dataclass(frozen=True)
class RawRequest:
    """An HTTP request, as any host passes it to a service."""

    body: bytes | None  # None for a form, of which DJL keeps only the fields
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    route: Route = "invocations"  # DJL does not tell us the URL, so there it is only what the headers show
    client_left: threading.Event = field(default_factory=threading.Event, compare=False)  # set by a host that can tell


class Chunk(NamedTuple):
    """A whole reply, or one record of a stream. Only a reply's first chunk has the fields after `last`."""

    data: str
    last: bool = True
    headers: Mapping[str, str] = MappingProxyType({})
    error: RequestError | None = None
    failure_record: str = ""  # what should end the stream if this process dies

    @property
    def status(self) -> int:
        return self.error.status if self.error else 200


Send: TypeAlias = Callable[[Chunk], None]
Cancel: TypeAlias = Callable[[], None]


def wait_for_chunks(submit: Callable[[Send], Cancel]) -> Iterator[Chunk]:
    """Submit a request at once, and return a blocking iterator of its chunks. Closing that cancels the request."""
    queue: SimpleQueue[Chunk] = SimpleQueue()
    cancel = submit(queue.put)

    def read_chunks() -> Iterator[Any]:
        try:
            yield None  # Closing a generator that has not started would skip its `finally`.
            while True:
                chunk = queue.get()
                yield chunk
                if chunk.last:
                    return
        finally:
            cancel()

    chunks = read_chunks()
    next(chunks)
    return chunks
