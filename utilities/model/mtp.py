"""A checkpoint's own head for multi-token prediction (MTP), as DeepSeek-V3 introduced it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from utilities.kernels.interface import Operations, Rows
from utilities.model.blocks.base import Block
from utilities.model.modules import Axis, Loaded, MatrixParameter, ParameterTable, Scope


@dataclass(frozen=True)
class MtpHead:
    """A very small decoder that guesses the token after next. It shares the model's embedding and output matrix.

    Each of its rows starts from the model's final hidden state at one token, and the embedding of the next.
    """

    embedding_norm: str
    hidden_norm: str
    projection: str  # from those two, side by side, to the first layer's input
    final_norm: str
    layers: Sequence[Sequence[Block]]
    first_layer: int = 0  # the index that the first has in its tensors' names

    @property
    def prefix(self) -> str:
        """What the names of all its tensors start with."""
        return commonprefix([self.projection, self.final_norm])  # noqa: RUF071 - these are not paths

    def parameters(self, scope: Scope) -> ParameterTable:
        """Return its parameters outside the layers."""
        projection = scope.linear(self.projection, scope.hidden, Axis(2 * scope.hidden.size), has_bias=False)
        return {
            "next_token_norm": scope.norm(self.embedding_norm),
            "hidden_norm": scope.norm(self.hidden_norm),
            "projection": MatrixParameter([projection]),
            "final_norm": scope.norm(self.final_norm),
        }

    @staticmethod
    def combine(ops: Operations, parameters: Loaded, embedded: Rows, hidden: Rows) -> Rows:
        """Compute the first layer's input."""
        normed = [ops.norm(embedded, parameters["next_token_norm"]), ops.norm(hidden, parameters["hidden_norm"])]
        return parameters["projection"](ops, ops.concatenate(normed))
