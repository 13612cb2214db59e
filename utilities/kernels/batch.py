"""What one step computes, as flat arrays. It imports no torch, so the scheduler can use it."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

PAGE_TOKENS = 32  # the tokens in one page of the KV cache
MAX_SCORED_ROWS = 64  # the prompt tokens whose log-probabilities one step can compute
NO_STATE = -1
ROPE_AXES = 3  # of M-RoPE: time, height and width

Adapter: TypeAlias = Any  # a LoRA adapter's weights, in the form that `Backend.load_adapter` returns
Index = TypeVar("Index", int, NDArray[np.int32], "Tensor")


class StateAccess(NamedTuple):
    """Where a step finds one sequence's recurrent state, and where it leaves it. Each state is a list of pages."""

    loaded: Sequence[int]  # with no pages, the state is zeros
    saved: Mapping[int, Sequence[int]]  # by how many of the entry's tokens it has seen. The last may be `loaded`


class GivenRows(NamedTuple):
    """Activations that a step is given for some consecutive tokens, such as the embeddings of an image."""

    first: int  # the first of those tokens, counted within the entry or the batch that has them
    values: Tensor  # fp32 [tokens, width], on any device


class BatchEntry(NamedTuple):
    """Consecutive tokens of one sequence: a chunk of its prompt, or its newest token and any draft tokens."""

    token_ids: Sequence[int]  # where a negative one, from `pending_token`, is still being sampled
    start: int  # the position of the first token
    # The page tables of all cache groups, interleaved: group g has its nth page at `n * groups + g`. Entries behind a
    # group's window must not be read.
    pages: Sequence[int]
    sampled: int  # how many of the last tokens need logits
    adapter: Adapter | None = None
    long_context: bool = False  # whether the whole sequence is longer than `Rope.long_after`
    state: StateAccess | None = None
    given: Sequence[GivenRows] = ()
    rope_offsets: NDArray[np.int32] | None = None  # as in `Batch`, or None for zeros
    # Runs of positions whose tokens see each other, in the layers that look ahead. None may go on past this entry.
    spans: Sequence[range] = ()
    token_types: Sequence[int] | None = None  # these two are as in `Batch`, or None for zeros and for the positions
    position_ids: Sequence[int] | NDArray[np.int32] | None = None


class AdapterRun(NamedTuple):
    """The rows of neighbouring sequences that use the same LoRA adapter."""

    adapter: Adapter
    rows: slice
    sampled_rows: slice  # counted among the sampled rows alone


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence, with no padding. Each token is a row, in prefill and decode alike."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    first_rows: NDArray[np.int32]  # [sequences + 1], like flash-attn's cu_seqlens
    page_table: NDArray[np.int32]  # [sequences, pages of the longest * groups]
    sampled_rows: NDArray[np.int32]  # the rows whose logits are wanted
    long_context: NDArray[np.int32]  # [tokens]: 1 in the rows that take LongRoPE's long frequencies, and otherwise 0
    state_pages: NDArray[np.int32]  # of one recurrent state after another. The next two say where each begins in it
    loaded_states: NDArray[np.int32]  # [sequences]: the state before its first row, or NO_STATE for zeros
    saved_states: NDArray[np.int32]  # [tokens]: where the state after this row goes, or NO_STATE
    rope_offsets: NDArray[np.int32]  # [tokens, ROPE_AXES]: what M-RoPE adds to the position, on each axis
    last_seen: NDArray[np.int32]  # [tokens]: the last position that a row may see. Outside a span it is its own
    token_types: NDArray[np.int32]  # [tokens]: its row in a table of token types
    position_ids: NDArray[np.int32]  # [tokens]: its row in a table of learned positions
    given: Sequence[GivenRows] = ()
    adapter_runs: Sequence[AdapterRun] = ()
    previous_tokens: Tensor | None = None  # on the device: those of the step before, if any token is pending

    @classmethod
    def of(cls, entries: Sequence[BatchEntry]) -> Batch:
        """Flatten the entries into one batch, in their order."""
        columns = [list(map(attrgetter(name), entries)) for name in BatchEntry._fields]
        token_lists, starts, page_lists, sampled, adapters, long_context, states, *optional_columns = columns
        given, rope_offsets, spans, token_types, position_ids = optional_columns
        lengths = np.fromiter(map(len, token_lists), np.int32)
        first_rows = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
        rows = np.arange(first_rows[-1], dtype=np.int32)
        positions = rows + (np.array(starts, np.int32) - first_rows[:-1]).repeat(lengths)
        first_sampled_rows = first_rows[1:] - np.array(sampled, np.int32)
        state_pages, loaded_states, saved_states = _list_states(states, first_rows)
        return cls(
            token_ids=np.fromiter(chain.from_iterable(token_lists), np.int32),
            positions=positions,
            first_rows=first_rows,
            page_table=_stack_page_tables(page_lists),
            sampled_rows=rows[rows >= first_sampled_rows.repeat(lengths)],
            long_context=np.array(long_context, np.int32).repeat(lengths),
            state_pages=state_pages,
            loaded_states=loaded_states,
            saved_states=saved_states,
            rope_offsets=_fill_rows(np.zeros((len(rows), ROPE_AXES), np.int32), rope_offsets, first_rows),
            last_seen=_find_last_seen(entries, positions, first_rows) if any(spans) else positions,
            token_types=_fill_rows(np.zeros_like(rows), token_types, first_rows),
            position_ids=_fill_rows(positions.copy(), position_ids, first_rows),
            given=[
                GivenRows(int(first_rows[sequence]) + first, values)
                for sequence, runs in enumerate(given)
                for first, values in runs
            ],
            adapter_runs=_find_adapter_runs(entries) if adapters.count(None) < len(adapters) else (),
        )

    def with_tokens_on_host(self) -> Batch:
        """Return the batch with its pending tokens filled in, which waits for the step that samples them."""
        if self.previous_tokens is None:
            return self
        token_ids = self.token_ids.copy()
        is_pending = token_ids < 0
        token_ids[is_pending] = self.previous_tokens.cpu().numpy()[pending_token(token_ids[is_pending])]
        return replace(self, token_ids=token_ids, previous_tokens=None)


