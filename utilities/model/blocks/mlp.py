"""The MLP, with or without a gate."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from utilities.kernels.interface import Activation, Operations, Rows
from utilities.model.blocks.base import Block
from utilities.model.modules import Axis, Loaded, MatrixParameter, ParameterTable, Role, Scope, Split


@dataclass(frozen=True)
class MlpBlock(Block):
    size: int
    up: str
    down: str
    gate: str | None = None
    fused_gate_up: bool = False  # `up` holds the gate's rows, and then its own
    bias: bool = False
    activation: Activation = "silu"

    def parameters(self, scope: Scope) -> ParameterTable:
        inner = Axis.split_evenly(self.size)
        gate = scope.linear(self.gate, inner, scope.hidden, self.bias) if self.gate else None
        up = scope.linear(self.up, gate_and_up(self.size) if self.fused_gate_up else inner, scope.hidden, self.bias)
        down = scope.linear(self.down, scope.hidden, inner, self.bias, Role.MLP_DOWN)
        return {"up": MatrixParameter([up], gate, self.fused_gate_up), "down": MatrixParameter([down])}

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        return parameters["down"](ops, parameters["up"](ops, x, activation=self.activation), **epilogue)

    def shard(self, split: Split) -> MlpBlock:
        return replace(self, size=len(split.of(self.size)))

    def activation_width(self, hidden_size: int) -> int:
        return 3 * self.size

    def shrink(self, width: int) -> MlpBlock:
        return replace(self, size=width)


def gate_and_up(size: int) -> Axis:
    """Return the rows of a tensor that holds an MLP's gate and then its up. A rank holds the same part of each."""
    return Axis(2 * size, lambda split: torch.arange(2 * size).view(2, size)[:, split.of(size)].flatten())
