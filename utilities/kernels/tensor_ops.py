"""What the torch and Triton back ends share: weights and caches in tensors, and the light operations."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.cache import AnyCacheSpec, CacheLayout, HeadShape
from utilities.kernels.interface import (
    SWIGLU_LIMIT,
    Activation,
    Attention,
    LayerCache,
    Rope,
    Routing,
    with_states,
)
from utilities.quantization.formats import Projection, QuantizedTensor, to_dense

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "mish": functional.mish,
    "elu": functional.elu,
    "leaky_relu": functional.leaky_relu,
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu2": lambda x: functional.relu(x).square(),
    "swiglu_oai": lambda x: ACTIVATIONS["quick_gelu"](x.clamp(max=SWIGLU_LIMIT)),
}
CHUNK_ELEMENTS = 1 << 20  # weights are converted in chunks that stay in the processor's cache
# The fields of a batch that `TensorOperations` takes.
ROW_FIELDS = ("token_ids", "positions", "rope_offsets", "long_context", "token_types", "position_ids", "sampled_rows")


class TensorStorage:
    """Keeps weights and the KV cache in ordinary torch tensors."""

    def __init__(self, device: torch.device, dtype: torch.dtype, compute_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.float_weight_bytes: float = dtype.itemsize
        self.compute_dtype = compute_dtype
        self.cache_dtype = compute_dtype

    def page_bytes(self, head_shape: HeadShape) -> int:
        return 2 * PAGE_TOKENS * head_shape.kv_width * self.cache_dtype.itemsize

    def new_cache(self, caches: Sequence[AnyCacheSpec], pages: int) -> Sequence[LayerCache]:
        """Give each layer a view of [keys then values, slots, kv_heads, head_dim]."""
        layout = CacheLayout(caches)
        width_of = attrgetter("kv_width")
        width = layout.section_size(width_of)
        shape = (layout.page_sections, 2, pages * layout.groups * PAGE_TOKENS, width)
        memory = torch.empty(shape, dtype=self.cache_dtype, device=self.device)
        kv_layers = []
        for cache, (group, section, offset) in zip(layout.kv_caches, layout.places(width_of), strict=True):
            columns = memory[section, ..., offset : offset + cache.kv_width]
            kv_layers.append(LayerCache(columns.unflatten(2, (cache.kv_heads, -1)), group, layout.groups))
        return with_states(
            caches, kv_layers, memory.view(2 * layout.page_sections, -1, PAGE_TOKENS * width).movedim(1, 0)
        )

    def copy(self, projection: Projection) -> Projection:
        """Copy a layer to the device, so that it no longer depends on the checkpoint's mapped file."""
        bias = None if projection.bias is None else projection.bias.to(self.device, self.compute_dtype, copy=True)
        if isinstance(projection.weight, QuantizedTensor):
            return Projection(projection.weight.copy_to(self.device), bias)
        weight = projection.weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        return Projection(weight, bias)


