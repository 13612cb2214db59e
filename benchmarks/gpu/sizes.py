"""The models that the stages measure, and how --tiny shrinks every size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from utilities.kernels.interface import Attention
from utilities.kernels.sampling import Filters

Item = TypeVar("Item")

LLAMA = Attention(32, 8, 128, scale=128**-0.5)
SAMPLED = Filters(temperature=0.8, top_p=0.95)


class Model(NamedTuple):
    shape: str  # one of `REAL_SHAPES`
    quantize: str | None = None


MODELS = {
    "Llama-3-8B": Model("Llama-3-8B"),
    "Llama-3-8B int4": Model("Llama-3-8B", "int4"),
    "MPT-7B": Model("MPT-7B"),
    "Granite-4.0-H-Tiny": Model("Granite-4.0-H-Tiny"),
}


class Sizes(NamedTuple):
    """Returns each real size as it is, or else one that Triton's interpreter can get through."""

    is_tiny: bool

    def width(self, columns: int) -> int:
        return (128 if columns > 4096 else 64) if self.is_tiny else columns

    def dim(self, head_dim: int) -> int:
        return 16 if self.is_tiny else head_dim

    def count(self, heads_or_experts: int) -> int:
        return min(heads_or_experts, 4 if heads_or_experts > 64 else 2) if self.is_tiny else heads_or_experts

    def rows(self, rows: int) -> int:
        return min(rows, 3) if self.is_tiny else rows

    def length(self, tokens: int) -> int:
        return tokens.bit_length() if self.is_tiny else tokens

    def some(self, variants: Sequence[Item]) -> Sequence[Item]:
        return variants[:1] if self.is_tiny else variants

    def sequences(self, lengths: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Shrink how many tokens each sequence has in the cache and in the step."""
        shrunk = [(min(cached, 32 + self.length(cached)), self.length(tokens)) for cached, tokens in lengths]
        return shrunk if self.is_tiny else list(lengths)

    def attention(self, real: Attention) -> Attention:
        kv_heads, dim = 1 if self.is_tiny else real.kv_heads, self.dim(real.head_dim)
        return Attention(kv_heads * self.count(real.queries_per_kv_head), kv_heads, dim, scale=dim**-0.5)
