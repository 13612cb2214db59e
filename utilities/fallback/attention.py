"""Attention over our pages, as an implementation that transformers' layers can call.

The C++ kernel attends for a causal layer, with or without a window. Plain torch attends under any other mask, and on
a GPU.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from utilities.errors import UnsupportedError
from utilities.kernels.batch import PAGE_TOKENS, Batch
from utilities.kernels.cache import CacheSpec
from utilities.kernels.cpu.eager import EagerCpuBackend, describe_sequences
from utilities.kernels.interface import Attention, LayerCache
from utilities.kernels.reference import MAX_SPAN_QUERIES
from utilities.kernels.tensor_ops import apply_soft_cap

IMPLEMENTATION = "djl_llm_pages"
MAX_GROUP_KEYS = 16384  # bounds the copy of the keys and values that one padded call reads
FREE_PADDING_KEYS = 128  # this much padding costs less than another call
SAMPLED_QUERIES = 48  # at which a mask is compared with the causal one
# What layers pass along that does not change attention. The mask has the window, and says what is causal.
IGNORED_ARGUMENTS = frozenset({"cache_position", "dropout", "is_causal", "position_ids", "sliding_window"})


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Says which keys a query sees. A model gets this in place of a mask, and hands it on to its layers."""

    is_visible: Callable[..., Tensor]  # of the batch index, the head, the query's position and the key's position
    window: int | None = None  # no query sees further back than this many keys


CAUSAL = MaskRule(lambda batch, head, query, key: key <= query)


class TensorLayer(NamedTuple):
    """The keys and values of a layer that torch attends for, each as [slots, kv_heads, head_dim]."""

    keys: Tensor
    values: Tensor


class KVCache:
    """The keys and values of every attention call in a forward pass.

    Calls are told apart by their order, since a model may run a layer twice. A call's memory is allocated when it first
    runs, because only then are its shapes and its mask known.
    """

    def __init__(self, pages: int, context: int, native: EagerCpuBackend | None) -> None:
        self.native = native
        self.layers: list[TensorLayer | LayerCache] = []
        self.page_bytes = 0
        self._pages = pages
        self._context = context

    def add_layer(self, heads: int, keys: Tensor, values: Tensor, rule: MaskRule) -> None:
        """Allocate the next layer: for the C++ kernel, if that can attend for it."""
        _, kv_heads, head_dim = keys.shape
        fits_kernel = values.dtype == torch.float32 and values.shape[2] <= head_dim
        if self.native and fits_kernel and _is_causal(rule, self._context):
            spec = CacheSpec(heads, kv_heads, head_dim)
            self.layers += self.native.new_cache([spec], self._pages)
            self.page_bytes += self.native.page_bytes(spec)
        else:
            layer = TensorLayer(*(x.new_empty(self._pages * PAGE_TOKENS, *x.shape[1:]) for x in (keys, values)))
            self.layers.append(layer)
            self.page_bytes += (layer.keys.nbytes + layer.values.nbytes) // self._pages


@lru_cache(maxsize=2)  # a model's layers share a rule or two
def _is_causal(rule: MaskRule, context: int) -> bool:
    """Whether queries from all over the context see just the keys in the rule's window. With chunks they do not."""
    zero = torch.zeros(1, 1, 1, dtype=torch.long)
    for number in range(1, SAMPLED_QUERIES + 1):
        keys = torch.arange(round(context ** (number / SAMPLED_QUERIES)))[None, None]
        query = keys[..., -1:]
        if (rule.is_visible(zero, zero, query, keys) != (query - keys < (rule.window or context))).any():
            return False
    return True


class Span(NamedTuple):
    """Consecutive rows of one sequence, and the positions of the keys that they may see."""

    sequence: int
    first_row: int
    queries: int
    first_key: int
    keys: int


class SpanGroup(NamedTuple):
    """Spans with equally many queries, padded to equally many keys, so that one call attends for them all."""

    rows: Tensor  # [spans * queries]
    slots: Tensor  # [spans * keys]
    mask: Tensor  # [spans, queries, keys]: true where the query sees the key


