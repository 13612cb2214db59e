"""Experts beside an MLP, where each has a norm before it and another after it, as in Gemma 4."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from utilities.kernels.interface import Operations, Rows
from utilities.model.blocks.base import BlockContext
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.modules import Loaded, NormParameter, ParameterTable, Scope, Split


@dataclass(frozen=True, kw_only=True)
class NormedExpertsBlock(ExpertsBlock):
    """The MLP is `shared`. The block has no `norm`, because its three parts read the stream through their own."""

    shared_norms: tuple[str, str]  # before it and after it
    routed_norms: tuple[str, str]
    router_norm: str  # the whole name of its weight
    router_scale: float  # multiplies what that norm returns
    ranks: int = 1

    def parameters(self, scope: Scope) -> ParameterTable:
        assert self.shared is not None
        names = {"shared_in": self.shared_norms[0], "shared_out": self.shared_norms[1]}
        names |= {"routed_in": self.routed_norms[0], "routed_out": self.routed_norms[1]}
        norms = {key: scope.norm(name) for key, name in names.items()}
        routed = super().parameters(replace(scope, input_norm=norms["routed_in"].module.weight))
        shared = self.shared.parameters(replace(scope, input_norm=norms["shared_in"].module.weight))
        router_norm = NormParameter(scope.tensor(self.router_norm, scope.hidden).module, scope.norm_spec)
        return {**routed, **shared, **norms, "router_norm": router_norm}

    def prepare(self, ops: Operations, parameters: Loaded, x: Rows, context: BlockContext) -> Rows:
        """Compute the whole result here, since each part's last norm needs the sum over the ranks."""
        shared = self._run_shared(ops, parameters, ops.norm(x, parameters["shared_in"]))
        router_input = ops.multiply(ops.norm(x, parameters["router_norm"]), scale=self.router_scale)
        routed = self._run_routed(ops, parameters, ops.norm(x, parameters["routed_in"]), router_input=router_input)
        if context.all_reduce:
            shared, routed = (ops.call_torch(context.all_reduce, part) for part in (shared, routed))
        return ops.norm(routed, parameters["routed_out"], residual=ops.norm(shared, parameters["shared_out"]))

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        """Return this rank's share of the result, which every rank has whole."""
        return ops.multiply(x, scale=epilogue.get("scale", 1) / self.ranks, residual=epilogue.get("residual"))

    def shard(self, split: Split) -> ExpertsBlock:
        return ExpertsBlock.shard(replace(self, ranks=split.parts), split)
