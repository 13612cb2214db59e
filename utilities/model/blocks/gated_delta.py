"""Gated DeltaNet: linear attention whose state decays, and corrects what it recalls for each new key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch

from utilities.kernels.interface import Norm, Operations, Rows
from utilities.model.blocks.base import MixerContext
from utilities.model.blocks.recurrent import Part, ScanBlock
from utilities.model.modules import Axis, Loaded, MatrixParameter, ParameterTable, Role, Scope


@dataclass(frozen=True, kw_only=True)
class GatedDeltaBlock(ScanBlock):
    by_key_head: bool = False  # the input's projections are fused in pairs, and stored one key head after another

    def parameters(self, scope: Scope) -> ParameterTable:
        keys, values, one = Part(self.key_dim, of_key_heads=True), Part(self.value_dim), Part(1)
        output = scope.linear(f"{self.module}.out_proj", scope.hidden, self._per_head(self.value_dim), self.bias)
        return {
            **_apart_if_unlike(scope, self._projection(scope, {"qkv": [keys, keys, values], "z": [values]})),
            "rates": self._projection(scope, {"b": [one], "a": [one]}, Role.ROUTER),
            **self._convolution_parameters(scope, "conv1d", self._fused([keys, keys, values])),
            **self._scan_parameters(scope),
            # Not `scope.norm`, since it is stored as it is even where the model's other norms have an offset.
            "head_norm": scope.tensor(f"{self.module}.norm.weight", Axis(self.value_dim)),
            "output": MatrixParameter([output]),
        }

    def mix(self, ops: Operations, parameters: Loaded, x: Rows, context: MixerContext) -> Rows:
        if "gate" in parameters:
            channels, gate = parameters["input"](ops, x), parameters["gate"](ops, x)
        else:
            channels, gate = ops.split(parameters["input"](ops, x), [self._channels, self._value_width])
        strengths, steps = ops.split(parameters["rates"](ops, x), [self.heads, self.heads])
        channels = self._convolve(ops, parameters, channels, context, self.activation)
        qkv = ops.split(channels, [self._key_width, self._key_width, self._value_width])
        y = self._scan(ops, parameters, qkv, steps, strengths, context)
        norm = Norm(parameters["head_norm"], None, self.norm_eps, subtract_mean=False)
        return ops.multiply(ops.norm(y, norm), gate, activation="silu")

    def _projection(
        self, scope: Scope, parts: Mapping[str, Sequence[Part]], role: Role | None = None
    ) -> MatrixParameter:
        """Return one matrix for some of the input's projections, given the parts of each by its name's ending."""
        row_order = None
        if self.by_key_head:
            all_parts = list(chain(*parts.values()))
            parts = {"".join(parts): all_parts}
            row_order = torch.cat([rows.flatten() for rows in self._stored_rows(all_parts, by_key_head=True)])
        axes = {f"{self.module}.in_proj_{ending}": self._fused(own, self.by_key_head) for ending, own in parts.items()}
        modules = [scope.linear(name, axis, scope.hidden, self.bias, role) for name, axis in axes.items()]
        return MatrixParameter(modules, row_order=row_order)


def _apart_if_unlike(scope: Scope, projection: MatrixParameter) -> ParameterTable:
    """Keep the gate's projection apart from the rest if its format differs, as it does in most GGUF files."""
    if scope.have_one_format(projection.parts):
        return {"input": projection}
    channels, gate = projection.parts
    return {"input": MatrixParameter([channels]), "gate": MatrixParameter([gate])}
