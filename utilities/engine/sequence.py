"""The engine's units of work: a sequence of tokens, its share of one step, and the task that owns it."""

from __future__ import annotations

from array import array
from collections import abc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from utilities.engine.sampling.types import SamplingRow
from utilities.kernels.batch import StateAccess
from utilities.types import EngineEvent, PromptImage, Request, RequestGroup

if TYPE_CHECKING:
    from utilities.engine.images import ImageRows
    from utilities.lora.registry import LoadedAdapter


@dataclass(slots=True)
class CacheState:
    """What the KV cache holds of one sequence. Only the `KVCacheManager` writes it."""

    pages: array[int] = field(default_factory=lambda: array("i"))  # as in `BatchEntry`, so no step has to convert it
    window_end: int = 0  # each group has freed what lies behind the window before this page
    cached_tokens: int = 0  # how many of the computed tokens came from the prefix cache
    registered_pages: int = 0  # how many of each group's pages have been offered to the prefix cache
    shared_pages: int = 0  # with several groups or a state: how many of its first pages an earlier prompt had too
    page_hashes: list[bytes] = field(default_factory=list)
    waiting_children: int = 0  # how many sequences with this parent have yet to inherit its pages
    long_context: bool = False  # whether it is computed with LongRoPE's long frequencies
    states: dict[int, array[int]] = field(default_factory=dict)  # of a hybrid: each one's pages, by its position
    last_snapshot: int = 0  # how many pages precede the last snapshot that it gave to the prefix cache


@dataclass(eq=False, slots=True)
class Sequence:
    """A list of tokens, and the pages that hold the keys and values computed for them so far.

    Prefill, decode and recovery from preemption are all the same state: some tokens are not computed yet.
    """

    # The task writes these.
    tokens: list[int]  # the prompt, then the generated tokens
    task: Task
    source: tuple[int, ...] = ()  # the encoder's input, for an encoder-decoder model
    adapter: LoadedAdapter | None = None
    caller: bytes = b""
    prompt_logprobs_left: int = 0  # how many tokens at the end of the prompt still need their log-probability
    proposer: Proposer | None = None  # proposes draft tokens, if the request allows speculative decoding
    parent: Sequence | None = None  # in beam search, the paused sequence that this one extends by one token
    group: RequestGroup | None = None
    number: int = 0  # its place in the group
    prompt_length: int = 0
    forks: bool = False  # whether it may become a parent
    images: tuple[PromptImage, ...] = ()
    spans: abc.Sequence[range] = ()  # as in `BatchEntry`. No step ends inside one
    token_types: abc.Sequence[int] = ()  # these two are of a text that is pooled
    unpooled: int = 0

    # The engine writes this while it schedules a step before the last one has ended.
    pending_row: int | None = None  # the row in which the last step samples this sequence's next token

    # Only the scheduler and its parts write these, or in a draft model's copy, its proposer.
    computed: int = 0  # how many tokens have had their keys and values stored, counting those that are scheduled
    cache: CacheState = field(default_factory=CacheState)
    image_rows: ImageRows | None = None  # if it has images

    @classmethod
    def for_request(cls, request: Request, tokens: list[int], task: Task, parent: Sequence | None = None) -> Sequence:
        return cls(
            tokens,
            task,
            request.source,
            request.adapter,
            request.caller,
            parent=parent,
            group=request.group,
            number=request.number,
            prompt_length=len(request.prompt),
            forks=request.beams is not None,
            images=request.images,
        )

    @property
    def length(self) -> int:
        """The number of its tokens, with any that is pending."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed."""
        return self.length - 1 - self.prompt_logprobs_left

    def state_access(self, start: int, end: int) -> StateAccess | None:
        """Return where a step over these positions loads and saves the recurrent state, if the model has one."""
        states = self.cache.states
        if not states:
            return None
        # A state that is updated in place is already listed under its new position.
        loaded = (states.get(start) or states[self.computed]) if start else ()
        return StateAccess(
            loaded, {position - start: states[position] for position in states if start < position <= end}
        )


class ScheduledSequence(NamedTuple):
    """What a step computes of one sequence: the tokens from `start` up to `end`, then any draft tokens."""

    sequence: Sequence
    start: int
    end: int
    logit_rows: int  # how many of the last rows need logits, the rows of draft tokens included
    draft_tokens: tuple[int, ...] = ()


class Proposer(Protocol):
    """Guesses one sequence's next tokens. A wrong guess costs time, and changes nothing else."""

    proposes_every_step: bool  # then it gets an even share of a step's draft tokens, and otherwise all that are left

    def propose(self, tokens: list[int], max_tokens: int, batch_size: int) -> tuple[int, ...]:
        """Return up to `max_tokens` draft tokens. `tokens` must extend those of the previous call."""

    def release(self) -> None:
        """Free what is held for the sequence, which has ended or been preempted."""


class Task(Protocol):
    """Produces the output of its requests by keeping sequences in the scheduler.

    `GenerationTask` has one request and one sequence. `BeamSearch` may have several of each. `PoolingTask` has one
    request, and a sequence for each of its texts.
    """

    requests: list[Request]
    max_length: int  # a sequence that is shorter goes on with the token that is sampled for it. For beams it is 0.

    @property
    def sequences(self) -> list[Sequence]:
        """Every sequence that the engine must remove from the scheduler when the task ends."""

    def sampling_rows(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        """Say how to sample each of the `scheduled.logit_rows` rows of logits. Earlier steps are recorded by now."""

    def record(self, scheduled: ScheduledSequence, results: list[Any]) -> abc.Sequence[EngineEvent]:
        """Take the result of each of those rows, and return the events that follow. Raise one that is an error."""
