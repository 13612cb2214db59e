"""Where a decoder's tensors come from: a checkpoint that is checked against the spec, or a random generator."""

from __future__ import annotations

import logging
import math
import zlib
from dataclasses import replace
from typing import Protocol

import torch

from utilities.errors import LoadError
from utilities.model.checkpoint import Checkpoint
from utilities.model.spec import DecoderSpec

logger = logging.getLogger(__name__)

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Weights(Protocol):
    dtype: torch.dtype

    def read(self, name: str) -> torch.Tensor: ...


def tensor_shapes(spec: DecoderSpec) -> dict[str, tuple[int, ...]]:
    """Every tensor of the model, by its name in a checkpoint."""
    names, hidden, mlp = spec.names, spec.hidden_size, spec.mlp_size
    query_width, key_width, _ = spec.qkv_widths
    qkv_widths = spec.qkv_widths if len(names.qkv) == 3 else [sum(spec.qkv_widths)]
    qk_norm_sizes = [spec.attention.head_dim] * 2 if spec.qk_norm_per_head else [query_width, key_width]
    # Name, shape of the weight, whether it has a bias.
    modules: list[tuple[str | None, tuple[int, ...], bool]] = [
        (names.embedding, (spec.vocab_size, hidden), False),
        (names.positions, (spec.max_positions, hidden), False),
        (None if spec.tied_head else names.head, (spec.vocab_size, hidden), False),
        *((name, (hidden,), spec.norm_bias) for name in (names.attention_norm, names.mlp_norm, names.final_norm)),
        *((name, (width, hidden), spec.attention_bias) for name, width in zip(names.qkv, qkv_widths, strict=True)),
        *((name, (size,), spec.norm_bias) for name, size in zip(names.qk_norms or (), qk_norm_sizes, strict=False)),
        (names.attention_output, (hidden, query_width), spec.attention_bias),
        *((name, (mlp, hidden), spec.mlp_bias) for name in (names.mlp_gate, names.mlp_up)),
        (names.mlp_down, (hidden, mlp), spec.mlp_bias),
    ]
    shapes = {}
    for pattern, shape, biased in modules:
        for name in dict.fromkeys(pattern.format(number) for number in range(spec.layers)) if pattern else ():
            shapes[f"{name}.weight"] = shape
            if biased:
                shapes[f"{name}.bias"] = shape[:1]
    return shapes


def weight_bytes(spec: DecoderSpec, dtype: torch.dtype) -> int:
    return sum(math.prod(shape) for shape in tensor_shapes(spec).values()) * dtype.itemsize


def with_stored_head(spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
    """A tied table may be stored under either name. As in transformers 5, two that differ are not tied after all."""
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    if not spec.tied_head or head not in checkpoint.tensor_names:
        return spec
    if embedding not in checkpoint.tensor_names:
        return replace(spec, names=replace(spec.names, embedding=spec.names.head))
    if torch.equal(checkpoint.read(embedding), checkpoint.read(head)):
        return spec
    logger.warning("config.json ties %s to %s, but they differ, so both are used.", head, embedding)
    return replace(spec, tied_head=False)


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, spec: DecoderSpec) -> None:
        if "quantization_config" in checkpoint.config:
            raise LoadError("config.json has a quantization_config. Quantized checkpoints are not supported")
        self._checkpoint = checkpoint
        self._shapes = tensor_shapes(spec)
        self._position_table = f"{spec.names.positions}.weight"
        # A weight that the config does not account for means that the two describe different models.
        unexplained = checkpoint.tensor_names - self._shapes.keys() - {f"{spec.names.head}.weight"}
        if unused := sorted(name for name in unexplained if name.endswith((".weight", ".bias"))):
            raise LoadError(f"config.json does not account for {len(unused)} tensors, such as {unused[0]}")
        self.dtype = self.read(f"{spec.names.embedding}.weight").dtype

    def read(self, name: str) -> torch.Tensor:
        tensor, shape = self._checkpoint.read(name), self._shapes[name]
        if name == self._position_table:  # the limit may have been lowered
            tensor = tensor[: shape[0]]
        if tensor.shape != shape:
            raise LoadError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        if tensor.dtype not in FLOAT_TYPES:
            raise LoadError(f"{name} is {tensor.dtype}. Only fp32, fp16 and bf16 checkpoints are supported")
        return tensor


class RandomWeights:
    """The same on every read, and at a scale where attention, biases and norms all matter."""

    def __init__(self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self._device = device
        self._shapes = tensor_shapes(spec)

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        mean, deviation = (0, shape[1] ** -0.5) if len(shape) == 2 else (int(name.endswith(".weight")), 0.3)
        return torch.empty(shape, dtype=self.dtype, device=self._device).normal_(mean, deviation, generator=generator)
