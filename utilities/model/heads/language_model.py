"""The head that gives the next token's logits."""

from __future__ import annotations

from dataclasses import dataclass, replace

from utilities.kernels.interface import Operations, Rows
from utilities.model.heads.base import Head
from utilities.model.modules import Loaded, MatrixParameter, ParameterTable, Role, Scope


@dataclass(frozen=True)
class LanguageModelHead(Head):
    name: str
    tied_to: str | None  # the embedding table, if that is its weight
    bias: bool
    scale: float
    soft_cap: float | None

    def parameters(self, scope: Scope) -> ParameterTable:
        if self.tied_to and not self.bias:  # so that the table is held once
            return {}
        module = scope.linear(self.name, scope.vocabulary, scope.hidden, self.bias, Role.TABLE)
        return {"head": MatrixParameter([replace(module, weight=f"{self.tied_to or self.name}.weight")])}

    def forward(self, ops: Operations, parameters: Loaded, hidden: Rows) -> Rows:
        matrix = parameters.get("head", parameters["embedding"])
        return matrix(ops, hidden, scale=self.scale, soft_cap=self.soft_cap)  # [sampled, vocabulary]
