"""The head of a model that embeds or classifies texts, whose hidden states are pooled outside the step."""

from __future__ import annotations

from dataclasses import dataclass

from utilities.kernels.interface import Operations, Rows
from utilities.model.heads.base import Head
from utilities.model.modules import Loaded, ParameterTable, Scope


@dataclass(frozen=True)
class HiddenStates(Head):
    """Returns the trunk's states as they are. Any head that the checkpoint has is left for others to read."""

    def parameters(self, scope: Scope) -> ParameterTable:
        return {}

    def forward(self, ops: Operations, parameters: Loaded, hidden: Rows) -> Rows:
        return hidden
