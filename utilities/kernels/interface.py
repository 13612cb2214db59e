"""The contract between the decoder and a back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

PAGE_TOKENS = 32

Activation: TypeAlias = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]
Logits: TypeAlias = NDArray[np.float32]

# Each back end has its own forms of these. The decoder only passes them along.
Rows: TypeAlias = Any  # activations, [tokens, width]
Matrix: TypeAlias = Any
LayerCache: TypeAlias = Any


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence, with no padding. Prefill and decode look alike."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    first_rows: NDArray[np.int32]  # [sequences + 1]
    page_table: NDArray[np.int32]  # [sequences, pages of the longest]
    sampled_rows: NDArray[np.int32]  # the rows whose logits are wanted


@dataclass(frozen=True)
class Projection:
    """A linear layer as a checkpoint stores it."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Norm:
    """LayerNorm, or RMSNorm without `subtract_mean`. A wider row is normalised in runs of the weight's length."""

    weight: torch.Tensor  # fp32
    bias: torch.Tensor | None
    eps: float
    subtract_mean: bool


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Column i of a head is paired with column i + len(frequencies)."""

    frequencies: torch.Tensor  # fp32
    scale: float = 1.0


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
        scale: float = 1.0,
        clip: float = math.inf,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """Multiply, add the bias, then apply the keywords in order. A gated matrix activates its gate."""

    def split(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]: ...

    def rotation(self, rope: Rope) -> Rows:
        """The cosines, then the sines, of each token's angles."""

    def attend(
        self, queries: Rows, keys: Rows, values: Rows, rotation: Rows | None, cache: LayerCache, attention: Attention
    ) -> Rows:
        """Rotate, store the new keys and values in their pages, and attend causally over what is stored."""

    def keep_sampled(self, x: Rows) -> Rows: ...


class Backend(Protocol):
    description: str
    device: torch.device
    dtype: torch.dtype

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> Matrix:
        """Copy a layer, in `dtype`, into the back end's own memory."""

    def page_bytes(self, layers: int, attention: Attention) -> int: ...

    def new_cache(self, layers: int, attention: Attention, pages: int) -> Sequence[LayerCache]: ...

    def compile(
        self, forward: Callable[[Operations], Rows], max_tokens: int, max_sequences: int
    ) -> Callable[[Batch], Logits]:
        """Make `forward` a function of a batch. Its result, [sampled, vocabulary], lasts until the next call."""
