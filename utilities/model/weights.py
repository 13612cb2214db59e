"""Move a checkpoint's tensors into a back end, one layer at a time, checking each against the spec."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from utilities.errors import LoadError
from utilities.kernels.interface import Backend, Matrix, Norm, Projection
from utilities.model.checkpoint import Checkpoint
from utilities.model.decoder import Decoder, Layer
from utilities.model.spec import DecoderSpec

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def stored_dtype(checkpoint: Checkpoint, spec: DecoderSpec) -> torch.dtype:
    if "quantization_config" in checkpoint.config:
        raise LoadError("config.json has a quantization_config. Quantized checkpoints are not supported")
    return checkpoint.read(f"{spec.names.embedding}.weight").dtype


def load_decoder(checkpoint: Checkpoint, spec: DecoderSpec, backend: Backend) -> Decoder:
    loader = _Loader(checkpoint, spec, backend)
    names = spec.names
    # The largest tensors come first, while their second copy is the only other thing in memory.
    embedding = loader.table(names.embedding, spec.vocab_size)
    head = embedding if spec.tied_head else loader.table(names.head, spec.vocab_size)
    decoder = Decoder(
        spec=_on_device(spec, backend.device),
        embedding=embedding,
        head=head,
        positions=loader.table(names.positions, spec.max_positions, may_be_longer=True) if names.positions else None,
        layers=[loader.layer(number) for number in range(spec.layers)],
        final_norm=loader.norm(names.final_norm, spec.hidden_size),
        parameter_count=loader.parameter_count,
    )
    loader.check_all_used()
    return decoder


def _on_device(spec: DecoderSpec, device: torch.device) -> DecoderSpec:
    slopes, rope = spec.attention.slopes, spec.rope
    return replace(
        spec,
        attention=replace(spec.attention, slopes=None if slopes is None else slopes.to(device, torch.float32)),
        rope=rope and replace(rope, frequencies=rope.frequencies.to(device, torch.float32)),
    )


class _Loader:
    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec, backend: Backend) -> None:
        self._checkpoint = checkpoint
        self._spec = spec
        self._backend = backend
        self.parameter_count = 0
        self._unused = set(checkpoint.tensor_names)

    def layer(self, number: int) -> Layer:
        spec, names, load = self._spec, self._spec.names, self._backend.load_matrix
        hidden, mlp = spec.hidden_size, spec.mlp_size
        query_width, key_width, _ = spec.qkv_widths

        def projection(name: str, outputs: int, inputs: int, biased: bool) -> Projection:
            name = name.format(number)
            bias = self._tensor(f"{name}.bias", outputs) if biased else None
            return Projection(self._tensor(f"{name}.weight", outputs, inputs), bias)

        def qk_norm(name: str, width: int) -> Norm:
            return self.norm(name.format(number), spec.attention.head_dim if spec.qk_norm_per_head else width)

        widths = spec.qkv_widths if len(names.qkv) == 3 else [sum(spec.qkv_widths)]
        qkv = (
            projection(name, width, hidden, spec.attention_bias) for name, width in zip(names.qkv, widths, strict=True)
        )
        return Layer(
            attention_norm=self.norm(names.attention_norm.format(number), hidden),
            qkv=load(_stack(list(qkv))),
            qk_norms=names.qk_norms
            and (qk_norm(names.qk_norms[0], query_width), qk_norm(names.qk_norms[1], key_width)),
            attention_output=load(projection(names.attention_output, hidden, query_width, spec.attention_bias)),
            mlp_norm=self.norm(names.mlp_norm.format(number), hidden),
            mlp_up=load(
                projection(names.mlp_up, mlp, hidden, spec.mlp_bias),
                gate=projection(names.mlp_gate, mlp, hidden, spec.mlp_bias) if names.mlp_gate else None,
            ),
            mlp_down=load(projection(names.mlp_down, hidden, mlp, spec.mlp_bias)),
        )

    def table(self, name: str, entries: int, may_be_longer: bool = False) -> Matrix:
        if may_be_longer:
            entries = max(entries, len(self._checkpoint.read(f"{name}.weight")))
        return self._backend.load_matrix(Projection(self._tensor(f"{name}.weight", entries, self._spec.hidden_size)))

    def norm(self, name: str, size: int) -> Norm:
        def vector(part: str) -> torch.Tensor:
            return self._tensor(f"{name}.{part}", size).to(self._backend.device, torch.float32, copy=True)

        spec = self._spec
        return Norm(vector("weight"), vector("bias") if spec.norm_bias else None, spec.norm_eps, not spec.rms_norm)

    def check_all_used(self) -> None:
        """A weight that the config does not account for means that the two describe different models."""
        unused = sorted(
            name
            for name in self._unused
            if name.endswith((".weight", ".bias")) and name != f"{self._spec.names.head}.weight"
        )
        if unused:
            raise LoadError(f"config.json does not account for {len(unused)} tensors, such as {unused[0]}")

    def _tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor = self._checkpoint.read(name)
        self._unused.discard(name)
        self.parameter_count += tensor.numel()
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        if tensor.dtype not in FLOAT_TYPES:
            raise LoadError(f"{name} is {tensor.dtype}. Only fp32, fp16 and bf16 checkpoints are supported")
        if self._backend.dtype == torch.float16 != tensor.dtype:
            lowest, highest = tensor.aminmax()
            if max(-float(lowest), float(highest)) > torch.finfo(torch.float16).max:
                raise LoadError(f"{name} has values too large for fp16. Set option.dtype to bf16 or fp32")
        return tensor


def _stack(parts: Sequence[Projection]) -> Projection:
    if len(parts) == 1:
        return parts[0]
    biases = [part.bias for part in parts if part.bias is not None]
    return Projection(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)
