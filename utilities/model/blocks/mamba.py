"""Mamba-2. In the terms of attention, its C are queries, its B keys and its x values, and a group is a key head."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from utilities.kernels.interface import Norm, Operations, Rows
from utilities.model.blocks.base import AllReduce, MixerContext
from utilities.model.blocks.recurrent import Part, ScanBlock
from utilities.model.modules import Loaded, MatrixParameter, ParameterTable, Scope, Split


class _SharedGroup(NamedTuple):
    """The group of heads of which a rank holds only some."""

    group: Split
    width: int


@dataclass(frozen=True, kw_only=True)
class MambaBlock(ScanBlock):
    shared_group: _SharedGroup | None = None

    def parameters(self, scope: Scope) -> ParameterTable:
        keys, values = Part(self.key_dim, of_key_heads=True), Part(self.value_dim)
        projected, inner = self._fused([values, values, keys, keys, Part(1)]), self._per_head(self.value_dim)
        return {
            "input": MatrixParameter([scope.linear(f"{self.module}.in_proj", projected, scope.hidden, self.bias)]),
            **self._convolution_parameters(scope, "conv1d", self._fused([values, keys, keys])),
            **self._scan_parameters(scope),
            "skip": scope.tensor(f"{self.module}.D", self._per_head(1)),
            "group_norm": scope.tensor(f"{self.module}.norm.weight", inner),
            "output": MatrixParameter([scope.linear(f"{self.module}.out_proj", scope.hidden, inner, self.bias)]),
        }

    def mix(self, ops: Operations, parameters: Loaded, x: Rows, context: MixerContext) -> Rows:
        gate, channels, steps = ops.split(parameters["input"](ops, x), [self._value_width, self._channels, self.heads])
        channels = self._convolve(ops, parameters, channels, context, self.activation)
        values, keys, queries = ops.split(channels, [self._value_width, self._key_width, self._key_width])
        y = self._scan(ops, parameters, (queries, keys, values), steps, None, context)
        y = ops.multiply(y, gate, activation="silu")
        norm = Norm(parameters["group_norm"], None, self.norm_eps, subtract_mean=False, groups=self.key_heads)
        if self.shared_group and context.all_reduce:
            return ops.call_torch(partial(_norm_across_ranks, context.all_reduce, norm, self.shared_group), y)
        return ops.norm(y, norm)

    def shard(self, split: Split) -> MambaBlock:
        shard = super().shard(split)
        if split.parts <= self.key_heads:
            return shard
        group = Split(self._own_heads(split).kv.start, self.key_heads)
        return replace(shard, shared_group=_SharedGroup(group, self._value_width // self.key_heads))


def _norm_across_ranks(all_reduce: AllReduce, norm: Norm, shared: _SharedGroup, x: Tensor) -> Tensor:
    values = x.float()
    squares = values.new_zeros(shared.group.parts, len(x), 1)
    squares[shared.group.part] = values.square().sum(-1, keepdim=True)
    mean_square = all_reduce(squares)[shared.group.part] / shared.width
    return (values * torch.rsqrt(mean_square + norm.eps) * norm.weight).to(x.dtype)


def time_step_limit(config: Mapping[str, Any]) -> list[float] | None:
    """Return a config's bounds on Mamba-2's time steps, under either name, or None if they bound nothing.

    transformers 4.57 ignores them, and 5 applies them to a prompt but not to the tokens that it generates.
    """
    limits = list(config.get("mamba_dt_limit") or config.get("time_step_limit") or ())
    return None if limits in ([], [0, math.inf]) else limits
