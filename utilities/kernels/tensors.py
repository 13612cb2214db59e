"""What the back ends that work on torch tensors share: the cache's layout, and the operations that need no kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from utilities.kernels.int8 import widened
from utilities.kernels.interface import PAGE_TOKENS, Attention, Projection, Rope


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
