"""One rank's part of a decoder: some heads, some of the MLP's columns and some of the vocabulary.

A shard is a smaller decoder with the same names and layout, so the rest of the code loads it like any other.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from utilities.errors import LoadError
from utilities.model.spec import DecoderSpec
from utilities.model.weights import Weights


def part_of(count: int, index: int, parts: int) -> range:
    """The parts differ in length by one at most."""
    return range(count * index // parts, count * (index + 1) // parts)


class Shard:
    def __init__(self, whole: DecoderSpec, rank: int, ranks: int) -> None:
        attention = whole.attention
        if ranks > attention.heads:
            raise LoadError(f"tensor_parallel_degree is {ranks}, and the limit is the model's {attention.heads} heads")
        self.whole, self.rank, self.ranks = whole, rank, ranks
        self._group = group = attention.heads // attention.kv_heads
        if ranks <= attention.kv_heads:
            self._kv_heads, self.kv_copies = part_of(attention.kv_heads, rank, ranks), 1
            self._heads = range(self._kv_heads.start * group, self._kv_heads.stop * group)
        else:  # several ranks hold the same KV head, and share out its query heads
            holders = [part_of(ranks, kv_head, attention.kv_heads) for kv_head in range(attention.kv_heads)]
            kv_head = next(kv_head for kv_head, its_ranks in enumerate(holders) if rank in its_ranks)
            self._kv_heads, self.kv_copies = range(kv_head, kv_head + 1), len(holders[kv_head])
            members = part_of(group, holders[kv_head].index(rank), self.kv_copies)
            self._heads = range(kv_head * group + members.start, kv_head * group + members.stop)
        self.vocabulary, self._mlp = part_of(whole.vocab_size, rank, ranks), part_of(whole.mlp_size, rank, ranks)
        slopes = None if attention.slopes is None else attention.slopes[self._heads.start : self._heads.stop].clone()
        self.spec = replace(
            whole,
            names=whole.names if rank == 0 else replace(whole.names, positions=None),  # the ranks' sum has them once
            attention=replace(attention, heads=len(self._heads), kv_heads=len(self._kv_heads), slopes=slopes),
            mlp_size=len(self._mlp),
            vocab_size=len(self.vocabulary) + 1,  # and a row of zeros, which stands for other ranks' tokens
        )
        self._outputs, self._inputs = self._cuts()

    def of_outputs(self, module: str, tensor: Tensor) -> Tensor:
        """Our part of [a module's outputs, ...]."""
        return tensor[self._outputs[module]] if module in self._outputs else tensor

    def of_inputs(self, module: str, tensor: Tensor) -> Tensor:
        """Our part of [..., a module's inputs]."""
        return tensor[..., self._inputs[module]] if module in self._inputs else tensor

    def of_stored(self, name: str, tensor: Tensor) -> Tensor:
        (module, _, part), names = name.rpartition("."), self.whole.names
        if module in (names.embedding, names.head):
            rows = tensor[self.vocabulary.start : self.vocabulary.stop]
            return torch.cat([rows, torch.zeros_like(rows[:1])])
        if tensor.ndim == 1:
            added_by_rank_0 = part == "bias" and module in self._inputs and self.rank > 0
            return torch.zeros_like(tensor) if added_by_rank_0 else self.of_outputs(module, tensor)
        if self.whole.layout.transposed:
            return self.of_inputs(module, self.of_outputs(module, tensor.T)).T
        return self.of_inputs(module, self.of_outputs(module, tensor))

    def _cuts(self) -> tuple[dict[str, slice | Tensor], dict[str, slice | Tensor]]:
        whole, names, size = self.whole, self.whole.names, self.whole.attention.head_dim
        queries, keys = (slice(heads.start * size, heads.stop * size) for heads in (self._heads, self._kv_heads))
        mlp = slice(self._mlp.start, self._mlp.stop)
        qkv: list[slice | Tensor] = [queries, keys, keys] if len(names.qkv) == 3 else [self._fused_rows()]
        outputs = [*zip(names.qkv, qkv, strict=True), (names.mlp_up, mlp), (names.mlp_gate, mlp)]
        if names.qk_norms and not whole.qk_norm_per_head:
            outputs += zip(names.qk_norms, (queries, keys), strict=True)
        inputs = [(names.attention_output, queries), (names.mlp_down, mlp)]
        layers = range(whole.layers)
        return (
            {name.format(layer): cut for name, cut in outputs if name for layer in layers},
            {name.format(layer): cut for name, cut in inputs for layer in layers},
        )

    def _fused_rows(self) -> Tensor:
        attention, group = self.whole.attention, self._group
        if self.whole.layout.qkv_by_group:
            queries = [head + head // group * 2 for head in self._heads]
            heads = sorted(
                queries + [kv_head * (group + 2) + group + part for kv_head in self._kv_heads for part in (0, 1)]
            )
        else:
            firsts = (attention.heads, attention.heads + attention.kv_heads)
            heads = [*self._heads, *(first + kv_head for first in firsts for kv_head in self._kv_heads)]
        return (torch.tensor(heads)[:, None] * attention.head_dim + torch.arange(attention.head_dim)).flatten()


class ShardedWeights:
    """A checkpoint's tensors are mapped, so only the pages of our part are read."""

    def __init__(self, whole: Weights, shard: Shard) -> None:
        self.dtype, self._whole, self._shard = whole.dtype, whole, shard

    def read(self, name: str) -> Tensor:
        return self._shard.of_stored(name, self._whole.read(name))
