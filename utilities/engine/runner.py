"""Run the decoder on a step's work."""

from __future__ import annotations

from functools import partial
from itertools import accumulate

import numpy as np

from utilities.engine.capacity import Capacity
from utilities.engine.sequence import Work
from utilities.kernels.interface import Backend, Batch, Logits
from utilities.model.decoder import Decoder


class DecoderRunner:
    def __init__(self, decoder: Decoder, backend: Backend, capacity: Capacity) -> None:
        cache = backend.new_cache(decoder.spec.layers, decoder.spec.attention, capacity.pages)
        forward = partial(decoder.forward, cache=cache)
        self._forward = backend.compile(forward, capacity.step_tokens, capacity.sequences)

    def __call__(self, step: list[Work]) -> Logits:
        """One row of logits for each piece of work that is sampled, in order."""
        return self._forward(flatten(step))


def flatten(step: list[Work]) -> Batch:
    first_rows = [0, *accumulate(work.end - work.start for work in step)]
    page_table = np.zeros((len(step), max(len(work.sequence.pages) for work in step)), np.int32)
    for row, work in zip(page_table, step, strict=True):
        row[: len(work.sequence.pages)] = work.sequence.pages
    as_array = partial(np.array, dtype=np.int32)
    return Batch(
        token_ids=as_array([token for work in step for token in work.sequence.tokens[work.start : work.end]]),
        positions=as_array([position for work in step for position in range(work.start, work.end)]),
        first_rows=as_array(first_rows),
        page_table=page_table,
        sampled_rows=as_array([end - 1 for work, end in zip(step, first_rows[1:], strict=True) if work.is_sampled]),
    )
