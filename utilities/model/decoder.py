"""The decoder of every family, written once against the kernel operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

from torch import Tensor

from utilities.kernels.interface import LayerCache, Matrix, Norm, Operations, Rows
from utilities.model.spec import DecoderSpec

LORA_SLOTS = ("qkv", "attention_output", "mlp_up", "mlp_down")  # the matrices of a layer that an adapter can change


class TensorParallelGroup(Protocol):
    """The other ranks, where the decoder is one shard of a model."""

    leads: bool

    def sum(self, tensor: Tensor) -> Tensor: ...

    def normalise(self, norm: Norm, of_keys: bool, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    qk_norms: tuple[Norm, Norm] | None
    attention_output: Matrix
    mlp_norm: Norm | None
    mlp_up: Matrix  # with its gate, if it has one
    mlp_down: Matrix


@dataclass(frozen=True)
class Decoder:
    spec: DecoderSpec
    embedding: Matrix
    positions: Matrix | None
    embedding_norm: Norm | None
    layers: Sequence[Layer]
    final_norm: Norm
    head: Matrix
    peers: TensorParallelGroup | None = None

    def forward(self, ops: Operations, cache: Sequence[LayerCache]) -> Rows:
        spec = self.spec
        x = self._summed(ops, ops.embed(self.embedding, self.positions))  # [tokens, hidden]
        if self.embedding_norm:
            x = ops.norm(x, self.embedding_norm)
        rotation = ops.rotation(spec.rope) if spec.rope else None
        lora_slots = count()
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            normed = ops.norm(x, layer.attention_norm)
            qkv = ops.linear(normed, layer.qkv, lora_slot=next(lora_slots), clip=spec.clip_qkv)
            queries, keys, values = ops.split(qkv, spec.qkv_widths)
            if layer.qk_norms:
                queries, keys = self._qk_normed(ops, queries, keys, layer.qk_norms)
            attended = ops.attend(queries, keys, values, rotation, layer_cache, spec.attention)  # like queries
            if layer is self.layers[-1]:  # every key and value is stored: the other rows have done their job
                x, normed, attended = map(ops.keep_sampled, (x, normed, attended))
            mixed = self._added(ops, x, attended, layer.attention_output, next(lora_slots))
            if layer.mlp_norm:
                normed = ops.norm(x if spec.parallel_residual else mixed, layer.mlp_norm)
            hidden = ops.linear(
                normed, layer.mlp_up, lora_slot=next(lora_slots), activation=spec.activation
            )  # [tokens, mlp]
            x = self._added(ops, mixed, hidden, layer.mlp_down, next(lora_slots))
        return ops.linear(ops.norm(x, self.final_norm), self.head, scale=spec.logit_scale)  # [sampled, vocabulary]

    def _added(self, ops: Operations, residual: Rows, x: Rows, matrix: Matrix, lora_slot: int) -> Rows:
        """Each rank has some of the matrix's inputs, and only one may add the residual."""
        leads = self.peers is None or self.peers.leads
        return self._summed(ops, ops.linear(x, matrix, lora_slot=lora_slot, residual=residual if leads else None))

    def _summed(self, ops: Operations, x: Rows) -> Rows:
        return ops.through(self.peers.sum, x) if self.peers else x

    def _qk_normed(self, ops: Operations, queries: Rows, keys: Rows, norms: tuple[Norm, Norm]) -> list[Rows]:
        parts = zip((queries, keys), norms, (False, True), strict=True)
        if self.peers is None or self.spec.qk_norm_per_head:
            return [ops.norm(x, norm) for x, norm, _ in parts]
        return [ops.through(partial(self.peers.normalise, norm, of_keys), x) for x, norm, of_keys in parts]
