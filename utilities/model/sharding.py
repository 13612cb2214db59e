"""One tensor-parallel rank's part of a decoder: some heads, some of each MLP's columns and some of the vocabulary.

A shard is a smaller decoder with the same names and layout, so the rest of the code loads it like any other.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from utilities.errors import CannotSplitError
from utilities.kernels.interface import HeadShape
from utilities.model.parameters import Axis, all_modules
from utilities.model.spec import DecoderSpec, LayerSpec
from utilities.model.weights import Weights
from utilities.quantization.formats import QuantizedTensor, Weight
from utilities.quantization.grouping import select_inputs


def split_range(count: int, index: int, parts: int) -> range:
    """Cut `range(count)` into `parts` that differ in length by one at most, and return the one at `index`."""
    return range(count * index // parts, count * (index + 1) // parts)


class _RankHeads(NamedTuple):
    queries: range
    kv: range
    kv_copies: int  # how many ranks hold each of these KV heads


class Shard:
    """Knows the spec of one rank's decoder, and which part of each tensor belongs to that rank."""

    def __init__(self, whole: DecoderSpec, rank: int, ranks: int) -> None:
        shape = whole.head_shape
        if ranks > shape.heads:
            raise CannotSplitError(
                f"tensor_parallel_degree is {ranks}, and the limit is the model's {shape.heads} heads"
            )
        self.whole = whole
        self.rank = rank
        self.ranks = ranks
        self.vocabulary = split_range(whole.vocab_size, rank, ranks)
        self._heads = _assign_heads(shape, rank, ranks)
        self.kv_copies = self._heads.kv_copies
        mlp = split_range(whole.mlp_size, rank, ranks)
        self.spec = replace(
            whole.map_layers(self._shard_layer),
            # The ranks' embeddings are summed, so only one of them may add the positions.
            names=whole.names if rank == 0 else replace(whole.names, positions=None),
            mlp_size=len(mlp),
            vocab_size=len(self.vocabulary) + 1,  # one more row, of zeros, stands for the other ranks' tokens
        )
        self._indices: dict[Axis, slice | Tensor] = {
            Axis.VOCABULARY: _as_slice(self.vocabulary),
            Axis.QUERIES: _as_slice(self._heads.queries, width=shape.head_dim),
            Axis.KEYS: _as_slice(self._heads.kv, width=shape.head_dim),
            Axis.FUSED_QKV: self._fused_qkv_rows(),
            Axis.MLP: _as_slice(mlp),
            Axis.FUSED_GATE_UP: _gate_and_up_rows(mlp, whole.mlp_size),
        }
        if whole.experts:  # every rank routes alike, and holds a part of every expert
            expert_mlp = split_range(whole.experts.mlp_size, rank, ranks)
            self.spec = replace(self.spec, experts=replace(whole.experts, mlp_size=len(expert_mlp)))
            self._indices[Axis.EXPERT_MLP] = _as_slice(expert_mlp)
            self._indices[Axis.EXPERT_FUSED_GATE_UP] = _gate_and_up_rows(expert_mlp, whole.experts.mlp_size)

    def is_split(self, axis: Axis | None) -> bool:
        return axis in self._indices

    def select(self, tensor: Tensor, axes: tuple[Axis | None, ...]) -> Tensor:
        """Return this rank's part of a tensor. A dimension whose axis is None, or is not split, stays whole."""
        for dimension, axis in enumerate(axes):
            if axis is not None and axis in self._indices:
                tensor = tensor.movedim(dimension, 0)[self._indices[axis]].movedim(0, dimension)
        return tensor

    def select_quantized(self, weight: QuantizedTensor, axes: tuple[Axis, ...]) -> QuantizedTensor:
        """Do as `select` does for a quantized matrix, whose last axis is its inputs."""
        selected = weight.map(lambda tensor: self.select(tensor, axes[:-1]))
        inputs = self._indices.get(axes[-1])
        return select_inputs(selected, inputs) if isinstance(inputs, slice) else selected

    def _shard_layer(self, layer: LayerSpec) -> LayerSpec:
        attention = replace(layer.attention, heads=len(self._heads.queries), kv_heads=len(self._heads.kv))
        if attention.slopes is not None:
            attention = replace(attention, slopes=attention.slopes[_as_slice(self._heads.queries)].clone())
        return replace(layer, attention=attention)

    def _fused_qkv_rows(self) -> Tensor:
        """Return the rows of a fused QKV tensor that hold this rank's heads, in the checkpoint's order."""
        shape = self.whole.head_shape
        heads = torch.arange(shape.heads + 2 * shape.kv_heads)
        if self.whole.layout.qkv_by_group:
            groups = rearrange(heads, "(group head) -> group head", group=shape.kv_heads)
            queries, keys, values = groups[:, :-2].flatten(), groups[:, -2], groups[:, -1]
        else:
            queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads])
        own_queries, own_kv = _as_slice(self._heads.queries), _as_slice(self._heads.kv)
        own_heads = torch.cat([queries[own_queries], keys[own_kv], values[own_kv]]).sort().values
        return (own_heads[:, None] * shape.head_dim + torch.arange(shape.head_dim)).flatten()


