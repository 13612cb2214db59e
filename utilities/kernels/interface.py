"""The contract between the decoder and a back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import torch

from utilities.kernels.batch import Adapter, Batch, StepLimits
from utilities.quantization.formats import Projection

MAX_SLOT_RANK = 768  # of the adapters of one fused matrix, together
UNLIMITED_WINDOW = 1 << 30

Activation: TypeAlias = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]

# Each back end has its own forms of these. The decoder only passes them along.
Rows: TypeAlias = Any  # activations, [tokens, width]
Matrix: TypeAlias = Any
LayerCache: TypeAlias = Any


# One forward pass. Its logits, [sampled rows, vocabulary], are on the device and valid until the next call.
Step: TypeAlias = Callable[[Batch], torch.Tensor]


@dataclass(frozen=True)
class LoraWeights:
    """What an adapter adds to one matrix: `up @ down`, and to its gate `gate @ down`."""

    down: Projection
    up: Projection
    gate: Projection | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm without `subtract_mean`. A wider row is normalised in runs of the weight's length."""

    weight: torch.Tensor  # fp32
    bias: torch.Tensor | None
    eps: float
    subtract_mean: bool


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Column i of a head is paired with column i + len(frequencies). Later columns do not turn."""

    frequencies: torch.Tensor  # fp32
    scale: float = 1.0
    stretch: float = 1.0  # how many times its config's positions the model may reach


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many keys a query sees, its own included
    slopes: torch.Tensor | None = None  # ALiBi: fp32 [heads]


class Operations(Protocol):
    """The operations of one step, over that step's batch. None changes its inputs."""

    def embed(self, tokens: Matrix, positions: Matrix | None) -> Rows: ...

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(
        self,
        x: Rows,
        matrix: Matrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """Multiply, add the bias, then apply the keywords in order. A gated matrix activates its gate.

        `lora_slot` is where in a row's adapter, if it has one, the change to this matrix is.
        """

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]: ...

    def rotation(self, rope: Rope) -> Rows:
        """The cosines, then the sines, of each token's angles."""

    def attend(
        self, queries: Rows, keys: Rows, values: Rows, rotation: Rows | None, cache: LayerCache, attention: Attention
    ) -> Rows:
        """Rotate, store the new keys and values in their pages, and attend causally over what is stored."""

    def keep_sampled(self, x: Rows) -> Rows: ...

    def through(self, function: Callable[[torch.Tensor], torch.Tensor], x: Rows) -> Rows:
        """Call torch code, such as a collective, that keeps the shape. Unlike the others, it may overwrite `x`."""


class Backend(Protocol):
    description: str
    device: torch.device
    dtype: torch.dtype
    samples_on_device: bool

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> Matrix:
        """Copy a layer, in `dtype` unless it is int8, into the back end's own memory."""

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> Adapter:
        """Likewise. It may be called while a step runs, and the memory is freed with the result."""

    def page_bytes(self, layers: int, attention: Attention) -> int: ...

    def new_cache(self, layers: int, attention: Attention, pages: int) -> Sequence[LayerCache]: ...

    def compile(self, forward: Callable[[Operations], Rows], limits: StepLimits) -> Step:
        """Make `forward` a function of a batch. It may write to the cache, so call this before any step."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
