"""A mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from utilities.errors import LoadError
from utilities.kernels.interface import Activation, Operations, Routing, Rows
from utilities.model.blocks.base import Block
from utilities.model.blocks.mlp import MlpBlock, gate_and_up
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
class Latent:
    """The narrower rows that some models' experts work on, and the modules that lead there and back."""

    size: int
    into: str
    out_of: str


@dataclass(frozen=True)
class ExpertsBlock(Block):
    """MLPs, of which a router chooses a few for each token, and perhaps one that all tokens share.

    The router's and the experts' names are those of whole tensors. Where each expert has tensors of its own, a second
    `{}` stands for the expert's index. Otherwise a tensor holds all the experts, along its first dimension.
    """

    routing: Routing
    mlp_size: int  # of one expert
    router: str
    gate: str | None  # None where `up` holds the gate's rows, and then its own
    up: str
    down: str
    activation: Activation = "silu"
    gated: bool = True
    interleaved: bool = False  # the rows of `up` are the gate's and its own by turns
    transposed: bool = False  # an expert's weights are [inputs, outputs]
    bias: bool = False  # the router's is named as a module's is, and that of `up` or `down` has the suffix `_bias`
    choice_bias: str | None = None  # these two are as in `Routing`
    expert_scales: str | None = None
    shared: MlpBlock | None = None  # it takes this block's activation
    shared_gate: str | None = None  # a module with one output, whose sigmoid scales the shared expert
    latent: Latent | None = None

    def __post_init__(self) -> None:
        experts, groups, top_groups = self.routing.experts, self.routing.groups, self.routing.top_groups
        if not 1 <= top_groups <= groups or (top_groups < groups and (experts % groups or experts < 2 * groups)):
            raise LoadError(f"config.json: {experts} experts cannot be chosen from {top_groups} of {groups} groups")
        if not 1 <= self.routing.top_k <= (most := experts * top_groups // groups):
            raise LoadError(f"config.json: a token should go to 1 to {most} experts, got {self.routing.top_k}")

    def parameters(self, scope: Scope) -> ParameterTable:
        table: ParameterTable = {}
        inputs, experts = scope.hidden, Axis(self.routing.experts)
        if self.latent:
            inputs = Axis(self.latent.size)
            table["into_latent"] = MatrixParameter([scope.linear(self.latent.into, inputs, scope.hidden, False)])
            table["out_of_latent"] = MatrixParameter([scope.linear(self.latent.out_of, scope.hidden, inputs, False)])
        table["experts"] = self._experts_parameter(scope, inputs)
        for key, name in {"choice_bias": self.choice_bias, "expert_scales": self.expert_scales}.items():
            if name:
                table[key] = scope.tensor(name, experts)
        if self.shared:
            table |= self.shared.parameters(scope)
        if self.shared_gate:
            gate = scope.linear(self.shared_gate, Axis(1), scope.hidden, has_bias=False, role=Role.ROUTER)
            table["shared_gate"] = MatrixParameter([gate])
        return table

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        if self.shared_gate:
            shared, gate = self._run_shared(ops, parameters, x), parameters["shared_gate"](ops, x)
            epilogue["residual"] = ops.multiply(shared, gate, "sigmoid", **epilogue)
        elif self.shared:
            epilogue["residual"] = self._run_shared(ops, parameters, x, **epilogue)
        if not self.latent:
            return self._run_routed(ops, parameters, x, **epilogue)
        latent = self._run_routed(ops, parameters, parameters["into_latent"](ops, x), router_input=x)
        return parameters["out_of_latent"](ops, latent, **epilogue)

    def shard(self, split: Split) -> ExpertsBlock:
        """Every rank routes alike, and holds a part of every expert."""
        return replace(self, mlp_size=len(split.of(self.mlp_size)), shared=self.shared and self.shared.shard(split))

    def activation_width(self, hidden_size: int) -> int:
        """A token has a row for each expert that it goes to."""
        shared = self.shared.activation_width(hidden_size) if self.shared else 0
        return self.routing.top_k * (3 * self.mlp_size + 3 * hidden_size) + shared

    def shrink(self, width: int) -> ExpertsBlock:
        """Every row takes every expert, since rounding may rightly change a choice between two."""
        routing = replace(self.routing, experts=self.routing.top_k, groups=1, top_groups=1)
        return replace(self, routing=routing, mlp_size=width, shared=self.shared and self.shared.shrink(width))

    def _run_shared(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        assert self.shared is not None
        return replace(self.shared, activation=self.activation).project(ops, parameters, x, **epilogue)

    def _run_routed(self, ops: Operations, parameters: Loaded, x: Rows, **keywords: Any) -> Rows:
        choice_bias, expert_scales = parameters.get("choice_bias"), parameters.get("expert_scales")
        routing = replace(self.routing, choice_bias=choice_bias, expert_scales=expert_scales)
        return parameters["experts"](ops, x, routing, activation=self.activation, **keywords)

    def _experts_parameter(self, scope: Scope, hidden: Axis) -> ExpertsParameter:
        count, size, is_stacked = self.routing.experts, self.mlp_size, self.up.count("{}") == 1
        holds_gate, inner = self.gated and not self.gate, Axis.split_evenly(size)
        up_rows, order = gate_and_up(size) if holds_gate else inner, None
        if self.interleaved:
            up_rows = Axis(2 * size, lambda split: range(2 * split.of(size).start, 2 * split.of(size).stop))
            order = torch.arange(2 * size).view(size, 2).T.flatten()

        def module(name: str, expert: int, outputs: Axis, inputs: Axis, role: Role) -> Module:
            name, place = name.format(scope.layer, expert), Split(expert, count) if is_stacked else None
            bias = f"{name}_bias" if self.bias else None
            return Module(name, bias, outputs, inputs, role, scope.norm_on(inputs), self.transposed, place)

        experts = []
        for expert in range(count):
            gate = module(self.gate, expert, inner, hidden, Role.EXPERT_UP) if self.gate else None
            up = module(self.up, expert, up_rows, hidden, Role.EXPERT_UP)
            down = module(self.down, expert, hidden, inner, Role.MLP_DOWN)
            experts.append((MatrixParameter([up], gate, holds_gate, order), MatrixParameter([down])))
        router = self.router.format(scope.layer)
        bias = f"{router.removesuffix('.weight')}.bias" if self.bias else None
        return ExpertsParameter(Module(router, bias, Axis(count), scope.hidden, Role.ROUTER), experts, is_stacked)
