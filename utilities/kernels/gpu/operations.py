"""The operations on Triton, cuBLAS and flash-attn. None waits for the device, so a CUDA graph can capture them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.gpu import product, recurrent, rowwise
from utilities.kernels.gpu.attention import StepAttention
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.lora import add_lora, spans_of_choices
from utilities.kernels.gpu.packing import DeviceWeight, PackedMatrix
from utilities.kernels.gpu.routing import group_by_expert, route
from utilities.kernels.gpu.staging import DeviceBatch
from utilities.kernels.gpu.unpacking import look_up_rows
from utilities.kernels.interface import (
    DOWN_SLOT,
    UP_SLOT,
    Activation,
    Attention,
    Convolution,
    LayerCache,
    Norm,
    Routing,
    Scan,
)
from utilities.kernels.tensor_ops import ROW_FIELDS, TensorOperations, apply_rope, apply_soft_cap


@dataclass(frozen=True)
class FusedMatrix:
    weight: DeviceWeight  # when gated, the gate's rows come first
    bias: Tensor | None
    gated: bool = False


@dataclass(frozen=True)
class StackedExperts:
    """A mixture of experts, with each kind of matrix stacked expert below expert."""

    router: FusedMatrix
    up: FusedMatrix  # when gated, each expert's gate and then its up projection
    down: FusedMatrix


@dataclass
class PendingAdd:
    """A residual connection that has not been added yet, so that the next norm can do that in its own pass."""

    value: Tensor
    residual: Tensor | None


class TritonOperations(TensorOperations):
    """The operations of one step, over a batch that is already on the device."""

    def __init__(
        self, batch: DeviceBatch, gpu: GpuInfo, dtype: torch.dtype, flash_varlen: Callable[..., Tensor] | None
    ) -> None:
        super().__init__(dtype=dtype, **{field: getattr(batch, field) for field in ROW_FIELDS})
        self._batch = batch
        self._gpu = gpu
        self._attention = StepAttention(batch, gpu, flash_varlen)

    def _look_up(self, table: FusedMatrix, rows: Tensor) -> Tensor:
        if isinstance(table.weight, PackedMatrix):
            return look_up_rows(rows, table.weight, self._dtype)
        return table.weight[rows]

    def given(self, columns: range, otherwise: Tensor | PendingAdd | None = None) -> Tensor:
        assert self._batch.given is not None
        is_given, rows = self._batch.given
        rows = rows[:, columns.start : columns.stop].to(self._dtype)
        return rows.where(is_given[:, None] != 0, 0 if otherwise is None else _finish_add(otherwise))

    def norm(
        self, x: Tensor | PendingAdd, norm: Norm, residual: Tensor | PendingAdd | None = None
    ) -> Tensor | PendingAdd:
        terms = x if isinstance(x, PendingAdd) else PendingAdd(x, None)
        terms.value, normalised = rowwise.normalise(terms.value, terms.residual, norm)
        terms.residual = None
        return _add_later(normalised, residual)

    def linear(
        self,
        x: Tensor | PendingAdd,
        matrix: FusedMatrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        soft_cap: float | None = None,
        activation: Activation = "none",
        residual: Tensor | PendingAdd | None = None,
    ) -> Tensor | PendingAdd:
        x = _finish_add(x)
        if isinstance(matrix.weight, PackedMatrix):
            y = product.multiply(x, matrix.weight, matrix.bias, self._gpu)
        else:
            y = functional.linear(x, matrix.weight, matrix.bias)
        if lora_slot is not None and (spans := self._lora_spans()) is not None:
            add_lora(x, y, spans, lora_slot, self._gpu)
        if scale != 1:
            y.mul_(scale)
        if clip != math.inf:
            y.clamp_(-clip, clip)
        if soft_cap:
            y = apply_soft_cap(y, soft_cap)
        if matrix.gated or activation != "none":
            y = rowwise.activate(y, activation, matrix.gated)
        return _add_later(y, residual)

    def experts(
        self,
        x: Tensor | PendingAdd,
        matrices: StackedExperts,
        routing: Routing,
        *,
        activation: Activation,
        router_input: Tensor | PendingAdd | None = None,
        lora_slot: int | None = None,
        scale: float = 1.0,
        residual: Tensor | PendingAdd | None = None,
    ) -> Tensor | PendingAdd:
        x = _finish_add(x)
        routed = x if router_input is None else _finish_add(router_input)
        # In fp32, because rounding the logits would change which experts are chosen.
        logits = product.multiply(routed, matrices.router.weight, matrices.router.bias, self._gpu, dtype=torch.float32)
        spans = None if lora_slot is None else self._lora_spans()
        slot = lora_slot or 0
        if spans is not None:
            add_lora(routed, logits, spans, slot, self._gpu)
        weights, chosen = route(logits, routing, scale)
        grouping = group_by_expert(chosen, routing.experts)
        hidden = product.multiply(x, matrices.up.weight, matrices.up.bias, self._gpu, grouping)
        if spans is not None:
            spans = spans_of_choices(spans, chosen)
            add_lora(x[:, None].expand(-1, routing.top_k, -1).flatten(0, 1), hidden, spans, slot + UP_SLOT, self._gpu)
        hidden = rowwise.activate(hidden, activation, matrices.up.gated)
        results = product.multiply(hidden, matrices.down.weight, matrices.down.bias, self._gpu, grouping)
        if spans is not None:
            add_lora(hidden, results, spans, slot + DOWN_SLOT, self._gpu)
        return _add_later(product.add_parts(results.unflatten(0, chosen.shape), x.dtype, weights), residual)

    def multiply(
        self,
        x: Tensor | PendingAdd,
        gate: Tensor | PendingAdd | None = None,
        activation: Activation = "none",
        *,
        scale: float = 1.0,
        residual: Tensor | PendingAdd | None = None,
    ) -> Any:
        gate = None if gate is None else _finish_add(gate)
        return _add_later(super().multiply(_finish_add(x), gate, activation, scale=scale), residual)

    def split(self, x: Tensor | PendingAdd, widths: Sequence[int]) -> Sequence[Tensor]:
        return super().split(_finish_add(x), widths)

    def _attend_every_row(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        rotation: Tensor | None,
        cache: LayerCache,
        attention: Attention,
    ) -> Tensor:
        queries = self._tune_temperature(queries, attention)
        if keys is None or values is None:  # an earlier layer stored them
            queries = apply_rope(queries.unflatten(1, (attention.heads, -1)), rotation).flatten(1)
        else:
            slots = self._batch.slots[cache.group]
            queries = rowwise.rotate_and_store(queries, keys, values, rotation, cache.tensor, slots, attention)
        return self._attention.attend(queries, cache, attention)

    def convolve(self, x: Tensor, convolution: Convolution, cache: LayerCache) -> Tensor:
        assert self._batch.states is not None
        y = recurrent.convolve(x, convolution, cache, self._batch.states)
        return y if convolution.activation == "none" else rowwise.activate(y, convolution.activation, gated=False)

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
        assert self._batch.states is not None
        return recurrent.scan(queries, keys, values, steps, strengths, scan, cache, self._batch.states)

    def _lora_spans(self) -> Tensor | None:
        spans = self._batch.lora_spans
        return None if spans is None else spans.sampled_rows if self._only_sampled else spans.rows

    def call_torch(self, function: Callable[[Tensor], Tensor], x: Tensor | PendingAdd) -> Tensor:
        return function(_finish_add(x))

    def keep_sampled(self, x: Tensor | PendingAdd) -> Tensor:
        return super().keep_sampled(_finish_add(x))


def _add_later(value: Tensor, residual: Tensor | PendingAdd | None) -> Tensor | PendingAdd:
    return value if residual is None else PendingAdd(value, _finish_add(residual))


def _finish_add(x: Tensor | PendingAdd) -> Tensor:
    if not isinstance(x, PendingAdd):
        return x
    if x.residual is not None:
        x.value, x.residual = x.value + x.residual, None
    return x.value
