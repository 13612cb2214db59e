"""Run a checkpoint's multi-token-prediction head as its draft model.

The head reads the real model's hidden states. Every step leaves those in the pages that hold its keys and values, so
they come back with a cached prefix, and the head can catch up with a sequence whenever a guess is wanted.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from utilities.engine.capacity import Capacity
from utilities.engine.draft_model import DraftModel, DraftSequence
from utilities.engine.sequence import Sequence
from utilities.kernels.batch import PAGE_TOKENS, Batch, GivenRows
from utilities.kernels.interface import Backend, Step
from utilities.kernels.sampling import SampleKernel


class Tap:
    """Copies the rows that pass through it in a forward pass. Its address is fixed, as a CUDA graph needs."""

    def __init__(self, max_rows: int, width: int, backend: Backend) -> None:
        self.rows = torch.empty(max_rows, width, dtype=backend.dtype, device=backend.device)

    def __call__(self, x: Tensor) -> Tensor:
        self.rows[: len(x)] = x
        return x


class HiddenStateCache:
    """The real model's final hidden state at each token of its KV cache, by the pages of a group with no window."""

    def __init__(self, capacity: Capacity, width: int, backend: Backend) -> None:
        self.tap = Tap(capacity.step_limits.tokens, width, backend)
        self._group, self._groups = capacity.windows.index(None), len(capacity.windows)
        self._pages = self.tap.rows.new_empty(capacity.pages * self._groups, PAGE_TOKENS, width)

    def run_and_store(self, forward: Step, batch: Batch) -> Tensor:
        """Run a step whose hidden states pass through `tap`, store those, and return its logits."""
        logits = forward(batch)
        sequences = np.arange(len(batch.page_table)).repeat(np.diff(batch.first_rows))
        pages, places = np.divmod(batch.positions, PAGE_TOKENS)
        pages = batch.page_table[sequences, pages * self._groups + self._group]
        self._pages[torch.from_numpy(pages), torch.from_numpy(places)] = self.tap.rows[: len(places)]
        return logits

    def read(self, sequence: Sequence, start: int, end: int) -> Tensor:
        """Return those at some positions that earlier steps have computed."""
        pages, places = np.divmod(np.arange(start, end), PAGE_TOKENS)
        pages = np.array(sequence.cache.pages)[pages * self._groups + self._group]
        return self._pages[torch.from_numpy(pages), torch.from_numpy(places)]


class MtpDraftModel(DraftModel):
    """The head. Its row at one position takes the real model's hidden state there, and the token that follows.

    After a guess there is no such state yet, so it goes on from its own, which passes through `tap`.
    """

    skipped_tokens = 1
    keeps_guesses = False  # they are read again, with the real model's hidden states

    def __init__(
        self,
        forward: Step,
        sample: SampleKernel,
        capacity: Capacity,
        vocab_size: int,
        cost: float,
        hidden_states: HiddenStateCache,
        tap: Tap,
    ) -> None:
        super().__init__(forward, sample, capacity, vocab_size)
        self.cost = cost
        self._hidden_states = hidden_states
        self._tap = tap

    def follow(self, real: Sequence) -> DraftSequence:
        """The hidden states depend on the adapter, the images and the skipped token, so those enter the hashes."""
        caller = real.caller + real.tokens[0].to_bytes(4, "little")
        return replace(super().follow(real), adapter=real.adapter, caller=caller, images=real.images)

    def _given(self, sequence: DraftSequence, start: int, end: int) -> list[GivenRows]:
        follows_guess = start >= len(sequence.tokens)
        hidden = self._tap.rows[:1] if follows_guess else self._hidden_states.read(sequence.real, start, end)
        return [GivenRows(0, hidden.to(torch.float32, copy=True))]
