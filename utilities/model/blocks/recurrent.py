"""What the recurrent blocks share: a short convolution, and in most of them a scan whose heads share keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from utilities.errors import CannotSplitError, LoadError, UnsupportedError
from utilities.kernels.cache import HeadShape, StateSpec
from utilities.kernels.interface import MAX_KEY_DIM, MAX_TAPS, Activation, Convolution, Operations, Rows, Scan
from utilities.model.blocks.attention import RankHeads, assign_heads
from utilities.model.blocks.base import Mixer, MixerContext
from utilities.model.modules import Axis, Loaded, ParameterTable, Scope, Split

Self = TypeVar("Self", bound="ScanBlock")


@dataclass(frozen=True, kw_only=True)
class RecurrentBlock(Mixer):
    """A block with a causal convolution of each channel. Its tensors are in one `module`, under the usual names."""

    module: str
    taps: int  # how many tokens the convolution spans
    convolution_bias: bool = False
    bias: bool = False  # of the input's and the output's projections

    def __post_init__(self) -> None:
        if not 1 <= self.taps <= MAX_TAPS:
            raise UnsupportedError(f"its convolutions span {self.taps} tokens, and our kernels take 1 to {MAX_TAPS}")

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        return parameters["output"](ops, x, **epilogue)

    def _convolution_parameters(self, scope: Scope, name: str, channels: Axis) -> ParameterTable:
        name = f"{self.module}.{name}"
        table: ParameterTable = {"taps": scope.tensor(f"{name}.weight", channels, Axis(1), Axis(self.taps))}
        if self.convolution_bias:
            table["convolution_bias"] = scope.tensor(f"{name}.bias", channels)
        return table

    def _convolve(
        self, ops: Operations, parameters: Loaded, x: Rows, context: MixerContext, activation: Activation = "none"
    ) -> Rows:
        convolution = Convolution(parameters["taps"], parameters.get("convolution_bias"), activation)
        return ops.convolve(x, convolution, context.cache)


class Part(NamedTuple):
    """One of the things that a fused tensor holds, with `width` rows for each head, or for each key head."""

    width: int
    of_key_heads: bool = False


@dataclass(frozen=True, kw_only=True)
class ScanBlock(RecurrentBlock):
    """A block that convolves its queries, keys and values, and then scans them. Its state is the two operations'."""

    heads: int
    key_heads: int  # of the queries too
    key_dim: int
    value_dim: int
    norm_eps: float
    activation: Activation = "silu"  # of the convolution

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.key_heads < 1 or self.heads % self.key_heads:
            raise LoadError(f"config.json: {self.heads} recurrent heads cannot share {self.key_heads} keys evenly")
        if self.key_dim > MAX_KEY_DIM:
            raise UnsupportedError(f"its recurrent keys are {self.key_dim} wide, and our kernels take {MAX_KEY_DIM}")

    @property
    def cache(self) -> StateSpec:
        return StateSpec(self.taps * self._channels + self.key_dim * self._value_width)

    @property
    def _key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def _value_width(self) -> int:
        return self.heads * self.value_dim

    @property
    def _channels(self) -> int:
        return 2 * self._key_width + self._value_width

    def shard(self: Self, split: Split) -> Self:
        """Divide the heads as attention's are, so with more ranks than key heads, several hold a copy of one."""
        if split.parts > self.heads:
            raise CannotSplitError(
                f"tensor_parallel_degree is {split.parts}, and the limit is the model's {self.heads} recurrent heads"
            )
        own = self._own_heads(split)
        return replace(self, heads=len(own.queries), key_heads=len(own.kv))

    def activation_width(self, hidden_size: int) -> int:
        return 3 * self._channels + 4 * self._value_width

    def _scan_parameters(self, scope: Scope) -> ParameterTable:
        heads = self._per_head(1)
        return {
            "log_rates": scope.tensor(f"{self.module}.A_log", heads),
            "step_bias": scope.tensor(f"{self.module}.dt_bias", heads),
        }

    def _scan(
        self,
        ops: Operations,
        parameters: Loaded,
        qkv: Sequence[Rows],
        steps: Rows,
        strengths: Rows | None,
        context: MixerContext,
    ) -> Rows:
        weights = parameters["log_rates"], parameters["step_bias"], parameters.get("skip")
        scan = Scan(self.heads, self.key_heads, self.key_dim, self.value_dim, *weights)
        queries, keys, values = qkv
        after_convolution = context.cache._replace(offset=context.cache.offset + self.taps * self._channels)
        return ops.scan(queries, keys, values, steps, strengths, scan, after_convolution)

    def _own_heads(self, split: Split) -> RankHeads:
        return assign_heads(HeadShape(self.heads, self.key_heads, self.key_dim), split)

    def _per_head(self, width: int) -> Axis:
        """Return an axis with this many entries for each head."""

        def held_by(split: Split) -> range:
            heads = self._own_heads(split).queries
            return range(heads.start * width, heads.stop * width)

        return Axis(self.heads * width, held_by)

    def _fused(self, parts: Sequence[Part], by_key_head: bool = False) -> Axis:
        """Return an axis that holds these parts: one after another, or with `by_key_head`, all of each key head's."""
        stored = self._stored_rows(parts, by_key_head)

        def held_by(split: Split) -> Tensor:
            own = self._own_heads(split)
            held = (
                rows[own.kv if part.of_key_heads else own.queries] for part, rows in zip(parts, stored, strict=True)
            )
            return torch.cat([rows.flatten() for rows in held]).sort().values

        return Axis(sum(rows.numel() for rows in stored), held_by)

    def _stored_rows(self, parts: Sequence[Part], by_key_head: bool) -> list[Tensor]:
        """Return where a fused axis has each part, as [head, width]."""
        runs = self.key_heads if by_key_head else 1
        sizes = [part.width * (self.key_heads if part.of_key_heads else self.heads) // runs for part in parts]
        pieces = torch.arange(runs * sum(sizes)).view(runs, -1).split_with_sizes(sizes, dim=1)
        return [piece.reshape(-1, part.width) for part, piece in zip(parts, pieces, strict=True)]
