"""The decoder of every family, written once against the kernel operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from utilities.kernels.interface import LayerCache, Matrix, Norm, Operations, Rows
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
    attention_norm: Norm
    qkv: Linear
    attention_output: Linear
    mlp_up: Linear  # with its gate, if it has one
    mlp_down: Linear
    mlp_norm: Norm | None = None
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
        x = ops.embed(self.embedding.matrix, self.positions.matrix if self.positions else None)  # [tokens, hidden]
        x = self._all_reduce(ops, x)
        if self.embedding_norm:
            x = ops.norm(x, self.embedding_norm)
        ropes = dict.fromkeys(layer.spec.rope for layer in self.layers)
        rotations = {rope: ops.rotation(rope) if rope else None for rope in ropes}

        for layer, layer_cache in zip(self.layers, cache, strict=True):
            normed = ops.norm(x, layer.attention_norm)
            attended = self._attend(ops, layer, normed, rotations[layer.spec.rope], layer_cache)
            if layer is self.layers[-1]:  # every key and value is stored, so only the sampled rows still matter
                x, normed, attended = map(ops.keep_sampled, (x, normed, attended))
            after_attention = self._project_and_add(ops, layer.attention_output, attended, residual=x)
            if layer.mlp_norm:
                normed = ops.norm(x if spec.parallel_residual else after_attention, layer.mlp_norm)
            hidden = layer.mlp_up(ops, normed, activation=spec.activation)  # [tokens, mlp]
            x = self._project_and_add(ops, layer.mlp_down, hidden, residual=after_attention)

        return self.head(ops, ops.norm(x, self.final_norm), scale=spec.logit_scale)  # [sampled, vocabulary]

    def _attend(self, ops: Operations, layer: Layer, x: Rows, rotation: Rows | None, cache: LayerCache) -> Rows:
        """Run a layer's attention, up to its output projection. The result is [tokens, heads * head_dim]."""
        qkv = layer.qkv(ops, x, clip=self.spec.clip_qkv)
        queries, keys, values = ops.split(qkv, self.spec.qkv_widths)
        if layer.query_norm and layer.key_norm:
            queries = self._qk_norm(ops, queries, layer.query_norm, of_keys=False)
            keys = self._qk_norm(ops, keys, layer.key_norm, of_keys=True)
        return ops.attend(queries, keys, values, rotation, cache, layer.spec.attention)

    def _qk_norm(self, ops: Operations, x: Rows, norm: Norm, of_keys: bool) -> Rows:
        if self.group and not self.spec.qk_norm_per_head:
            return ops.call_torch(partial(self.group.norm_across_ranks, norm, of_keys), x)
        return ops.norm(x, norm)

    def _project_and_add(self, ops: Operations, linear: Linear, x: Rows, residual: Rows) -> Rows:
        """Return `residual + linear(x)`.

        Under tensor parallelism each rank has some of the inputs, and their results are summed. So only the leader
        adds the residual.
        """
        adds_residual = self.group is None or self.group.is_leader
        return self._all_reduce(ops, linear(ops, x, residual=residual if adds_residual else None))

    def _all_reduce(self, ops: Operations, x: Rows) -> Rows:
        return ops.call_torch(self.group.all_reduce, x) if self.group else x
