"""The recurrent operations in plain torch, one sequence and one token at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
from einops import einsum, rearrange, repeat
from torch import Tensor
from torch.nn import functional

from utilities.kernels.batch import NO_STATE, Batch
from utilities.kernels.interface import UNIT_LENGTH_EPS, Convolution, LayerCache, Scan


def convolve(x: Tensor, convolution: Convolution, cache: LayerCache, batch: Batch) -> Tensor:
    """Return the convolution in fp32, before its activation. The state is the last inputs, [taps, channels]."""
    channels, _, taps = convolution.weight.shape
    states = _States(cache, batch, (taps, channels))
    outputs = []
    for sequence, rows in _sequences(batch):
        inputs = torch.cat([states.load(sequence), x[rows.start : rows.stop]])
        windows = inputs[1:].unfold(0, taps, 1)  # [tokens, channels, taps]
        outputs.append((windows * convolution.weight[:, 0]).sum(-1))
        for row, window in zip(rows, windows, strict=True):
            states.save(row, window.T)
    y = torch.cat(outputs)
    return y if convolution.bias is None else y + convolution.bias


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    strengths: Tensor | None,
    scan: Scan,
    cache: LayerCache,
    batch: Batch,
) -> Tensor:
    """Return the scan's outputs in fp32."""
    sharing = scan.heads // scan.key_heads
    queries, keys = (
        repeat(x.float(), "token (head dim) -> token (head copy) dim", dim=scan.key_dim, copy=sharing)
        for x in (queries, keys)
    )
    values = rearrange(values.float(), "token (head dim) -> token head dim", dim=scan.value_dim)
    steps = functional.softplus(steps.float() + scan.step_bias)[..., None]  # [tokens, heads, 1]
    decays = torch.exp(-scan.log_rates.exp()[:, None] * steps)
    if strengths is not None:
        queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + UNIT_LENGTH_EPS) for x in (queries, keys))
        queries, strengths = queries * scan.key_dim**-0.5, strengths.float().sigmoid()[..., None]

    states = _States(cache, batch, (scan.heads, scan.key_dim, scan.value_dim))
    outputs = torch.empty_like(values)
    for sequence, rows in _sequences(batch):
        state = states.load(sequence)
        for row in rows:
            state *= decays[row, :, None]
            if strengths is None:
                update = steps[row] * values[row]
            else:
                update = strengths[row] * (values[row] - _recall(state, keys[row]))
            state.addcmul_(keys[row, :, :, None], update[:, None])
            outputs[row] = _recall(state, queries[row])
            states.save(row, state)
    return (outputs if scan.skip is None else outputs + scan.skip[:, None] * values).flatten(1)


def _recall(state: Tensor, keys: Tensor) -> Tensor:
    return einsum(keys, state, "head key, head key value -> head value")


def _sequences(batch: Batch) -> Iterator[tuple[int, range]]:
    return enumerate(range(first, end) for first, end in pairwise(batch.first_rows.tolist()))


class _States:
    """Loads and saves one operation's part of a batch's states."""

    def __init__(self, cache: LayerCache, batch: Batch, shape: tuple[int, ...]) -> None:
        self._memory, self._batch, self._shape = cache.tensor, batch, torch.Size(shape)
        page_size = cache.tensor[0].numel()
        first_page, first = divmod(cache.offset, page_size)
        self._elements = slice(first, first + self._shape.numel())  # within the pages that the part touches
        self._pages = slice(first_page, first_page + -(-self._elements.stop // page_size))

    def load(self, sequence: int) -> Tensor:
        state = self._batch.loaded_states[sequence]
        if state == NO_STATE:
            return self._memory.new_zeros(self._shape)
        return self._memory[self._pages_of(state)].flatten()[self._elements].view(self._shape)

    def save(self, row: int, value: Tensor) -> None:
        """Save the state after a row, if the batch asks for that."""
        if (state := self._batch.saved_states[row]) != NO_STATE:
            pages = self._pages_of(state)
            contents = self._memory[pages].contiguous()
            contents.view(-1)[self._elements] = value.flatten()
            self._memory[pages] = contents

    def _pages_of(self, state: int) -> list[int]:
        pages: list[int] = self._batch.state_pages[state:][self._pages].tolist()
        return pages
