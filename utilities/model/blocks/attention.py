"""Attention over a paged KV cache."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from utilities.errors import CannotSplitError, LoadError
from utilities.kernels.cache import CacheSpec, HeadShape
from utilities.kernels.interface import Attention, Norm, Operations, Rows
from utilities.model.blocks.base import AllReduce, Mixer, MixerContext, norm_if_any
from utilities.model.modules import (
    ArrangedParameter,
    Axis,
    Loaded,
    MatrixParameter,
    Module,
    NormSpec,
    ParameterTable,
    Role,
    Scope,
    Split,
    UnweightedNorm,
)


@dataclass(frozen=True)
class RelativeBias:
    """T5's bias on a score: each head has one for each bucket of distances, and far buckets are wider."""

    table: str  # the whole name of their tensor, [buckets, heads]
    buckets: int  # half are for the keys after the query
    max_distance: int  # all keys beyond it share a bucket
    positions: int  # of the longest sequence

    def by_distance(self, table: Tensor) -> Tensor:
        """Spread the checkpoint's table out, as `Attention.relative_bias` has it."""
        ahead = torch.arange(-self.positions, self.positions, device=table.device)
        distance, each_way, exact = ahead.abs(), self.buckets // 2, self.buckets // 4
        widened = torch.log(distance.clamp(min=1) / exact) / math.log(self.max_distance / exact) * (each_way - exact)
        buckets = torch.where(distance < exact, distance, (exact + widened.long()).clamp(max=each_way - 1))
        return table[buckets + each_way * (ahead > 0)].T.contiguous()