class ShardedWeights:
    """One rank's part of each tensor. A checkpoint's files are memory-mapped, so only that part is read from disk."""

    def __init__(self, whole: Weights, shard: Shard) -> None:
        self.dtype = whole.dtype
        self._whole = whole
        self._shard = shard
        modules = list(all_modules(shard.whole))
        self._axes = {name: axes for module in modules for name, axes in module.tensor_axes.items()}
        # Where a module's inputs are split, the ranks' outputs are summed, so only one of them may add the bias.
        self._summed_biases = {module.bias for module in modules if shard.is_split(module.inputs)}

    def read(self, name: str) -> Weight:
        axes, whole = self._axes[name], self._whole.read(name)
        if isinstance(whole, QuantizedTensor):
            part = self._shard.select_quantized(whole, axes)
            return part.map(_add_zero_row) if axes[0] is Axis.VOCABULARY else part
        tensor = self._shard.select(whole, axes)
        if axes[0] is Axis.VOCABULARY:
            return _add_zero_row(tensor)
        if name in self._summed_biases and self._shard.rank > 0:
            return torch.zeros_like(tensor)
        return tensor


def _add_zero_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, torch.zeros_like(tensor[:1])])


def _assign_heads(shape: HeadShape, rank: int, ranks: int) -> _RankHeads:
    """Give a rank whole KV heads with their query heads.

    With more ranks than KV heads, several ranks hold a copy of one KV head, and divide its query heads.
    """
    group_size = shape.queries_per_kv_head
    if ranks <= shape.kv_heads:
        kv = split_range(shape.kv_heads, rank, ranks)
        return _RankHeads(range(kv.start * group_size, kv.stop * group_size), kv, kv_copies=1)
    ranks_by_kv_head = [split_range(ranks, kv_head, shape.kv_heads) for kv_head in range(shape.kv_heads)]
    kv_head = next(kv_head for kv_head, sharing in enumerate(ranks_by_kv_head) if rank in sharing)
    sharing = ranks_by_kv_head[kv_head]
    members = split_range(group_size, sharing.index(rank), len(sharing))
    first_query = kv_head * group_size
    queries = range(first_query + members.start, first_query + members.stop)
    return _RankHeads(queries, range(kv_head, kv_head + 1), kv_copies=len(sharing))


def _gate_and_up_rows(columns: range, mlp_size: int) -> Tensor:
    """Return the rows that compute these columns of an MLP, in a tensor that holds its gate and then its up."""
    gate_rows = torch.arange(columns.start, columns.stop)
    return torch.cat([gate_rows, mlp_size + gate_rows])


def _as_slice(items: range, width: int = 1) -> slice:
    """Return the slice that covers these items, when each of them is `width` wide."""
    return slice(items.start * width, items.stop * width)
