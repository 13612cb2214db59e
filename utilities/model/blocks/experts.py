"""A mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from utilities.errors import LoadError
from utilities.kernels.interface import Activation, Operations, Routing, Rows
from utilities.model.blocks.base import Block
from utilities.model.blocks.mlp import gate_and_up
from utilities.model.modules import (
    Axis,
    ExpertsParameter,
    Loaded,
    MatrixParameter,
    Module,
    ParameterTable,
    Role,
    Scope,
    Split,
)


@dataclass(frozen=True)
class ExpertsBlock(Block):
    """Gated MLPs, of which a router chooses a few for each token.

    Its own names are those of whole tensors. Where each expert has tensors of its own, a second `{}` stands for the
    expert's index. Otherwise a tensor holds all the experts, along its first dimension.
    """

    routing: Routing
    mlp_size: int  # of one expert
    router: str
    gate: str | None  # None where `up` holds the gate's rows, and then its own
    up: str
    down: str
    activation: Activation = "silu"

    def __post_init__(self) -> None:
        experts, top_k = self.routing.experts, self.routing.top_k
        if not 1 <= top_k <= experts:
            raise LoadError(f"config.json: a token should go to 1 to {experts} experts, got {top_k}")

    def parameters(self, scope: Scope) -> ParameterTable:
        count, is_stacked = self.routing.experts, self.up.count("{}") == 1
        hidden, inner = scope.hidden, Axis.split_evenly(self.mlp_size)
        up_rows = inner if self.gate else gate_and_up(self.mlp_size)

        def module(name: str, expert: int, outputs: Axis, inputs: Axis, role: Role) -> Module:
            name, place = name.format(scope.layer, expert), Split(expert, count) if is_stacked else None
            return Module(name, None, outputs, inputs, role, scope.norm_on(inputs), expert=place)

        experts = []
        for expert in range(count):
            gate = module(self.gate, expert, inner, hidden, Role.EXPERT_UP) if self.gate else None
            up = module(self.up, expert, up_rows, hidden, Role.EXPERT_UP)
            down = module(self.down, expert, hidden, inner, Role.MLP_DOWN)
            experts.append((MatrixParameter([up], gate, holds_gate=not gate), MatrixParameter([down])))
        router = Module(self.router.format(scope.layer), None, Axis(count), hidden, Role.ROUTER)
        return {"experts": ExpertsParameter(router, experts, is_stacked)}

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        return ops.experts(x, parameters["experts"], self.routing, activation=self.activation, **epilogue)

    def shard(self, split: Split) -> ExpertsBlock:
        """Every rank routes alike, and holds a part of every expert."""
        return replace(self, mlp_size=len(split.of(self.mlp_size)))

    def activation_width(self, hidden_size: int) -> int:
        """A token has a row for each expert that it goes to."""
        return self.routing.top_k * (3 * self.mlp_size + 3 * hidden_size)

    def shrink(self, width: int) -> ExpertsBlock:
        """Every row takes every expert, since rounding may rightly change a choice between two."""
        return replace(self, routing=replace(self.routing, experts=self.routing.top_k), mlp_size=width)
