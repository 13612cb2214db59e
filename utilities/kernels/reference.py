"""The torch back end: the reference for every other, and the parts of it that the Triton back end reuses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.batch import PAGE_TOKENS, Batch, StepLimits
from utilities.kernels.interface import Activation, Attention, LoraWeights, Norm, Operations, Rope, Step
from utilities.quantization.formats import Projection
from utilities.quantization.int8 import widened

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
WIDENED_ELEMENTS = 1 << 20  # weights are widened in pieces that stay in the processor's cache
QUERIES_PER_CALL = 128  # bounds the [heads, queries, keys] bias of a long context


class TensorStorage:
    def __init__(self, device: torch.device, dtype: torch.dtype, compute_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.compute_dtype = compute_dtype

    def page_bytes(self, layers: int, attention: Attention) -> int:
        return layers * 2 * PAGE_TOKENS * attention.kv_heads * attention.head_dim * self.compute_dtype.itemsize

    def new_cache(self, layers: int, attention: Attention, pages: int) -> Sequence[Tensor]:
        """Per layer: [keys then values, slots, kv_heads, head_dim]."""
        shape = (layers, 2, pages * PAGE_TOKENS, attention.kv_heads, attention.head_dim)
        return torch.empty(shape, dtype=self.compute_dtype, device=self.device).unbind()

    def copy(self, projection: Projection) -> Projection:
        bias = None if projection.bias is None else projection.bias.to(self.device, self.compute_dtype, copy=True)
        if projection.scales is not None:  # already a copy
            return Projection(projection.weight.to(self.device), bias, projection.scales.to(self.device))
        weight = projection.weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        return Projection(weight, bias)


class TensorOperations:
    def __init__(self, token_ids: Tensor, positions: Tensor, sampled_rows: Tensor, dtype: torch.dtype) -> None:
        self._token_ids = token_ids
        self._positions = positions
        self._sampled_rows = sampled_rows
        self._dtype = dtype
        self._only_sampled = False  # the decoder drops the other rows once, for good

    def embed(self, tokens: Any, positions: Any | None) -> Tensor:
        x = widened(tokens.projection, self._token_ids, self._dtype)
        return x if positions is None else x + widened(positions.projection, self._positions, self._dtype)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return x.split_with_sizes(widths, dim=-1)

    def rotation(self, rope: Rope) -> Tensor:
        angles = self._positions[:, None] * rope.frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.scale

    def through(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x) if len(x) else x

    def keep_sampled(self, x: Tensor) -> Tensor:
        self._only_sampled = True
        return x.index_select(0, self._sampled_rows)


@dataclass(frozen=True)
class TorchMatrix:
    projection: Projection
    gate: Projection | None


class TorchBackend(TensorStorage):
    def __init__(self, device: torch.device, dtype: torch.dtype, compute_dtype: torch.dtype | None = None) -> None:
        # On most CPUs, torch's 16-bit arithmetic is both slower and less exact than widening the weights.
        super().__init__(device, dtype, compute_dtype or (torch.float32 if device.type == "cpu" else dtype))
        self.description = f"torch back end on {device}"
        self.samples_on_device = device.type != "cpu"

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> TorchMatrix:
        return TorchMatrix(self.copy(projection), gate and self.copy(gate))

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> list[LoraWeights | None]:
        return [
            lora_slot
            and LoraWeights(
                self.copy(lora_slot.down), self.copy(lora_slot.up), lora_slot.gate and self.copy(lora_slot.gate)
            )
            for lora_slot in lora_slots
        ]

    def compile(self, forward: Callable[[Operations], Tensor], limits: StepLimits) -> Step:
        @torch.no_grad()
        def run(batch: Batch) -> Tensor:
            return forward(TorchOperations(batch, self.device, self.compute_dtype))

        return run


class TorchOperations(TensorOperations):
    def __init__(self, batch: Batch, device: torch.device, dtype: torch.dtype) -> None:
        token_ids, positions, page_table, sampled_rows = (
            torch.from_numpy(array).to(device, torch.long)
            for array in (batch.token_ids, batch.positions, batch.page_table, batch.sampled_rows)
        )
        super().__init__(token_ids, positions, sampled_rows, dtype)
        self._batch = batch
        # [sequences, positions]: where in the cache each position of each sequence lives
        self._slots = (page_table[:, :, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=device)).flatten(1)
        self._new_slots = torch.cat([self._slots[sequence, positions[rows]] for sequence, rows in self._spans()])

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        runs: Tensor = x.float().unflatten(-1, (-1, len(norm.weight)))
        if norm.subtract_mean:
            runs = runs - runs.mean(-1, keepdim=True)
        runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
        return (runs if norm.bias is None else runs + norm.bias).flatten(-2).to(x.dtype)

    def linear(
        self,
        x: Tensor,
        matrix: TorchMatrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        def project(projection: Projection, part: str) -> Tensor:
            y = _multiply(x, projection)
            for run in self._batch.adapter_runs if lora_slot is not None else ():
                if lora := run.adapter[lora_slot]:
                    rows = run.sampled_rows if self._only_sampled else run.rows
                    y[rows] += _multiply(_multiply(x[rows], lora.down), getattr(lora, part))
            return y if scale == 1 and clip == math.inf else (y * scale).clamp(-clip, clip)

        activate = ACTIVATIONS[activation]
        y = project(matrix.projection, "up")
        y = activate(y) if matrix.gate is None else activate(project(matrix.gate, "gate")) * y
        return y if residual is None else y + residual

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        attention: Attention,
    ) -> Tensor:
        # [tokens, heads, head_dim]
        queries, keys, values = (x.unflatten(-1, (-1, attention.head_dim)) for x in (queries, keys, values))
        if rotation is not None:
            queries, keys = _rotate(queries, rotation), _rotate(keys, rotation)
        cache[0, self._new_slots] = keys
        cache[1, self._new_slots] = values
        outputs = [
            self._attend_span(queries[rows], sequence, rows, cache, attention) for sequence, rows in self._spans()
        ]
        return torch.cat(outputs).flatten(1)

    def _spans(self) -> Iterator[tuple[int, slice]]:
        for sequence, (first, end) in enumerate(pairwise(self._batch.first_rows.tolist())):
            for row in range(first, end, QUERIES_PER_CALL):
                yield sequence, slice(row, min(row + QUERIES_PER_CALL, end))

    def _attend_span(self, queries: Tensor, sequence: int, rows: slice, cache: Tensor, attention: Attention) -> Tensor:
        end = int(self._batch.positions[rows.stop - 1]) + 1
        window = attention.window or end
        begin = max(0, int(self._batch.positions[rows.start]) + 1 - window)
        keys, values = cache[:, self._slots[sequence, begin:end]].transpose(1, 2)  # [kv_heads, keys, head_dim]

        distance = self._positions[rows, None] - torch.arange(begin, end, device=queries.device)  # [queries, keys]
        mask = (distance >= 0) & (distance < window)
        if attention.slopes is not None:
            mask = torch.where(mask, -attention.slopes[:, None, None] * distance, -math.inf).to(queries.dtype)
        outputs = functional.scaled_dot_product_attention(
            queries.transpose(0, 1)[None], keys[None], values[None], mask, scale=attention.scale, enable_gqa=True
        )
        return outputs[0].transpose(0, 1)


def _multiply(x: Tensor, projection: Projection) -> Tensor:
    weight = projection.weight
    if weight.dtype == x.dtype:
        return functional.linear(x, weight, projection.bias)
    step = max(1, WIDENED_ELEMENTS // weight.shape[1])
    pieces = (widened(projection, slice(first, first + step), x.dtype) for first in range(0, len(weight), step))
    y = torch.cat([functional.linear(x, piece) for piece in pieces], dim=-1)
    return y if projection.bias is None else y + projection.bias


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cosines, sines = rotation[:, None].chunk(2, dim=-1)
    pairs = cosines.shape[-1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1).to(x.dtype)
