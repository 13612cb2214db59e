"""The torch back end: every operation in its plainest form, on any device.

It is the reference that the other back ends are checked against.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from utilities.kernels import reference_recurrence, reference_sampler
from utilities.kernels.batch import PAGE_TOKENS, Batch, StepLimits
from utilities.kernels.interface import (
    DOWN_SLOT,
    SLOTS_PER_EXPERT,
    SWIGLU_LIMIT,
    UP_SLOT,
    Activation,
    Attention,
    Convolution,
    ExpertWeights,
    LayerCache,
    LoraWeights,
    Norm,
    Operations,
    Routing,
    Scan,
    Step,
)
from utilities.kernels.sampling import SampleKernel
from utilities.kernels.tensor_ops import (
    ACTIVATIONS,
    ROW_FIELDS,
    TensorOperations,
    TensorStorage,
    apply_projection,
    apply_rope,
    apply_soft_cap,
    route,
)
from utilities.quantization.formats import Projection

MAX_SPAN_QUERIES = 128  # bounds the [heads, queries, keys] mask of a long context


@dataclass(frozen=True)
class TorchMatrix:
    projection: Projection
    gate: Projection | None


@dataclass(frozen=True)
class TorchExperts:
    router: TorchMatrix
    experts: Sequence[tuple[TorchMatrix, TorchMatrix]]  # up, with any gate, and down


class TorchBackend(TensorStorage):
    """Runs each operation as it is called."""

    def __init__(self, device: torch.device, dtype: torch.dtype, compute_dtype: torch.dtype | None = None) -> None:
        # On most CPUs, torch's 16-bit arithmetic is both slower and less exact than converting the weights to fp32.
        super().__init__(device, dtype, compute_dtype or (torch.float32 if device.type == "cpu" else dtype))
        self.description = f"torch back end on {device}"
        self.sample: SampleKernel = reference_sampler.sample
        self.takes_pending_tokens = False

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> TorchMatrix:
        return TorchMatrix(self.copy(projection), self.copy(gate) if gate else None)

    def load_experts(self, router: Projection, experts: Iterable[ExpertWeights]) -> TorchExperts:
        copies = [(self.load_matrix(expert.up, expert.gate), self.load_matrix(expert.down)) for expert in experts]
        return TorchExperts(self.load_matrix(router), copies)

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> list[LoraWeights | None]:
        def load(lora: LoraWeights) -> LoraWeights:
            return LoraWeights(self.copy(lora.down), self.copy(lora.up), self.copy(lora.gate) if lora.gate else None)

        return [load(lora) if lora else None for lora in lora_slots]

    def compile(self, forward: Callable[[Operations], Tensor], limits: StepLimits) -> Step:
        @torch.no_grad()
        def step(batch: Batch) -> Tensor:
            return forward(TorchOperations(batch, self.device, self.compute_dtype))

        return step


class TorchOperations(TensorOperations):
    """The operations of one step, in plain torch."""

    def __init__(self, batch: Batch, device: torch.device, dtype: torch.dtype) -> None:
        def load(array: NDArray[np.int32]) -> Tensor:
            return torch.from_numpy(array).to(device, torch.long)

        super().__init__(dtype=dtype, **{field: load(getattr(batch, field)) for field in ROW_FIELDS})
        self._batch = batch
        self._page_table = load(batch.page_table)
        self._slots: dict[int, tuple[Tensor, Tensor]] = {}  # by cache group

    def given(self, columns: range, otherwise: Tensor | None = None) -> Tensor:
        shape = len(self._token_ids), len(columns)
        rows = self._token_ids.new_zeros(shape, dtype=self._dtype) if otherwise is None else otherwise.clone()
        for first, values in self._batch.given:
            rows[first : first + len(values)] = values[:, columns.start : columns.stop]
        return rows

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        runs: Tensor = x.float().unflatten(-1, (-1, norm.run_size))
        if norm.subtract_mean:
            runs = runs - runs.mean(-1, keepdim=True)
        runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + norm.eps)
        runs = runs.flatten(-2).unflatten(-1, (-1, len(norm.weight))) * norm.weight
        if norm.bias is not None:
            runs = runs + norm.bias
        y = runs.flatten(-2).to(x.dtype)
        return y if residual is None else y + residual

    def linear(
        self,
        x: Tensor,
        matrix: TorchMatrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        soft_cap: float | None = None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        def limit(y: Tensor) -> Tensor:
            if scale != 1 or clip != math.inf:
                y = (y * scale).clamp(-clip, clip)
            return apply_soft_cap(y, soft_cap) if soft_cap else y

        y = _project(x, matrix, list(self._adapted_rows(lora_slot)), activation, limit)
        return y if residual is None else y + residual

    def experts(
        self,
        x: Tensor,
        matrices: TorchExperts,
        routing: Routing,
        *,
        activation: Activation,
        router_input: Tensor | None = None,
        lora_slot: int | None = None,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        logits = self.linear(x if router_input is None else router_input, matrices.router, lora_slot=lora_slot)
        weights, chosen = route(logits, routing)
        results = x.new_empty(*chosen.shape, x.shape[1])  # [rows, top_k, hidden]
        for number in chosen.unique().tolist():
            up, down = matrices.experts[number]
            rows, choices = torch.where(chosen == number)
            adapted_up, adapted_down = (
                [((rows >= run.start) & (rows < run.stop), lora) for run, lora in self._adapted_rows(lora_slot, offset)]
                for offset in (SLOTS_PER_EXPERT * number + UP_SLOT, SLOTS_PER_EXPERT * number + DOWN_SLOT)
            )
            results[rows, choices] = _project(_project(x[rows], up, adapted_up, activation), down, adapted_down)
        y = ((results * weights[..., None]).sum(dim=1) * (scale * routing.scale)).to(x.dtype)
        return y if residual is None else y + residual

    def _attend_every_row(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        rotation: Tensor | None,
        cache: LayerCache,
        attention: Attention,
    ) -> Tensor:
        def split_heads(x: Tensor) -> Tensor:
            return rearrange(x, "token (head dim) -> token head dim", dim=attention.head_dim)

        queries = apply_rope(split_heads(self._tune_temperature(queries, attention)), rotation)
        slots, new_slots = self._find_slots(cache)
        if keys is not None and values is not None:
            cache.tensor[0, new_slots] = apply_rope(split_heads(keys), rotation)
            cache.tensor[1, new_slots] = split_heads(values)
        outputs = [
            self._attend_span(queries[rows], slots[sequence], rows, cache.tensor, attention)
            for sequence, rows in self._spans()
        ]
        return torch.cat(outputs)

    def convolve(self, x: Tensor, convolution: Convolution, cache: LayerCache) -> Tensor:
        y = reference_recurrence.convolve(x, convolution, cache, self._batch)
        return ACTIVATIONS[convolution.activation](y).to(x.dtype)

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        strengths: Tensor | None,
        scan: Scan,
        cache: LayerCache,
    ) -> Tensor:
        y = reference_recurrence.scan(queries, keys, values, steps, strengths, scan, cache, self._batch)
        return y.to(values.dtype)

    def _find_slots(self, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """Return the slots of this cache that hold each sequence's positions, and those that hold the batch's rows."""
        if cache.group not in self._slots:
            pages = self._page_table[:, cache.group :: cache.groups, None]
            slots = (pages * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=pages.device)).flatten(1)
            new_slots = torch.cat([slots[sequence, self._positions[rows]] for sequence, rows in self._spans()])
            self._slots[cache.group] = slots, new_slots
        return self._slots[cache.group]

    def _adapted_rows(self, lora_slot: int | None, offset: int = 0) -> Iterator[tuple[slice, LoraWeights]]:
        """Yield each run of rows whose adapter changes the matrix `offset` after this slot, with that change."""
        if lora_slot is None:
            return
        for run in self._batch.adapter_runs:
            if lora := run.adapter[lora_slot + offset]:
                yield (run.sampled_rows if self._only_sampled else run.rows), lora

    def _spans(self) -> Iterator[tuple[int, slice]]:
        """Cut each sequence's rows into short spans, and yield each with its sequence's index."""
        for sequence, (first, end) in enumerate(pairwise(self._batch.first_rows.tolist())):
            for row in range(first, end, MAX_SPAN_QUERIES):
                yield sequence, slice(row, min(row + MAX_SPAN_QUERIES, end))

    def _attend_span(self, queries: Tensor, slots: Tensor, rows: slice, cache: Tensor, attention: Attention) -> Tensor:
        newest_keys = np.minimum(self._batch.last_seen[rows], self._batch.positions[rows] + attention.lookahead)
        end = int(newest_keys[-1]) + 1
        window = attention.window or end
        begin = max(0, int(self._batch.positions[rows.start]) + 1 - window)
        stored = cache[:, slots[begin:end]]
        keys, values = rearrange(stored, "kind token head dim -> kind 1 head token dim")

        key_positions = torch.arange(begin, end, device=queries.device)
        distance = self._positions[rows, None] - key_positions  # [queries, keys]
        mask = (key_positions <= torch.from_numpy(newest_keys).to(queries.device)[:, None]) & (distance < window)
        if biases := _biases(distance * mask, attention):
            mask = torch.where(mask, sum(biases), -math.inf).to(queries.dtype)
        queries = rearrange(queries, "token head dim -> 1 head token dim")
        if attention.soft_cap or attention.sinks is not None:
            outputs = _attend_by_scores(queries, keys, values, mask, attention)
        else:
            outputs = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=attention.scale, enable_gqa=True
            )
        return rearrange(outputs, "1 head token dim -> token (head dim)")


def _biases(distance: Tensor, attention: Attention) -> list[Tensor]:
    """Return all that is added to the scores, each as [heads, queries, keys], given how far back each key is."""
    biases = []
    if attention.slopes is not None:
        biases.append(-attention.slopes[:, None, None] * distance)
    if attention.relative_bias is not None:
        biases.append(attention.relative_bias[:, attention.relative_bias.shape[1] // 2 - distance])
    return biases


def _attend_by_scores(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, attention: Attention) -> Tensor:
    """Do what `scaled_dot_product_attention` does, with the soft cap and the sinks that it lacks."""
    keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], dim=1) for x in (keys, values))
    scores = (queries @ keys.mT).float() * attention.scale
    if attention.soft_cap:
        scores = apply_soft_cap(scores, attention.soft_cap)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., : keys.shape[-2]].to(values.dtype) @ values


def _project(
    x: Tensor,
    matrix: TorchMatrix,
    adapted: Sequence[tuple[slice | Tensor, LoraWeights]],
    activation: Activation = "none",
    limit: Callable[[Tensor], Tensor] = ACTIVATIONS["none"],
) -> Tensor:
    """Apply a matrix, the adapters of the rows that have one, `limit`, and then the activation with any gate."""

    def outputs(projection: Projection, is_gate: bool = False) -> Tensor:
        y = apply_projection(x, projection)
        for rows, lora in adapted:
            y[rows] += apply_projection(
                apply_projection(x[rows], lora.down), lora.gate if is_gate and lora.gate else lora.up
            )
        return limit(y)

    y = outputs(matrix.projection)
    if matrix.gate is None:
        return ACTIVATIONS[activation](y)
    values = y.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1 if activation == "swiglu_oai" else y
    return ACTIVATIONS[activation](outputs(matrix.gate, is_gate=True)) * values
