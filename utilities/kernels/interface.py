"""The contract between the decoder and a back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

PAGE_TOKENS = 32
SCORED_ROWS = 64  # of a prompt whose own log-probabilities are wanted, in one step
MOST_SITE_RANK = 768  # of the adapters of one fused matrix, together
GROUP_SIZE = 32  # how many of an output's int8 weights share a scale
UNLIMITED_WINDOW = 1 << 30
NO_CARGO: NDArray[np.int32] = np.empty(0, np.int32)

Activation: TypeAlias = Literal["none", "relu", "silu", "gelu", "gelu_tanh"]

# Each back end has its own forms of these. The decoder only passes them along.
Rows: TypeAlias = Any  # activations, [tokens, width]
Matrix: TypeAlias = Any
LayerCache: TypeAlias = Any
Adapter: TypeAlias = Any


class Piece(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    start: int  # the position of the first
    pages: Sequence[int]
    sampled: int  # how many of the last of them need logits
    adapter: Adapter | None = None


class AdapterRun(NamedTuple):
    """Neighbouring sequences with the same adapter."""

    adapter: Adapter
    rows: slice
    sampled_rows: slice  # counted among the sampled rows alone


@dataclass(frozen=True)
class Batch:
    """One step's tokens, sequence after sequence, with no padding. Prefill and decode look alike."""

    token_ids: NDArray[np.int32]  # [tokens]
    positions: NDArray[np.int32]  # [tokens]
    first_rows: NDArray[np.int32]  # [sequences + 1]
    page_table: NDArray[np.int32]  # [sequences, pages of the longest]
    sampled_rows: NDArray[np.int32]  # the rows whose logits are wanted
    cargo: NDArray[np.int32] = field(default_factory=NO_CARGO.copy)  # the caller's own, sent in the same copy
    adapter_runs: Sequence[AdapterRun] = ()

    @classmethod
    def of(cls, pieces: Sequence[Piece], cargo: NDArray[np.int32] = NO_CARGO) -> Batch:
        first_rows = [0, *accumulate(len(piece.token_ids) for piece in pieces)]
        page_table = np.zeros((len(pieces), max(len(piece.pages) for piece in pieces)), np.int32)
        for row, piece in zip(page_table, pieces, strict=True):
            row[: len(piece.pages)] = piece.pages
        token_ids = [token for piece in pieces for token in piece.token_ids]
        positions = [piece.start + offset for piece in pieces for offset in range(len(piece.token_ids))]
        sampled_rows = [
            row for piece, end in zip(pieces, first_rows[1:], strict=True) for row in range(end - piece.sampled, end)
        ]
        arrays = (_int32(token_ids), _int32(positions), _int32(first_rows), page_table, _int32(sampled_rows))
        return cls(*arrays, cargo, _adapter_runs(pieces))


@dataclass(frozen=True)
class StepLimits:
    """The most that any batch will hold."""

    tokens: int
    sequences: int
    pages: int  # a shared one counts for each sequence

    @property
    def sampled(self) -> int:
        return self.sequences + SCORED_ROWS


@dataclass(frozen=True)
class StepOutput:
    """On the back end's device, and valid until the next step."""

    logits: torch.Tensor  # [sampled, vocabulary]
    cargo: torch.Tensor


Step: TypeAlias = Callable[[Batch], StepOutput]


@dataclass(frozen=True)
class Projection:
    """A linear layer, laid out as a checkpoint stores it."""

    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None
    scales: torch.Tensor | None = None  # of an int8 weight: fp16 [outputs, groups]

    @classmethod
    def stack(cls, parts: Sequence[Projection]) -> Projection:
        if len(parts) == 1:
            return parts[0]
        biases = [part.bias for part in parts if part.bias is not None]
        scales = [part.scales for part in parts if part.scales is not None]
        weight = torch.cat([part.weight for part in parts])
        return cls(weight, torch.cat(biases) if biases else None, torch.cat(scales) if scales else None)


@dataclass(frozen=True)
class LowRank:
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
        site: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        activation: Activation = "none",
        residual: Rows | None = None,
    ) -> Rows:
        """Multiply, add the bias, then apply the keywords in order. A gated matrix activates its gate.

        `site` is where in a row's adapter, if it has one, the change to this matrix is.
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

    def load_adapter(self, sites: Sequence[LowRank | None]) -> Adapter:
        """Likewise. It may be called while a step runs, and the memory is freed with the result."""

    def page_bytes(self, layers: int, attention: Attention) -> int: ...

    def new_cache(self, layers: int, attention: Attention, pages: int) -> Sequence[LayerCache]: ...

    def compile(self, forward: Callable[[Operations], Rows], limits: StepLimits) -> Step:
        """Make `forward` a function of a batch. It may write to the cache, so call this before any step."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _adapter_runs(pieces: Sequence[Piece]) -> list[AdapterRun]:
    runs, rows, sampled = [], slice(0, 0), slice(0, 0)
    for _, group in groupby(pieces, key=lambda piece: id(piece.adapter)):
        alike = list(group)
        rows = slice(rows.stop, rows.stop + sum(len(piece.token_ids) for piece in alike))
        sampled = slice(sampled.stop, sampled.stop + sum(piece.sampled for piece in alike))
        if alike[0].adapter is not None:
            runs.append(AdapterRun(alike[0].adapter, rows, sampled))
    return runs


def _int32(values: Sequence[int]) -> NDArray[np.int32]:
    return np.array(values, np.int32)
