"""Where a decoder's tensors come from: a checkpoint that is checked against the spec, or a random generator."""

from __future__ import annotations

import logging
import math
import zlib
from dataclasses import replace
from typing import Any, Protocol

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.kernels.interface import dtype_name
from utilities.model.spec import DecoderSpec, WeightNames
from utilities.quantization.int8 import BYTES_PER_WEIGHT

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
    norms = (names.embedding_norm, names.attention_norm, names.mlp_norm, names.final_norm)

    def linear(outputs: int, inputs: int, biased: bool) -> dict[str, tuple[int, ...]]:
        weight = (inputs, outputs) if spec.layout.transposed else (outputs, inputs)
        return {"weight": weight, "bias": (outputs,)} if biased else {"weight": weight}

    def norm(size: int) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(["weight", "bias"] if spec.norm_bias else ["weight"], (size,))

    modules: list[tuple[str | None, dict[str, tuple[int, ...]]]] = [
        (names.embedding, {"weight": (spec.vocab_size, hidden)}),
        (names.positions, {"weight": (spec.max_positions, hidden)}),
        (None if spec.tied_head else names.head, {"weight": (spec.vocab_size, hidden)}),
        (names.head if spec.head_bias else None, {"bias": (spec.vocab_size,)}),
        *((name, norm(hidden)) for name in norms),
        *((name, linear(width, hidden, spec.qkv_bias)) for name, width in zip(names.qkv, qkv_widths, strict=True)),
        *((name, norm(size)) for name, size in zip(names.qk_norms or (), qk_norm_sizes, strict=False)),
        (names.attention_output, linear(hidden, query_width, spec.attention_output_bias)),
        *((name, linear(mlp, hidden, spec.mlp_bias)) for name in (names.mlp_gate, names.mlp_up)),
        (names.mlp_down, linear(hidden, mlp, spec.mlp_bias)),
    ]
    return {
        f"{pattern.format(number)}.{part}": shape
        for pattern, parts in modules
        if pattern
        for number in range(spec.layers)
        for part, shape in parts.items()
    }


def weight_bytes(spec: DecoderSpec, dtype: torch.dtype) -> int:
    weights = sum(math.prod(shape) for shape in tensor_shapes(spec).values())
    return round(weights * (BYTES_PER_WEIGHT if spec.int8 else dtype.itemsize))


def weight_type(spec: DecoderSpec | None, dtype: torch.dtype) -> str:
    return "int8" if spec and spec.int8 else dtype_name(dtype)


def as_stored(spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
    """The spec with the names that this checkpoint uses. One saved from the model without its head lacks a prefix."""
    prefix, _, bare = spec.names.embedding.partition(".")
    if f"{bare}.weight" in checkpoint.tensor_names:
        names = {field: _without(f"{prefix}.", name) for field, name in vars(spec.names).items()}
        spec = replace(spec, names=WeightNames(**names))
    return _with_stored_head(spec, checkpoint)


def _without(prefix: str, name: Any) -> Any:
    return (
        tuple(each.removeprefix(prefix) for each in name)
        if isinstance(name, tuple)
        else name and name.removeprefix(prefix)
    )


def _with_stored_head(spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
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
        self._checkpoint = checkpoint
        self._shapes = tensor_shapes(spec)
        self._position_table = f"{spec.names.positions}.weight"
        # A weight that the config does not account for means that the two describe different models.
        # A `.bias` with no weight beside it is a causal mask, which older checkpoints store.
        stored = checkpoint.tensor_names
        unexplained = stored - self._shapes.keys() - {f"{spec.names.head}.weight"}
        learned = (name for name in unexplained if name.endswith((".weight", ".bias")))
        if unused := sorted(name for name in learned if name.rpartition(".")[0] + ".weight" in stored):
            raise LoadError(f"config.json does not account for {len(unused)} tensors, such as {unused[0]}")
        self.dtype = self.read(f"{spec.names.embedding}.weight").dtype

    def check(self) -> None:
        """That every tensor is there, in its shape."""
        for name in self._shapes:
            self.read(name)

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
