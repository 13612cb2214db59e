"""The operations on Triton, cuBLAS and flash-attn. None waits for the device, so a CUDA graph can capture them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.gpu import attention as paged
from utilities.kernels.gpu import rowwise
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.int8_linear import int8_linear
from utilities.kernels.gpu.lora import add_lora
from utilities.kernels.gpu.staging import DeviceBatch, FreshPrompts
from utilities.kernels.interface import Activation, Attention, Norm
from utilities.kernels.reference import TensorOperations
from utilities.quantization.formats import Projection


@dataclass(frozen=True)
class FusedMatrix:
    projection: Projection  # when gated, the gate's rows come first
    gated: bool


@dataclass
class Sum:
    """A residual connection that is not added up yet. The norm that follows does that on its way."""

    value: Tensor
    residual: Tensor | None


class TritonOperations(TensorOperations):
    def __init__(
        self, batch: DeviceBatch, gpu: GpuInfo, dtype: torch.dtype, flash_varlen: Callable[..., Tensor] | None
    ) -> None:
        super().__init__(batch.token_ids, batch.positions, batch.sampled_rows, dtype)
        self._batch = batch
        self._gpu = gpu
        self._flash_varlen = flash_varlen

    def norm(self, x: Tensor | Sum, norm: Norm) -> Tensor:
        terms = x if isinstance(x, Sum) else Sum(x, None)
        terms.value, normalised = rowwise.normalise(terms.value, terms.residual, norm)
        terms.residual = None
        return normalised

    def linear(
        self,
        x: Tensor,
        matrix: FusedMatrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        activation: Activation = "none",
        residual: Tensor | Sum | None = None,
    ) -> Tensor | Sum:
        if matrix.projection.scales is None:
            y = functional.linear(x, matrix.projection.weight, matrix.projection.bias)
        else:
            y = int8_linear(x, matrix.projection, self._gpu)
        if lora_slot is not None and self._batch.adapted:
            add_lora(x, y, self._batch.adapted[self._only_sampled], lora_slot)
        if scale != 1:
            y.mul_(scale)
        if clip != math.inf:
            y.clamp_(-clip, clip)
        if matrix.gated or activation != "none":
            y = rowwise.activate(y, activation, matrix.gated)
        return y if residual is None else Sum(y, _added(residual))

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        attention: Attention,
    ) -> Tensor:
        batch = self._batch
        queries, keys = rowwise.rotate_and_store(queries, keys, values, rotation, cache, batch.slots, attention)
        out = queries.new_empty(queries.shape)
        if len(batch.decode_spans):
            paged.decode(queries, cache, batch.decode_spans, batch.pages, attention, out, self._gpu)
        if len(batch.prefill_spans):
            paged.prefill(queries, cache, batch.prefill_spans, batch.pages, attention, out, self._gpu)
        if batch.fresh and self._flash_varlen:
            out[batch.fresh.first_row :] = _flash(self._flash_varlen, (queries, keys, values), batch.fresh, attention)
        return out

    def through(self, function: Callable[[Tensor], Tensor], x: Tensor | Sum) -> Tensor:
        return function(_added(x))

    def keep_sampled(self, x: Tensor | Sum) -> Tensor:
        return super().keep_sampled(_added(x))


def _added(x: Tensor | Sum) -> Tensor:
    if not isinstance(x, Sum):
        return x
    return x.value if x.residual is None else x.value + x.residual


def _flash(varlen: Callable[..., Tensor], qkv: tuple[Tensor, ...], fresh: FreshPrompts, attention: Attention) -> Tensor:
    queries, keys, values = (x[fresh.first_row :].unflatten(-1, (-1, attention.head_dim)) for x in qkv)
    return varlen(
        queries,
        keys,
        values,
        cu_seqlens_q=fresh.starts,
        cu_seqlens_k=fresh.starts,
        max_seqlen_q=fresh.longest,
        max_seqlen_k=fresh.longest,
        softmax_scale=attention.scale,
        causal=True,
        window_size=(attention.window - 1, 0) if attention.window else (-1, -1),  # without the query's own key
        alibi_slopes=attention.slopes,
    ).flatten(1)