class TensorOperations(ABC):
    """The operations that are too light to need a kernel of their own."""

    def __init__(
        self,
        token_ids: Tensor,
        positions: Tensor,
        rope_offsets: Tensor,
        long_context: Tensor,
        token_types: Tensor,
        position_ids: Tensor,
        sampled_rows: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._token_ids = token_ids
        self._positions = positions
        self._rope_offsets = rope_offsets
        self._long_context = long_context
        self._token_types = token_types
        self._position_ids = position_ids
        self._sampled_rows = sampled_rows
        self._dtype = dtype
        self._only_sampled = False  # whether `keep_sampled` has been called

    def embed(self, tokens: Any, positions: Any | None, scale: float = 1.0, types: Any | None = None) -> Tensor:
        x = self._look_up(tokens, self._token_ids)
        if scale != 1:
            x = x * scale
        for table, rows in ((positions, self._position_ids), (types, self._token_types)):
            if table is not None:
                x = x + self._look_up(table, rows)
        return x

    def _look_up(self, table: Any, rows: Tensor) -> Tensor:
        return to_dense(table.projection.weight[rows], self._dtype)

    def multiply(
        self,
        x: Tensor,
        gate: Tensor | None = None,
        activation: Activation = "none",
        *,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        if gate is not None:
            x = x * ACTIVATIONS[activation](gate)
        if scale != 1:
            x = x * scale
        return x if residual is None else x + residual

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return x.split_with_sizes(widths, dim=-1)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=-1)

    def rotation(self, rope: Rope) -> Tensor:
        frequencies = rope.frequencies
        if rope.long_frequencies is not None:
            frequencies = torch.where(self._long_context[:, None] != 0, rope.long_frequencies, frequencies)
        positions = self._positions[:, None]
        if rope.axes is not None:
            positions = positions + self._rope_offsets.index_select(1, rope.axes)
        angles = positions * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.scale

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        rotation: Tensor | None,
        cache: LayerCache,
        attention: Attention,
    ) -> Tensor:
        if not self._only_sampled:
            return self._attend_every_row(queries, keys, values, rotation, cache, attention)
        if not len(queries):
            return queries
        # Put each query back in its row, and any one in the others. A graph's padding repeats row 0, so the first wins.
        numbers = torch.arange(len(queries), device=queries.device)
        sources = numbers.new_full(self._positions.shape, len(queries) - 1)
        sources.scatter_reduce_(0, self._sampled_rows.long(), numbers, "amin")
        return self.keep_sampled(self._attend_every_row(queries[sources], keys, values, rotation, cache, attention))

    @abstractmethod
    def _attend_every_row(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        rotation: Tensor | None,
        cache: LayerCache,
        attention: Attention,
    ) -> Tensor: ...

    def call_torch(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x) if len(x) else x

    def keep_sampled(self, x: Tensor) -> Tensor:
        self._only_sampled = True
        return x.index_select(0, self._sampled_rows)

    def _tune_temperature(self, queries: Tensor, attention: Attention) -> Tensor:
        if attention.temperature_tuning is None:
            return queries
        period, strength, offset = attention.temperature_tuning
        factors = 1 + strength * torch.log1p(torch.floor((self._positions + offset) / period))
        return (queries * factors[:, None]).to(queries.dtype)


def route(router_logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return the weights and the numbers of each row's experts, both as [rows, top_k]."""
    scores = router_logits.float().sigmoid() if routing.sigmoid else router_logits.softmax(-1, dtype=torch.float32)
    ranks = scores if routing.choice_bias is None else scores + routing.choice_bias
    if routing.top_groups < routing.groups:
        by_group = ranks.unflatten(-1, (routing.groups, -1))
        worst = by_group.topk(2).values.sum(-1).topk(routing.groups - routing.top_groups, largest=False).indices
        ranks = by_group.scatter(1, worst[..., None].expand(-1, -1, by_group.shape[-1]), -math.inf).flatten(1)
    chosen = ranks.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + routing.eps)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    return weights, chosen


def apply_soft_cap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def apply_projection(x: Tensor, projection: Projection) -> Tensor:
    """Apply a linear layer. Weights of another type than `x` are converted a chunk at a time."""
    weight = projection.weight
    if isinstance(weight, Tensor) and weight.dtype == x.dtype:
        return functional.linear(x, weight, projection.bias)
    outputs, inputs = weight.shape
    chunk_rows = max(1, CHUNK_ELEMENTS // inputs)
    chunks = (weight[first : first + chunk_rows] for first in range(0, outputs, chunk_rows))
    y = torch.cat([functional.linear(x, to_dense(chunk, x.dtype)) for chunk in chunks], dim=-1)
    return y if projection.bias is None else y + projection.bias


def apply_rope(x: Tensor, rotation: Tensor | None) -> Tensor:
    """Rotate `x`, which is [tokens, heads, head_dim], by each token's angles, if the layer has RoPE."""
    if rotation is None:
        return x
    cosines, sines = rotation[:, None].chunk(2, dim=-1)
    pairs = cosines.shape[-1]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], dim=-1).to(x.dtype)
