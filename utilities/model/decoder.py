"""The decoder of every family, written once against the kernel operations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from utilities.kernels.interface import LayerCache, Matrix, Norm, Operations, Rows
from utilities.model.spec import DecoderSpec

SITES = ("qkv", "attention_output", "mlp_up", "mlp_down")  # the matrices of a layer that an adapter can change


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

    def forward(self, ops: Operations, cache: Sequence[LayerCache]) -> Rows:
        spec = self.spec
        x = ops.embed(self.embedding, self.positions)  # [tokens, hidden]
        if self.embedding_norm:
            x = ops.norm(x, self.embedding_norm)
        rotation = ops.rotation(spec.rope) if spec.rope else None
        sites = count()
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            normed = ops.norm(x, layer.attention_norm)
            qkv = ops.linear(normed, layer.qkv, site=next(sites), clip=spec.clip_qkv)
            queries, keys, values = ops.split(qkv, spec.qkv_widths)
            if layer.qk_norms:
                queries, keys = ops.norm(queries, layer.qk_norms[0]), ops.norm(keys, layer.qk_norms[1])
            attended = ops.attend(queries, keys, values, rotation, layer_cache, spec.attention)  # like queries
            if layer is self.layers[-1]:  # every key and value is stored: the other rows have done their job
                x, normed, attended = map(ops.keep_sampled, (x, normed, attended))
            mixed = ops.linear(attended, layer.attention_output, site=next(sites), residual=x)
            if layer.mlp_norm:
                normed = ops.norm(x if spec.parallel_residual else mixed, layer.mlp_norm)
            hidden = ops.linear(normed, layer.mlp_up, site=next(sites), activation=spec.activation)  # [tokens, mlp]
            x = ops.linear(hidden, layer.mlp_down, site=next(sites), residual=mixed)
        return ops.linear(ops.norm(x, self.final_norm), self.head, scale=spec.logit_scale)  # [sampled, vocabulary]
