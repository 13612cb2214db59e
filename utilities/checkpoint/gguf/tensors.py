"""Read a GGUF model's tensors, by the index that folder.py wrote.

An entry has a tensor's `type`, `shape`, `offset` and `bytes` in its file, and any of these, which undo the converter:

    rows, columns         the runs of them, each a start and a stop, that make up transformers' tensor
    interleaved_head_dim  the size of the heads whose two halves are interleaved
    added                 a number that was added
    is_negated_exp        it holds -exp(x) in place of x

The index's `stacks` are the matrices whose rows are those of several entries.
"""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from utilities.checkpoint.files import GGUF_INDEX, GGUF_INDEX_VERSION, read_json
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import Shape, Tensors
from utilities.errors import LoadError
from utilities.quantization.converter import Converter
from utilities.quantization.formats import INT8, QuantizedTensor, Weight, WeightFormat, are_alike, concatenate, to_dense
from utilities.quantization.ggml import BLOCK_TYPES, split_rows
from utilities.quantization.grouping import MIN_BLOCK_SIZE, select_inputs
from utilities.quantization.portion import Portion

TORCH_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufTensors(Tensors):
    method = "GGUF"

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        index = read_json(checkpoint.folder / GGUF_INDEX)
        if index.get("format_version") not in range(1, GGUF_INDEX_VERSION + 1):
            raise LoadError(f"{checkpoint.folder / GGUF_INDEX} was written by a newer djl-llm-handlers. Install that")
        if index["format_version"] == 1:  # the experts were outside their layers
            for key in ("weight_map", "tensors"):
                index[key] = {name.replace("blk.", "model.layers."): value for name, value in index[key].items()}
        self._files: dict[str, str] = index["weight_map"]
        self._entries: dict[str, dict[str, Any]] = index["tensors"]
        self._stacks: dict[str, list[str]] = index.get("stacks", {})

    @cached_property
    def names(self) -> Set[str]:
        parts = {*map(self._scale_name, self._entries), *chain(*self._stacks.values())}
        return self._stacks.keys() | (self._entries.keys() - parts)

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        if all(entry["type"] in TORCH_TYPES for entry in self._entries_of(name)):
            return None
        return INT8 if self.needs_rounding(name, shape) else _exact_format(self._entries_of(name)[0])

    def needs_rounding(self, name: str, shape: Shape) -> bool:
        formats = set(map(_exact_format, self._entries_of(name)))
        return None in formats or len(formats) > 1

    def read(self, name: str, shape: Shape) -> Weight:
        if name in self._stacks:
            return _stack([self.read(part, ()) for part in self._stacks[name]])
        (entry,) = self._entries_of(name)
        weight = _decode(self._map(name).view(math.prod(entry["shape"][:-1]), -1), entry["type"], name, self.converter)
        rows = entry["shape"][:-1]
        if isinstance(weight, QuantizedTensor):
            weight = weight.map(lambda tensor: tensor.view(*rows, -1))
        else:
            weight = weight.view(*rows, -1)
        if scale_name := self._scale_name(name):
            weight = self._apply_scale(weight, scale_name)
        return undo_changes(weight, entry)

    def read_quantized(self, name: str, shape: Shape, portion: Portion) -> Weight | None:
        """Cut the portion out of the file's blocks, unless the matrix needs more than its rows put in order."""
        entry = self._entries.get(name)
        if name in self._stacks or not entry or entry["type"] not in BLOCK_TYPES or self._scale_name(name):
            return None
        if entry.keys() & {"columns", "added", "is_negated_exp"}:
            return None
        format, field_bytes, _, our_blocks = BLOCK_TYPES[entry["type"]]
        size, block_bytes = format.block_size * our_blocks, sum(field_bytes)
        stored = undo_changes(self._map(name).view(*entry["shape"][:-1], -1), entry)
        assert isinstance(stored, Tensor)
        if (*stored.shape[:-1], stored.shape[-1] // block_bytes * size) != shape:
            return None
        blocks = portion.outputs.of(stored).unflatten(-1, (-1, block_bytes))[..., portion.blocks(size), :].flatten(-2)
        weight = self.converter.read_blocks(blocks.flatten(0, -2), entry["type"])
        weight = weight.map(lambda tensor: tensor.view(*blocks.shape[:-1], -1))
        if inputs := portion.inputs:
            return select_inputs(weight, slice(inputs.start % size, inputs.start % size + inputs.stop - inputs.start))
        return weight

    def _scale_name(self, name: str) -> str | None:
        """Return the name of the tensor that a matrix is to be multiplied by, as NVFP4's are, if it has one."""
        scale_name = f"{name.removesuffix('.weight')}.scale"
        return scale_name if name.endswith(".weight") and scale_name in self._entries else None

    def _apply_scale(self, weight: Weight, scale_name: str) -> Weight:
        """Multiply by one number, or by one for each output or each expert."""
        scale = to_dense(self.read(scale_name, ()), torch.float32)
        if scale.numel() not in (1, len(weight)):
            raise LoadError(f"{scale_name} has {scale.numel()} numbers, and should have 1 or {len(weight)}")
        factors = scale.to(weight.device).view(-1, *[1] * (len(weight.shape) - 1))
        return weight.scaled(factors) if isinstance(weight, QuantizedTensor) else weight.float() * factors

    def _entries_of(self, name: str) -> list[dict[str, Any]]:
        if name not in self._entries and name not in self._stacks:
            raise LoadError(f"{min(self._files.values())} has no tensor for {name}, which its metadata calls for")
        return [self._entries[part] for part in self._stacks.get(name, [name])]

    def _map(self, name: str) -> Tensor:
        """Map a tensor's bytes into memory, where they stay only as long as the result does."""
        entry, file = self._entries[name], self.checkpoint.folder / self._files[name]
        try:
            return torch.from_numpy(np.memmap(file, np.uint8, mode="c", offset=entry["offset"], shape=entry["bytes"]))
        except (OSError, ValueError) as error:
            raise LoadError(f"{file} is missing or cut short: {error}") from error


def _stack(parts: list[Weight]) -> Weight:
    """Join matrices' rows, in floating point if they are not quantized alike."""
    stack: Weight = concatenate(parts if are_alike(parts) else [to_dense(part, torch.float32).cpu() for part in parts])
    return stack


def _exact_format(entry: dict[str, Any]) -> WeightFormat | None:
    """Return the quantized format that holds an entry's weights unchanged, if one does.

    Inputs that change places must do so in whole blocks, so a block of 256 may have to become several smaller ones.
    """
    if entry["type"] not in BLOCK_TYPES:
        return None
    stored = BLOCK_TYPES[entry["type"]].format
    block_size = math.gcd(stored.block_size, *chain(*entry.get("columns", ())))
    return replace(stored, block_size=block_size) if block_size >= min(stored.block_size, MIN_BLOCK_SIZE) else None


def undo_changes(weight: Weight, entry: dict[str, Any]) -> Weight:
    """Turn a tensor as the file has it into transformers' tensor."""
    if runs := entry.get("rows"):
        weight = weight[slice(*runs[0]) if len(runs) == 1 else _indices(runs)]
    if runs := entry.get("columns"):
        weight = _reorder_inputs(weight, _indices(runs), _exact_format(entry))
    if head_dim := entry.get("interleaved_head_dim"):
        order = torch.arange(len(weight))
        weight = weight[rearrange(order, "(head pair half) -> (head half pair)", half=2, pair=head_dim // 2)]
    if "added" in entry:
        return to_dense(weight, torch.float32).sub(entry["added"])
    return to_dense(weight, torch.float32).neg().log() if entry.get("is_negated_exp") else weight


def _indices(runs: list[list[int]]) -> Tensor:
    return torch.cat([torch.arange(start, stop) for start, stop in runs])


def _reorder_inputs(weight: Weight, order: Tensor, format: WeightFormat | None) -> Weight:
    """Put a matrix's inputs in this order, which moves whole blocks of `format`, if there is one."""
    if format is None or not isinstance(weight, QuantizedTensor):
        return to_dense(weight, torch.float32)[:, order]
    blocks, copies = order[:: format.block_size] // format.block_size, weight.format.block_size // format.block_size
    by_block: dict[str, Any] = {
        name: weight.tensors[name].repeat_interleave(copies, -1) for name in weight.tensors.keys() & {"scales", "mins"}
    }
    smaller = replace(weight, format=format, **by_block)
    return smaller.map(lambda tensor: tensor.unflatten(-1, (len(blocks), -1))[:, blocks].flatten(-2))


def _decode(rows: Tensor, stored_type: str, name: str, converter: Converter) -> Weight:
    """Convert [rows, bytes]. The gguf library widens the types that our kernels lack, such as IQ3_S, to fp16."""
    if stored_type in TORCH_TYPES:
        return rows.view(TORCH_TYPES[stored_type])
    if stored_type in BLOCK_TYPES:
        return converter.read_blocks(rows, stored_type)
    try:
        import gguf  # only here, so that a package needs it only for such a type

        ggml_type = gguf.GGMLQuantizationType[stored_type]
        return torch.cat([torch.from_numpy(gguf.dequantize(run.numpy(), ggml_type)).half() for run in split_rows(rows)])
    except (ImportError, KeyError, NotImplementedError) as error:
        raise LoadError(
            f"{name} has the type {stored_type}, which our kernels lack and no installed gguf library decodes. Use a "
            "file with K quants, such as Q4_K_M"
        ) from error
