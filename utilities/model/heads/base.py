"""What every kind of head has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from utilities.kernels.interface import Operations, Rows
from utilities.model.modules import Loaded, ParameterTable, Scope


@dataclass(frozen=True)
class Head(ABC):
    """What follows the trunk. Like a block, it is a description, and holds no weights."""

    @abstractmethod
    def parameters(self, scope: Scope) -> ParameterTable:
        """Return its rows of the table of parameters."""

    @abstractmethod
    def forward(self, ops: Operations, parameters: Loaded, hidden: Rows) -> Rows:
        """Compute the sampled rows' outputs. `parameters` has the trunk's too, such as its `embedding`."""
