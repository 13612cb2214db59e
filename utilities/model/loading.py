"""Load a decoder's weights into a back end, one matrix at a time."""

from __future__ import annotations

from dataclasses import replace

import torch

from utilities.errors import LoadError
from utilities.kernels.interface import Backend, Matrix, Norm
from utilities.model.decoder import Decoder, Layer, TensorParallelGroup
from utilities.model.spec import DecoderSpec
from utilities.model.weights import Weights
from utilities.quantization.formats import Projection
from utilities.quantization.int8 import quantized


def assemble_decoder(
    weights: Weights, spec: DecoderSpec, backend: Backend, peers: TensorParallelGroup | None = None
) -> Decoder:
    parts, names = _Parts(weights, spec, backend), spec.names
    # The largest tensors come first, while their second copy is the only other thing in memory.
    embedding = parts.table(names.embedding)
    return Decoder(
        spec=_on_device(spec, backend.device),
        embedding=embedding,
        head=embedding if spec.tied_head and not spec.head_bias else parts.head(),
        positions=parts.table(names.positions) if names.positions else None,
        embedding_norm=parts.norm(names.embedding_norm) if names.embedding_norm else None,
        layers=[parts.layer(number) for number in range(spec.layers)],
        peers=peers,
        final_norm=parts.norm(names.final_norm),
    )


def _on_device(spec: DecoderSpec, device: torch.device) -> DecoderSpec:
    slopes, rope = spec.attention.slopes, spec.rope
    return replace(
        spec,
        attention=replace(spec.attention, slopes=None if slopes is None else slopes.to(device, torch.float32)),
        rope=rope and replace(rope, frequencies=rope.frequencies.to(device, torch.float32)),
    )


class _Parts:
    def __init__(self, weights: Weights, spec: DecoderSpec, backend: Backend) -> None:
        self._weights = weights
        self._spec = spec
        self._backend = backend

    def layer(self, number: int) -> Layer:
        spec, names, load = self._spec, self._spec.names, self._matrix

        def projection(name: str, biased: bool) -> Projection:
            name = name.format(number)
            weight, bias = self._read(f"{name}.weight"), self._read(f"{name}.bias") if biased else None
            return Projection(weight.T if spec.layout.transposed else weight, bias)

        def norm(name: str) -> Norm:
            return self.norm(name.format(number))

        qkv = Projection.stack([projection(name, spec.qkv_bias) for name in names.qkv])
        return Layer(
            attention_norm=norm(names.attention_norm),
            qkv=load(qkv_in_decoder_order(qkv, spec)),
            qk_norms=names.qk_norms and (norm(names.qk_norms[0]), norm(names.qk_norms[1])),
            attention_output=load(projection(names.attention_output, spec.attention_output_bias)),
            mlp_norm=norm(names.mlp_norm) if names.mlp_norm else None,
            mlp_up=load(
                projection(names.mlp_up, spec.mlp_bias),
                gate=projection(names.mlp_gate, spec.mlp_bias) if names.mlp_gate else None,
            ),
            mlp_down=load(projection(names.mlp_down, spec.mlp_bias)),
        )

    def table(self, name: str) -> Matrix:
        return self._matrix(Projection(self._read(f"{name}.weight")))

    def head(self) -> Matrix:
        spec, names = self._spec, self._spec.names
        weight = self._read(f"{names.embedding if spec.tied_head else names.head}.weight")
        return self._matrix(Projection(weight, self._read(f"{names.head}.bias") if spec.head_bias else None))

    def norm(self, name: str) -> Norm:
        def vector(part: str) -> torch.Tensor:
            return self._weights.read(f"{name}.{part}").to(self._backend.device, torch.float32, copy=True)

        spec = self._spec
        return Norm(vector("weight"), vector("bias") if spec.norm_bias else None, spec.norm_eps, not spec.rms_norm)

    def _matrix(self, projection: Projection, gate: Projection | None = None) -> Matrix:
        if self._spec.int8:
            device = self._backend.device
            projection, gate = quantized(projection, device), gate and quantized(gate, device)
        return self._backend.load_matrix(projection, gate)

    def _read(self, name: str) -> torch.Tensor:
        tensor = self._weights.read(name)
        if self._backend.dtype == torch.float16 != tensor.dtype:
            lowest, highest = tensor.aminmax()
            if max(-float(lowest), float(highest)) > torch.finfo(torch.float16).max:
                raise LoadError(f"{name} has values too large for fp16. Set option.dtype to bf16 or fp32")
        return tensor


def qkv_in_decoder_order(qkv: Projection, spec: DecoderSpec) -> Projection:
    if not (spec.layout.qkv_by_group or spec.layout.adjacent_pairs):
        return qkv
    attention = spec.attention
    rows = torch.arange(len(qkv.weight), device=qkv.weight.device).view(-1, attention.head_dim)  # [all heads, head_dim]
    if spec.layout.qkv_by_group:
        groups = rows.unflatten(0, (attention.kv_heads, -1))  # [kv_heads, queries + key + value, head_dim]
        rows = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
    if spec.layout.adjacent_pairs and spec.rope:
        # Queries and keys are permuted alike, which leaves their products as they were.
        turned = rows[: attention.heads + attention.kv_heads, : 2 * len(spec.rope.frequencies)]
        turned[:] = torch.cat([turned[:, 0::2], turned[:, 1::2]], dim=1)
    order = rows.flatten()
    return Projection(qkv.weight[order], None if qkv.bias is None else qkv.bias[order])