@dataclass(frozen=True)
class AttentionBlock(Mixer):
    """With `cache_from` it computes only queries. With `input_from` its keys and values come from that input."""

    attention: Attention
    qkv: tuple[str, ...]  # one fused module or three; two if the keys are the values; with `cache_from` the queries'
    output: str
    qkv_bias: bool = False
    output_bias: bool = False
    clip_qkv: float = math.inf
    qk_norms: tuple[str, str] | None = None
    qk_norm: NormSpec | None = None  # their kind, if it is not that of the others
    qk_norm_per_head: bool = False  # otherwise a QK norm spans all heads
    value_norm: bool = False  # each head's values go through a norm that has no weights
    qkv_by_group: bool = False  # these two are as in `Layout`
    interleaved_rope: bool = False
    output_gate: bool = False  # each head's queries are stored before as many gates, whose sigmoid scales its result
    sinks: str | None = None  # the whole name of their tensor
    relative_bias: RelativeBias | None = None
    shard_of: tuple[HeadShape, Split] | None = None  # the heads of all the ranks, and which rank this is

    def __post_init__(self) -> None:
        heads, kv_heads, head_dim = self.attention.heads, self.attention.kv_heads, self.attention.head_dim
        if kv_heads < 1 or heads % kv_heads:
            raise LoadError(f"config.json: {heads} attention heads cannot share {kv_heads} KV heads evenly")
        if self.rope and not 0 < 2 * len(self.rope.frequencies) <= head_dim:
            raise LoadError(f"config.json: RoPE must turn 2 to {head_dim} columns of a head")
        if self.output_gate and (len(self.qkv) == 1 or self.interleaved_rope):
            raise LoadError("An attention with an output gate cannot have a fused QKV or interleaved RoPE")

    @property
    def cache(self) -> CacheSpec:
        if self.shard_of is None:
            return self.attention.cache
        whole, split = self.shard_of
        return replace(self.attention.cache, differs_by_rank=whole.kv_heads % min(split.parts, whole.kv_heads) > 0)

    @property
    def _qkv_widths(self) -> list[int]:
        kv_widths = [self.attention.kv_width] * (1 if len(self.qkv) == 2 else 2)
        return [self.attention.query_width * (1 + self.output_gate), *kv_widths]

    def parameters(self, scope: Scope) -> ParameterTable:
        shape = self.attention
        queries = Axis(shape.query_width, lambda split: _columns(assign_heads(shape, split).queries, shape))
        keys = Axis(shape.kv_width, lambda split: _columns(assign_heads(shape, split).kv, shape))
        with_gates = Axis(2 * shape.query_width, lambda split: _columns(assign_heads(shape, split).queries, shape, 2))
        outputs = [(with_gates if self.output_gate else queries, None), (keys, Role.KEYS), (keys, Role.VALUES)]
        if len(self.qkv) == 2:
            del outputs[1]
        elif len(self.qkv) == 1 and self.cache_from is None:
            outputs = [(Axis(sum(self._qkv_widths), self._fused_rows_of), Role.KEYS)]
        modules = [
            scope.linear(name, axis, scope.hidden, self.qkv_bias, role)
            for name, (axis, role) in zip(self.qkv, outputs, strict=self.cache_from is None)
        ]
        table = self._qkv_matrices(modules, scope)
        table["output"] = MatrixParameter([scope.linear(self.output, scope.hidden, queries, self.output_bias)])
        if self.value_norm:
            table["value_norm"] = UnweightedNorm(shape.head_dim, scope.norm_spec)
        heads = Axis(shape.heads, lambda split: assign_heads(shape, split).queries)
        if self.sinks:
            table["sinks"] = scope.tensor(self.sinks, heads)
        if bias := self.relative_bias:
            stored = scope.tensor(bias.table, Axis(bias.buckets), heads)
            table["relative_bias"] = ArrangedParameter(stored.module, bias.by_distance)
        if self.qk_norms:
            one_head = Axis(shape.head_dim) if self.qk_norm_per_head else None
            table["query_norm"] = scope.norm(self.qk_norms[0], one_head or queries, self.qk_norm)
            if self.cache_from is None:
                table["key_norm"] = scope.norm(self.qk_norms[1], one_head or keys, self.qk_norm)
        return table

    def mix(self, ops: Operations, parameters: Loaded, x: Rows, context: MixerContext) -> Rows:
        projected = parameters["qkv"](ops, x, clip=self.clip_qkv)
        if self.cache_from is not None:
            queries, stored = projected, [None]
        elif "keys" in parameters:
            if context.reused_input is not None:
                x = norm_if_any(ops, context.reused_input, parameters.get("norm"))
            queries = projected
            stored = [parameters[key](ops, x, clip=self.clip_qkv) for key in ("keys", "values") if key in parameters]
        else:
            queries, *stored = ops.split(projected, self._qkv_widths)
        keys, values = stored[0], norm_if_any(ops, stored[-1], parameters.get("value_norm"))
        if self.output_gate:
            queries, gates = ops.split(queries, [self.attention.query_width] * 2)
        if "query_norm" in parameters:
            queries = self._apply_qk_norm(ops, queries, parameters["query_norm"], context, of_keys=False)
        if "key_norm" in parameters:
            keys = self._apply_qk_norm(ops, keys, parameters["key_norm"], context, of_keys=True)
        learned = {key: parameters[key] for key in ("sinks", "relative_bias") if key in parameters}
        attention = replace(self.attention, **learned) if learned else self.attention
        mixed = ops.attend(queries, keys, values, context.rotation, context.cache, attention)
        return ops.multiply(mixed, gates, "sigmoid") if self.output_gate else mixed

    def project(self, ops: Operations, parameters: Loaded, x: Rows, **epilogue: Any) -> Rows:
        return parameters["output"](ops, x, **epilogue)

    def shard(self, split: Split) -> AttentionBlock:
        whole = self.attention
        if split.parts > whole.heads:
            raise CannotSplitError(
                f"tensor_parallel_degree is {split.parts}, and the limit is the model's {whole.heads} heads"
            )
        queries, kv, _ = assign_heads(whole, split)
        slopes = None if whole.slopes is None else whole.slopes[queries]
        attention = replace(whole, heads=len(queries), kv_heads=len(kv), slopes=slopes)
        return replace(self, attention=attention, shard_of=(whole.cache, split))

    def activation_width(self, hidden_size: int) -> int:
        return 2 * sum(self._qkv_widths)

    def _apply_qk_norm(self, ops: Operations, x: Rows, norm: Norm, context: MixerContext, of_keys: bool) -> Rows:
        if self.qk_norm_per_head or not (self.shard_of and context.all_reduce):
            return ops.norm(x, norm)
        whole, split = self.shard_of
        width, copies = (whole.kv_width, assign_heads(whole, split).kv_copies) if of_keys else (whole.query_width, 1)
        return ops.call_torch(partial(_norm_across_ranks, context.all_reduce, norm, width, copies), x)

    def _qkv_matrices(self, modules: list[Module], scope: Scope) -> ParameterTable:
        """Fuse the queries, the keys and the values into one matrix, unless they differ in their input or format."""
        order = self._qkv_row_order()
        if self.cache_from is None and self.input_from is None and scope.have_one_format(modules):
            return {"qkv": MatrixParameter(modules, row_order=order)}
        orders = [None] * 3 if order is None else [rows - rows.min() for rows in order.split(self._qkv_widths)]
        matrices = zip(("qkv", "keys", "values"), modules, orders, strict=False)
        return {key: MatrixParameter([module], row_order=rows) for key, module, rows in matrices}

    def _stored_rows(self) -> Tensor:
        """Return where the checkpoint has the rows of each query head, key head and value head: [head, dim]."""
        shape = self.attention
        rows = rearrange(torch.arange(sum(self._qkv_widths)), "(head dim) -> head dim", dim=shape.head_dim)
        if self.output_gate:  # the decoder has all the queries, and then all the gates
            gated = 2 * shape.heads
            return torch.cat([rows[:gated:2], rows[1:gated:2], rows[gated:]])
        if not self.qkv_by_group or self.cache_from is not None:
            return rows
        groups = rearrange(rows, "(group head) dim -> group head dim", group=shape.kv_heads)
        queries, keys, values = groups[:, :-2], groups[:, -2], groups[:, -1]
        return torch.cat([rearrange(queries, "group head dim -> (group head) dim"), keys, values])

    def _qkv_row_order(self) -> Tensor | None:
        """Return the permutation from a checkpoint's QKV rows to the decoder's, or None if they are in that order."""
        if not (self.qkv_by_group or self.interleaved_rope or self.output_gate):
            return None
        rows = self._stored_rows()
        if self.interleaved_rope and self.rope:
            # Reorder interleaved RoPE (GPT-J's) into halves (NeoX's). Queries and keys change alike, so their products
            # stay the same.
            interleaved = rows[: self.attention.heads + self.attention.kv_heads, : 2 * len(self.rope.frequencies)]
            interleaved.copy_(rearrange(interleaved.clone(), "head (pair member) -> head (member pair)", member=2))
        return rows.flatten()

    def _fused_rows_of(self, split: Split) -> Tensor:
        """Return the rows of a fused QKV tensor that hold one rank's heads, in the checkpoint's order."""
        shape, own = self.attention, assign_heads(self.attention, split)
        queries, keys, values = self._stored_rows().split([shape.heads, shape.kv_heads, shape.kv_heads])
        return torch.cat([queries[own.queries], keys[own.kv], values[own.kv]]).flatten().sort().values


