"""The engine's units of work: a sequence of tokens, its share of one step, and the task that owns it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from utilities.engine.cache.pages import PageTable, new_page_table, pages_for
from utilities.engine.cache.prefix_cache import hash_page
from utilities.engine.sampling.types import SamplingResult, SamplingRow
from utilities.engine.speculative import Proposer
from utilities.kernels.batch import PAGE_TOKENS
from utilities.types import Generated, Request, RequestGroup

if TYPE_CHECKING:
    from utilities.lora.registry import LoadedAdapter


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

    # The engine writes this while it schedules a step before the last one has ended.
    pending_row: int | None = None  # the row in which the last step samples this sequence's next token

    # Only the scheduler and its `KVCacheManager` write these, or in a draft model's copy, its proposer.
    pages: PageTable = field(default_factory=new_page_table)
    freed_pages: int = 0  # how many of its first entries are placeholders, for pages behind the sliding window
    computed: int = 0  # how many tokens have had their keys and values stored, counting those that are scheduled
    cached_tokens: int = 0  # how many of the computed tokens came from the prefix cache
    registered_pages: int = 0  # how many of `pages` have been offered to the prefix cache
    waiting_children: int = 0  # how many sequences with this parent have yet to inherit its pages
    long_context: bool = False  # whether it is computed with LongRoPE's long frequencies
    round: int = 0  # its place in the queue, while it waits
    times_overtaken: int = 0  # by shorter sequences, while it is first in the queue and lacks pages
    turn_start: int = 0  # the step at which it last joined the batch
    prefilled_length: int = 0  # how many tokens it had when it last started from nothing

    _page_hashes: list[bytes] = field(default_factory=list)

    @classmethod
    def for_request(cls, request: Request, tokens: list[int], task: Task, parent: Sequence | None = None) -> Sequence:
        sequence = cls(
            tokens,
            task,
            request.source,
            request.adapter,
            request.caller,
            parent=parent,
            group=request.group,
            number=request.number,
        )
        if parent:
            sequence._page_hashes = parent._page_hashes.copy()
        return sequence

    @property
    def length(self) -> int:
        """The number of its tokens, with any that is pending."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def uncomputed(self) -> int:
        return self.length - self.computed

    @property
    def held_pages(self) -> PageTable:
        return self.pages[self.freed_pages :]

    @property
    def missing_pages(self) -> int:
        """How many more pages it takes to hold all of the tokens."""
        return max(pages_for(self.length) - len(self.pages), 0)

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed."""
        return self.length - 1 - self.prompt_logprobs_left

    def switch_to_long_context(self) -> None:
        """Take LongRoPE's long frequencies from here on. The sequence must have nothing computed."""
        self.long_context = True
        self._page_hashes.clear()

    def page_hash(self, index: int) -> bytes:
        """Return a hash of a full page's caller, and all it depends on: the adapter, RoPE and the tokens so far."""
        hashes = self._page_hashes
        while len(hashes) <= index:
            root_hash = self.caller + (self.adapter.digest if self.adapter else b"")
            if self.long_context:
                root_hash += b"long context"
            start = len(hashes) * PAGE_TOKENS
            hashes.append(hash_page(hashes[-1] if hashes else root_hash, self.tokens[start : start + PAGE_TOKENS]))
        return hashes[index]


class ScheduledSequence(NamedTuple):
    """What a step computes of one sequence: the tokens from `start` up to `end`, then any draft tokens."""

    sequence: Sequence
    start: int
    end: int
    logit_rows: int  # how many of the last rows need logits, the rows of draft tokens included
    draft_tokens: tuple[int, ...] = ()


class Task(Protocol):
    """Produces the output of its requests by keeping sequences in the scheduler.

    `GenerationTask` has one request and one sequence. `BeamSearch` may have several of each.
    """

    requests: list[Request]
    max_length: int  # a sequence that is shorter goes on with the token that is sampled for it. For beams it is 0.

    @property
    def sequences(self) -> list[Sequence]:
        """Every sequence that the engine must remove from the scheduler when the task ends."""

    def sampling_rows(self, scheduled: ScheduledSequence) -> list[SamplingRow]:
        """Say how to sample each of the `scheduled.logit_rows` rows of logits. Earlier steps are recorded by now."""

    def record(self, scheduled: ScheduledSequence, results: list[SamplingResult]) -> list[Generated]:
        """Take the result of each of those rows, and return the events that follow. Raise one that is an error."""