class PagedAttention:
    """Attends for every layer of one step."""

    def __init__(self, batch: Batch, cache: KVCache, device: torch.device) -> None:
        self.positions = torch.from_numpy(batch.positions).to(device, torch.long)
        self.layers_run = 0
        self.got_only_rules = True  # false once a layer has passed a mask that the model built by itself
        self._batch = batch
        self._native_batch = describe_sequences(batch)
        self._cache = cache
        self._device = device
        self._groups: dict[MaskRule, list[SpanGroup]] = {}

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Receive this thread's attention calls. Not every model passes keyword arguments down to its layers."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: MaskRule | Tensor | None,
        scale: float,
        soft_cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Store the next layer's keys and values, and attend. The tensors are [tokens, heads, head_dim]."""
        if not isinstance(mask, MaskRule):
            self.got_only_rules = False
            mask = CAUSAL
        if not queries.dtype == keys.dtype == values.dtype:  # some models leave RoPE's result in fp32
            queries, keys = queries.to(values.dtype), keys.to(values.dtype)
        (tokens, heads, head_dim), (_, kv_heads, value_dim) = queries.shape, values.shape
        if self.layers_run == len(self._cache.layers):
            self._cache.add_layer(heads, keys, values, mask)
        layer = self._cache.layers[self.layers_run]
        self.layers_run += 1

        if isinstance(layer, LayerCache):
            assert self._cache.native is not None
            sinks = None if sinks is None else sinks.float().contiguous()
            attention = Attention(heads, kv_heads, head_dim, scale, mask.window, soft_cap=soft_cap, sinks=sinks)
            if padding := head_dim - value_dim:  # as in latent attention. The kernel takes one size
                values = functional.pad(values, (0, padding))
            outputs = self._cache.native.attend(queries, keys, values, layer, attention, self._native_batch)
            return outputs[..., :value_dim].contiguous() if padding else outputs

        if mask not in self._groups:
            self._groups[mask] = [self._pad(spans, mask) for spans in _group_spans(self._batch, mask.window)]
        keys, values = (
            layer.keys.index_copy_(0, self._new_slots, keys),
            layer.values.index_copy_(0, self._new_slots, values),
        )
        outputs = queries.new_empty(tokens, heads, value_dim)
        for group in self._groups[mask]:
            outputs.index_copy_(0, group.rows, _attend_group(queries, keys, values, group, scale, soft_cap, sinks))
        return outputs

    @cached_property
    def _page_table(self) -> Tensor:
        return torch.from_numpy(self._batch.page_table).to(self._device, torch.long)

    @cached_property
    def _new_slots(self) -> Tensor:
        sequences = torch.repeat_interleave(torch.from_numpy(self._batch.first_rows).diff())
        return self._find_slots(sequences.to(self._device), self.positions)

    def _find_slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        return self._page_table[sequences, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS

    def _pad(self, spans: list[Span], rule: MaskRule) -> SpanGroup:
        """Work out a group's rows, slots and mask, which every layer with this rule then uses."""
        sequences, first_rows, _, first_keys, key_counts = torch.tensor(spans, device=self._device).T[:, :, None]
        rows = first_rows + torch.arange(spans[0].queries, device=self._device)
        key_positions = first_keys + torch.arange(max(span.keys for span in spans), device=self._device)
        # Padding repeats the span's last key. A slot that was never written may hold a NaN, which no mask hides.
        slots = self._find_slots(sequences, key_positions.minimum(first_keys + key_counts - 1))
        query, key = self.positions[rows][:, :, None], key_positions[:, None, :]
        zero = rows.new_zeros(1, 1, 1)
        return SpanGroup(rows.flatten(), slots.flatten(), rule.is_visible(zero, zero, query, key) & (key <= query))


def _group_spans(batch: Batch, window: int | None) -> Iterator[list[Span]]:
    """Cut a batch into spans, and group those that have equally many queries and similarly many keys."""
    by_queries: dict[int, list[Span]] = defaultdict(list)
    for sequence, (first_row, end_row) in enumerate(pairwise(batch.first_rows.tolist())):
        for row in range(first_row, end_row, MAX_SPAN_QUERIES):
            queries = min(MAX_SPAN_QUERIES, end_row - row)
            position = int(batch.positions[row])
            first_key = max(0, position + 1 - window) if window else 0
            by_queries[queries].append(Span(sequence, row, queries, first_key, position + queries - first_key))

    for spans in by_queries.values():
        longest, *others = sorted(spans, key=lambda span: span.keys, reverse=True)
        group = [longest]
        for span in others:
            padded_keys = group[0].keys
            is_mostly_padding = padded_keys - span.keys > max(span.keys, FREE_PADDING_KEYS)
            if is_mostly_padding or (len(group) + 1) * padded_keys > MAX_GROUP_KEYS:
                yield group
                group = []
            group.append(span)
        yield group


def _attend_group(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    group: SpanGroup,
    scale: float,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Return the outputs of a group's rows, as [rows, heads, head_dim].

    The heads that share a KV head are folded into the queries, so that their keys and values are not repeated.
    """
    spans, query_count, key_count = group.mask.shape
    heads, kv_heads = queries.shape[1], keys.shape[1]
    sharing = heads // kv_heads
    # All three become [spans, kv_heads, queries * sharing or keys, head_dim].
    queries = queries.index_select(0, group.rows).view(spans, query_count, kv_heads, sharing, -1)
    queries = queries.transpose(1, 2).flatten(2, 3)
    keys = keys.index_select(0, group.slots).view(spans, key_count, kv_heads, -1).transpose(1, 2)
    values = values.index_select(0, group.slots).view(spans, key_count, kv_heads, -1).transpose(1, 2)
    mask = group.mask[:, None, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3)

    if soft_cap is None and sinks is None:
        outputs = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    else:
        scores = (queries @ keys.mT).float() * scale
        if soft_cap is not None:
            scores = apply_soft_cap(scores, soft_cap)
        scores = scores.masked_fill(~mask, -math.inf)
        if sinks is not None:  # a sink is one more score for each head, with no value
            sink_scores = sinks.view(1, kv_heads, sharing, 1).repeat(spans, 1, query_count, 1)
            scores = torch.cat([scores, sink_scores.float()], dim=-1)
        outputs = scores.softmax(dim=-1)[..., :key_count].to(values.dtype) @ values
    outputs = outputs.reshape(spans, kv_heads, query_count, sharing, -1)
    return outputs.transpose(1, 2).reshape(spans * query_count, heads, -1)


def _attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskRule | Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Answer a layer's call, in transformers' signature. Its tensors are [1, heads, tokens, head_dim]."""
    for name, argument in arguments.items():
        if argument is not None and argument is not False and name not in IGNORED_ARGUMENTS:
            raise UnsupportedError(f"its attention takes `{name}`, which ours does not implement")
    queries, keys, values = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return _active.get().attend(queries, keys, values, attention_mask, scale, softcap, s_aux)[None], None


def _create_mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> MaskRule:
    """Keep the model's own rule for a mask, so that it can be applied to each sequence's true positions."""
    return MaskRule(mask_function, local_size)


_active: ContextVar[PagedAttention] = ContextVar("active_paged_attention")
AttentionInterface.register(IMPLEMENTATION, _attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, _create_mask)
