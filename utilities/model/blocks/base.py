"""What every kind of block has. The rest of the model knows a block only by these two classes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from utilities.kernels.cache import AnyCacheSpec
from utilities.kernels.interface import LayerCache, Norm, Operations, Rope, Rows
from utilities.model.modules import Loaded, ParameterTable, Scope, Split

AllReduce: TypeAlias = Callable[[Tensor], Tensor]


class BlockContext(NamedTuple):
    """What the trunk gives a block that is not a mixer, beside its input."""

    layer_input: Rows | None  # if the model gives each layer an input of its own
    all_reduce: AllReduce | None  # under tensor parallelism


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """A part of a layer that reads the residual stream and adds its result to it.

    A block is a frozen, hashable description, with no weights. Its names are those of modules, without `.weight`
    or `.bias`, and with `{}` for the layer's index. The trunk applies the norms and adds the residual.
    """

    norm: str | None = None  # on its input
    output_norm: str | None = None  # on its result
    stream_norm: str | None = None  # on the stream, once the result is added
    parallel: bool = False  # it reads what the block before it read, and without a `norm`, through that block's
    stream_scale: str | None = None  # the whole name of a number that multiplies the stream, once the result is added

    @abstractmethod
    def parameters(self, scope: Scope) -> ParameterTable:
        """Return its rows of the table of parameters, apart from the norms."""

    def prepare(self, ops: Operations, parameters: Loaded, x: Rows, context: BlockContext) -> Rows:
        """Return what `project` runs on, in a block that needs more than its input. A mixer has `mix` instead."""
        return x

    @abstractmethod
    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        """Compute the result from each row alone. Its last operation must take the `scale` and the `residual`."""

    @abstractmethod
    def shard(self, split: Split) -> Block:
        """Return the smaller block that one rank runs. The ranks' results are summed."""

    @abstractmethod
    def activation_width(self, hidden_size: int) -> int:
        """Estimate how many activations a token has inside the block."""

    def shrink(self, width: int) -> Block:
        """Return the block for the self-check, with `width` for any large size that no kernel is specialised on."""
        return self


class MixerContext(NamedTuple):
    """What the trunk gives a mixer beside its input."""

    cache: LayerCache
    rotation: Rows | None  # the angles of its `rope`
    reused_input: Rows | None  # the input of the layer that its `input_from` names, before any norm
    all_reduce: AllReduce | None  # under tensor parallelism


@dataclass(frozen=True, kw_only=True)
class Mixer(Block):
    """A block through which a token sees the others. `mix` runs on every row, and `project` on what it returns."""

    rope: Rope | None = None
    cache_from: int | None = None  # an earlier layer whose first cache this one reads, having none of its own
    input_from: int | None = None  # an earlier layer whose input it reads too

    @property
    @abstractmethod
    def cache(self) -> AnyCacheSpec:
        """What it needs kept of a sequence."""

    @abstractmethod
    def mix(self, ops: Operations, parameters: Loaded, x: Rows, context: MixerContext) -> Rows:
        """Store what the new tokens add to the cache, and return what each of them finds there."""


def norm_if_any(ops: Operations, x: Rows, norm: Norm | None) -> Rows:
    return ops.norm(x, norm) if norm else x
