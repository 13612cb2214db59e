"""Per-layer embeddings: each layer gets a small input of its own from the token, as in Gemma 4's E2B and E4B."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from utilities.kernels.interface import Activation, Operations, Rows
from utilities.model.blocks.base import AllReduce, Block, BlockContext
from utilities.model.modules import Axis, Loaded, MatrixParameter, ParameterTable, Role, Scope, Split


@dataclass(frozen=True)
class LayerInputs:
    """Computes every layer's input before the first layer: a row of a table, plus a projection of the embedding."""

    size: int  # of one layer's
    table: str
    projection: str
    norm: str

    def parameters(self, scope: Scope, layers: int) -> ParameterTable:
        width = Axis(layers * self.size)
        table = scope.linear(self.table, scope.vocabulary, width, has_bias=False, role=Role.TABLE)
        projection = scope.linear(self.projection, width, scope.hidden, has_bias=False)
        return {
            "layer_input_table": MatrixParameter([table]),
            "layer_input_projection": MatrixParameter([projection], lora_slot=0),
            "layer_input_norm": scope.norm(self.norm, Axis(self.size)),
        }

    def forward(
        self, ops: Operations, parameters: Loaded, embedded: Rows, hidden_size: int, all_reduce: AllReduce | None
    ) -> Rows:
        """Return [tokens, layers * size]."""
        looked_up = ops.embed(parameters["layer_input_table"].matrix, None, self.size**0.5)
        if all_reduce:
            looked_up = ops.call_torch(all_reduce, looked_up)
        projected = parameters["layer_input_projection"](ops, embedded, scale=hidden_size**-0.5)
        return ops.norm(projected, parameters["layer_input_norm"], residual=looked_up)


@dataclass(frozen=True)
class LayerInputBlock(Block):
    """Gates the layer's own input by the residual stream, and projects it to the stream's width."""

    size: int
    gate: str
    output: str
    activation: Activation
    others: tuple[int, int] = (0, 0)  # how many of the input's columns other ranks have, before and after this one's

    def parameters(self, scope: Scope) -> ParameterTable:
        inner = Axis.split_evenly(self.size)
        return {
            "gate": MatrixParameter([scope.linear(self.gate, inner, scope.hidden, has_bias=False)]),
            "output": MatrixParameter([scope.linear(self.output, scope.hidden, inner, False, Role.MLP_DOWN)]),
        }

    def prepare(self, ops: Operations, parameters: Loaded, x: Rows, context: BlockContext) -> Rows:
        _, own, _ = ops.split(context.layer_input, [self.others[0], self.size, self.others[1]])
        # The input is the sum of two terms, which is scaled back to the size of one.
        return ops.multiply(own, parameters["gate"](ops, x, activation=self.activation), scale=0.5**0.5)

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        return parameters["output"](ops, x, **epilogue)

    def shard(self, split: Split) -> LayerInputBlock:
        own = split.of(self.size)
        return replace(self, size=len(own), others=(own.start, self.size - own.stop))

    def activation_width(self, hidden_size: int) -> int:
        return 2 * self.size