def pending_token(row: Index) -> Index:
    """Return the id that stands for the token which the previous step samples in this row. It is its own inverse."""
    return -1 - row


def _stack_page_tables(page_lists: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """Return the page tables as rows of one matrix. A sequence keeps its table as an `array`, which is copied whole."""
    pages = array("i")
    for page_list in page_lists:
        pages.extend(page_list)
    counts = np.fromiter(map(len, page_lists), np.int32)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(table.shape[1]) < counts[:, None]] = np.frombuffer(pages, np.int32)
    return table


def _fill_rows(
    defaults: NDArray[np.int32], by_sequence: Sequence[Any], first_rows: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Overwrite the rows of each sequence that has values of its own."""
    for sequence, values in enumerate(by_sequence):
        if values is not None:
            defaults[first_rows[sequence] : first_rows[sequence + 1]] = values
    return defaults


def _find_last_seen(
    entries: Sequence[BatchEntry], positions: NDArray[np.int32], first_rows: NDArray[np.int32]
) -> NDArray[np.int32]:
    last_seen = positions.copy()
    for entry, rows in zip(entries, np.split(last_seen, first_rows[1:-1]), strict=True):
        for span in entry.spans:
            rows[max(span.start - entry.start, 0) : max(span.stop - entry.start, 0)] = span.stop - 1
        if rows[-1] >= entry.start + len(rows):  # the kernels would read pages that it does not have
            raise ValueError("A span goes on past the end of its entry")
    return last_seen


def _list_states(
    accesses: Sequence[StateAccess | None], first_rows: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """Return a batch's `state_pages`, `loaded_states` and `saved_states`."""
    pages = array("i")
    loaded, saved = np.full(len(accesses), NO_STATE, np.int32), np.full(first_rows[-1], NO_STATE, np.int32)
    for sequence, access in enumerate(accesses):
        if access is None:
            continue
        if access.loaded:
            loaded[sequence] = len(pages)
            pages.extend(access.loaded)
        for tokens, state in access.saved.items():
            saved[first_rows[sequence] + tokens - 1] = len(pages)
            pages.extend(state)
    return np.array(pages, np.int32), loaded, saved


@dataclass(frozen=True)
class StepLimits:
    """Upper bounds on any batch, from which a back end sizes its buffers."""

    tokens: int
    sequences: int
    pages: int  # of one cache group. A shared page counts once for each sequence that uses it
    groups: int = 1
    state_pages: int = 0  # of one recurrent state
    given_width: int = 0  # of any `GivenRows`
    samples_every_row: bool = False

    @property
    def sampled(self) -> int:
        return self.tokens if self.samples_every_row else self.sequences + MAX_SCORED_ROWS


def _find_adapter_runs(entries: Sequence[BatchEntry]) -> list[AdapterRun]:
    runs = []
    rows = sampled_rows = slice(0, 0)
    for _, group in groupby(entries, key=lambda entry: id(entry.adapter)):
        neighbours = list(group)
        rows = slice(rows.stop, rows.stop + sum(len(entry.token_ids) for entry in neighbours))
        sampled_rows = slice(sampled_rows.stop, sampled_rows.stop + sum(entry.sampled for entry in neighbours))
        if neighbours[0].adapter is not None:
            runs.append(AdapterRun(neighbours[0].adapter, rows, sampled_rows))
    return runs