class RankHeads(NamedTuple):
    queries: range
    kv: range
    kv_copies: int  # how many ranks hold each of these KV heads


def assign_heads(shape: HeadShape, split: Split) -> RankHeads:
    """Give a rank whole KV heads with their query heads.

    With more ranks than KV heads, several ranks hold a copy of one KV head, and divide its query heads.
    """
    (rank, ranks), group_size = split, shape.queries_per_kv_head
    if ranks <= shape.kv_heads:
        kv = split.of(shape.kv_heads)
        return RankHeads(range(kv.start * group_size, kv.stop * group_size), kv, kv_copies=1)
    ranks_by_kv_head = [Split(kv_head, shape.kv_heads).of(ranks) for kv_head in range(shape.kv_heads)]
    kv_head = next(kv_head for kv_head, sharing in enumerate(ranks_by_kv_head) if rank in sharing)
    sharing = ranks_by_kv_head[kv_head]
    members = Split(sharing.index(rank), len(sharing)).of(group_size)
    first_query = kv_head * group_size
    queries = range(first_query + members.start, first_query + members.stop)
    return RankHeads(queries, range(kv_head, kv_head + 1), kv_copies=len(sharing))


def _columns(heads: range, shape: HeadShape, runs_per_head: int = 1) -> range:
    width = runs_per_head * shape.head_dim
    return range(heads.start * width, heads.stop * width)


def _norm_across_ranks(all_reduce: AllReduce, norm: Norm, width: int, copies: int, x: Tensor) -> Tensor:
    """Normalise rows of `width` columns, of which this rank has only some. Columns with `copies` count once."""
    values = x.float()
    sums = torch.stack([values.sum(-1), values.square().sum(-1)]) / copies
    mean, mean_square = all_reduce(sums)[..., None] / width
    if norm.subtract_mean:
        values = values - mean
        mean_square = (mean_square - mean.square()).clamp(min=0)
    values = values * torch.rsqrt(mean_square + norm.eps) * norm.weight
    if norm.bias is not None:
        values = values + norm.bias
    return values.to(x.dtype)
