"""The decoder of every family, written once against the kernel operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from utilities.kernels.interface import ExpertMatrices, LayerCache, Matrix, Norm, Operations, Rows
from utilities.model.spec import DecoderSpec, LayerSpec


class TensorParallelGroup(Protocol):
    """What the decoder needs from the other ranks when it is one shard of a model."""

    is_leader: bool

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of every rank's tensor."""

    def norm_across_ranks(self, norm: Norm, of_keys: bool, x: Tensor) -> Tensor:
        """Normalise rows of queries or keys whose other columns are on other ranks."""


@dataclass(frozen=True)
class Linear:
    """A matrix in the back end's memory, and the slot in which LoRA adapters keep their changes to it."""

    matrix: Matrix
    lora_slot: int | None = None

    def __call__(self, ops: Operations, x: Rows, **epilogue: Any) -> Rows:
        return ops.linear(x, self.matrix, lora_slot=self.lora_slot, **epilogue)


@dataclass(frozen=True)
class Layer:
    """One layer's loaded parameters. model/parameters.py lists them under the same names."""

    spec: LayerSpec
    qkv: Linear  # only the queries, in a layer that has `keys` and `values` or shares an earlier layer's
    attention_output: Linear
    keys: Linear | None = None  # these two where they cannot be fused with the queries
    values: Linear | None = None
    mlp_up: Linear | None = None  # with its gate, if it has one
    mlp_down: Linear | None = None
    experts: ExpertMatrices | None = None  # instead of the MLP
    attention_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Decoder:
    """A loaded model, or one tensor-parallel rank's shard of it."""

    spec: DecoderSpec
    embedding: Linear
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear
    positions: Linear | None = None
    embedding_norm: Norm | None = None
    group: TensorParallelGroup | None = None

    def forward(self, ops: Operations, cache: Sequence[LayerCache]) -> Rows:
        """Compute the logits of a batch's sampled rows.

        The C++ back end records this function and the Triton back end captures it, each only once. So it may branch
        on the model, but never on the batch.
        """
        spec = self.spec
        positions = self.positions.matrix if self.positions else None
        x = self._all_reduce(ops, ops.embed(self.embedding.matrix, positions, spec.embedding_scale))  # [tokens, hidden]
        x = _norm_if_any(ops, x, self.embedding_norm)
        ropes = dict.fromkeys(layer.spec.rope for layer in self.layers)
        rotations = {rope: ops.rotation(rope) if rope else None for rope in ropes}
        reused_layers = {layer.spec.kv_input_from for layer in self.layers}
        reused_inputs: dict[int | None, Rows] = {}

        for index, (layer, layer_cache) in enumerate(zip(self.layers, self._cache_by_layer(cache), strict=True)):
            if index in reused_layers:
                reused_inputs[index] = x
            normed = _norm_if_any(ops, x, layer.attention_norm)
            qkv = self._project_qkv(ops, layer, normed, reused_inputs.get(layer.spec.kv_input_from))
            attended = ops.attend(*qkv, rotations[layer.spec.rope], layer_cache, layer.spec.attention)
            if layer is self.layers[-1]:  # every key and value is stored, so only the sampled rows still matter
                x, normed, attended = map(ops.keep_sampled, (x, normed, attended))
            project = partial(layer.attention_output, ops, attended)
            after_attention = self._add_block(ops, x, project, layer.attention_output_norm)

            if not spec.parallel_residual:
                normed = _norm_if_any(ops, after_attention, layer.mlp_norm)
            elif layer.mlp_norm:
                normed = ops.norm(x, layer.mlp_norm)
            x = self._add_block(ops, after_attention, partial(self._mlp, ops, layer, normed), layer.mlp_output_norm)

        x = ops.norm(x, self.final_norm)
        return self.head(ops, x, scale=spec.logit_scale, soft_cap=spec.logit_soft_cap)  # [sampled, vocabulary]

    def _cache_by_layer(self, cache: Sequence[LayerCache]) -> list[LayerCache]:
        """Give each layer the next part of the cache, unless it shares an earlier layer's."""
        unused = iter(cache)
        by_layer: list[LayerCache] = []
        for layer in self.layers:
            source = layer.spec.kv_cache_from
            by_layer.append(next(unused) if source is None else by_layer[source])
        return by_layer

    def _project_qkv(
        self, ops: Operations, layer: Layer, x: Rows, kv_input: Rows | None
    ) -> tuple[Rows, Rows | None, Rows | None]:
        """Return a layer's queries, keys and values. A layer that shares an earlier one's cache has only queries."""
        spec = self.spec
        projected = layer.qkv(ops, x, clip=spec.clip_qkv)
        if layer.spec.kv_cache_from is not None:
            queries, keys, values = projected, None, None
        elif layer.keys and layer.values:
            x = x if kv_input is None else _norm_if_any(ops, kv_input, layer.attention_norm)
            queries = projected
            keys, values = layer.keys(ops, x, clip=spec.clip_qkv), layer.values(ops, x, clip=spec.clip_qkv)
        else:
            queries, keys, values = ops.split(projected, spec.qkv_widths)
        if layer.query_norm:
            queries = self._qk_norm(ops, queries, layer.query_norm, of_keys=False)
        if layer.key_norm:
            keys = self._qk_norm(ops, keys, layer.key_norm, of_keys=True)
        return queries, keys, values

    def _mlp(self, ops: Operations, layer: Layer, x: Rows, **epilogue: Any) -> Rows:
        """Run a layer's MLP, or its mixture of experts."""
        spec = self.spec
        if layer.mlp_up and layer.mlp_down:
            return layer.mlp_down(ops, layer.mlp_up(ops, x, activation=spec.activation), **epilogue)
        assert spec.experts is not None
        return ops.experts(x, layer.experts, spec.experts.routing, activation=spec.activation, **epilogue)

    def _qk_norm(self, ops: Operations, x: Rows, norm: Norm, of_keys: bool) -> Rows:
        if self.group and not self.spec.qk_norm_per_head:
            return ops.call_torch(partial(self.group.norm_across_ranks, norm, of_keys), x)
        return ops.norm(x, norm)

    def _add_block(self, ops: Operations, residual: Rows, block: Callable[..., Rows], output_norm: Norm | None) -> Rows:
        """Add the result of an attention block or an MLP to the residual stream.

        `block` takes the `scale` and the `residual` that its last operation applies on its way. Under tensor
        parallelism the ranks' results are summed, so only the leader adds the residual there.
        """
        if output_norm:
            return ops.norm(self._all_reduce(ops, block()), output_norm, residual)
        adds_residual = self.group is None or self.group.is_leader
        result = block(scale=self.spec.residual_scale, residual=residual if adds_residual else None)
        return self._all_reduce(ops, result)

    def _all_reduce(self, ops: Operations, x: Rows) -> Rows:
        return ops.call_torch(self.group.all_reduce, x) if self.group else x


def _norm_if_any(ops: Operations, x: Rows, norm: Norm | None) -> Rows:
    return ops.norm(x, norm) if norm else x
