"""A short convolution between two gates."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from utilities.kernels.cache import StateSpec
from utilities.kernels.interface import Operations, Rows
from utilities.model.blocks.base import MixerContext
from utilities.model.blocks.recurrent import RecurrentBlock
from utilities.model.modules import Axis, Loaded, MatrixParameter, ParameterTable, Scope, Split


@dataclass(frozen=True, kw_only=True)
class ShortConvolutionBlock(RecurrentBlock):
    channels: int

    @property
    def cache(self) -> StateSpec:
        return StateSpec(self.taps * self.channels)

    def parameters(self, scope: Scope) -> ParameterTable:
        size, inner = self.channels, Axis.split_evenly(self.channels)
        thirds = Axis(3 * size, lambda split: torch.arange(3 * size).view(3, size)[:, split.of(size)].flatten())
        return {
            "input": MatrixParameter([scope.linear(f"{self.module}.in_proj", thirds, scope.hidden, self.bias)]),
            **self._convolution_parameters(scope, "conv", inner),
            "output": MatrixParameter([scope.linear(f"{self.module}.out_proj", scope.hidden, inner, self.bias)]),
        }

    def mix(self, ops: Operations, parameters: Loaded, x: Rows, context: MixerContext) -> Rows:
        input_gate, output_gate, channels = ops.split(parameters["input"](ops, x), [self.channels] * 3)
        return ops.multiply(self._convolve(ops, parameters, ops.multiply(channels, input_gate), context), output_gate)

    def shard(self, split: Split) -> ShortConvolutionBlock:
        return replace(self, channels=len(split.of(self.channels)))

    def activation_width(self, hidden_size: int) -> int:
        return 6 * self.channels
