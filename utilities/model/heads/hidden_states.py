"""The head of a model that embeds or classifies texts, whose hidden states are pooled outside the step."""

from __future__ import annotations

from dataclasses import dataclass

from utilities.kernels.interface import Operations, Rows
from utilities.model.heads.base import Head
from utilities.model.modules import Loaded, ParameterTable, Scope


@dataclass(frozen=True)
class Classifier:
    """The modules that follow the pooling in a family's sequence classifier. The defaults are those of a decoder."""

    pooling: str = "lasttoken"
    dense: str | None = None
    activation: str = "tanh"  # after `dense`, by the name that transformers' configs use
    norm: str | None = None  # a LayerNorm
    output: str = "score"


@dataclass(frozen=True)
class HiddenStates(Head):
    """Returns the trunk's states as they are. Any head that the checkpoint has is left for others to read."""

    classifier: Classifier = Classifier()

    def parameters(self, scope: Scope) -> ParameterTable:
        return {}

    def forward(self, ops: Operations, parameters: Loaded, hidden: Rows) -> Rows:
        return hidden
