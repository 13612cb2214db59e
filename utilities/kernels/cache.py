"""What each layer keeps of a sequence. It imports no torch, so the scheduler can use it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class HeadShape:
    """The sizes of a layer's attention heads, which also decide the size of its KV cache."""

    heads: int
    kv_heads: int
    head_dim: int

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def queries_per_kv_head(self) -> int:
        return self.heads // self.kv_heads


@dataclass(frozen=True)
class CacheSpec(HeadShape):
    """The keys and values that one layer stores."""

    window: int | None = None  # the widest sliding window of the layers that read them, if each of those has one
