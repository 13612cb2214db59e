"""compressed-tensors' checkpoints, and the FP8 ones that resemble them.

A matrix called `weight` has a `weight_scale` and perhaps a `weight_zero_point`. Its levels keep its own name, or are
packed into `weight_packed`. NVFP4 has a further scale for the whole matrix. Any scales for its inputs, or for the KV
cache, are not needed: both are finer here.
"""

from __future__ import annotations

import math
import re
from collections.abc import Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from utilities.checkpoint.leftovers import OF_ACTIVATIONS
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import FLOAT_TYPES, Shape, Tensors, unsupported_setting
from utilities.errors import LoadError, UnsupportedError
from utilities.quantization.converter import Converter
from utilities.quantization.formats import (
    FP8,
    FP8_GAIN,
    INT8,
    MXFP4,
    MXFP8,
    NVFP4,
    W8A8,
    QuantizedTensor,
    Weight,
    WeightFormat,
    from_e8m0,
)
from utilities.quantization.grouping import PackedLevels, format_for, from_codes, from_groups, select, unpack_bits
from utilities.quantization.portion import Portion

FLOAT_LAYOUTS = ("float-quantized", "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized")
LAYOUTS = ("pack-quantized", "int-quantized", "naive-quantized", "mixed-precision", *FLOAT_LAYOUTS)
STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
FP4_FORMATS = {format.group_size: format for format in (NVFP4, MXFP4)}
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e4m3fn, torch.uint8)
PART = re.compile(r"(?P<matrix>.*?)_(packed|scale|scale_inv|scale_2|global_scale|zero_point|shape|g_idx)")


class Scheme(BaseModel):
    """How some of the matrices are quantized. These are the keys of a config group's `weights`."""

    num_bits: int = Field(8, ge=1, le=16)
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = Field(None, ge=-1)
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    has_quantized_inputs: bool = False  # this one comes from the group

    @property
    def is_fp4(self) -> bool:
        return self.type == "float" and self.num_bits == 4

    def format(self, outputs: int, inputs: int) -> WeightFormat:
        if self.type == "float":
            return FP4_FORMATS[self.tile(outputs, inputs)[1]] if self.is_fp4 else INT8
        held = format_for(self.num_bits, shared_by=self.tile(outputs, inputs)[1])
        return W8A8 if held == INT8 and self.has_quantized_inputs else held

    def tile(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Return how many outputs, and how many inputs, share one scale."""
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        is_by_output = self.strategy == "channel" or self.group_size == -1
        return (1, inputs) if is_by_output else (outputs, inputs)


class ConfigGroup(BaseModel):
    targets: list[str]
    weights: Scheme | None = None
    input_activations: dict[str, Any] | None = None
    format: str | None = None


class Config(BaseModel):
    format: str = "dense"
    config_groups: dict[str, ConfigGroup] = {}


class ScaledTensors(Tensors):
    """Reads matrices that have a `_scale`. A subclass says how each is quantized."""

    def _scheme(self, name: str, shape: Shape) -> Scheme:
        raise NotImplementedError

    @cached_property
    def names(self) -> Set[str]:
        return {self._matrix_of(name) for name in self.checkpoint.tensor_names if not OF_ACTIVATIONS.fullmatch(name)}

    def _matrix_of(self, name: str) -> str:
        """Return the name of the matrix that a tensor is a part of, or its own if no such matrix is stored."""
        part, stored = PART.fullmatch(name), self.checkpoint.tensor_names
        return part["matrix"] if part and (part["matrix"] in stored or f"{part['matrix']}_packed" in stored) else name

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        if not self._is_stored(self._scale_name(name), is_table):
            return None
        return self._fp8_format(name, shape) or self._scheme(name, shape).format(*shape[-2:])

    def needs_rounding(self, name: str, shape: Shape) -> bool:
        scheme = self._scheme(name, shape)
        is_inexact = scheme.num_bits == 8 and (scheme.type == "float" or not scheme.symmetric)
        return is_inexact and not self._fp8_format(name, shape)

    def _fp8_format(self, name: str, shape: Shape) -> WeightFormat | None:
        """Return the format that keeps a matrix in FP8, if the back end has one: for E4M3, in groups that fit."""
        if not self.keeps_fp8:
            return None
        scheme, stored = self._scheme(name, shape), self.checkpoint.tensor_names
        if (scheme.type, scheme.num_bits) != ("float", 8) or f"{name}_g_idx" in stored:
            return None
        if name in stored and self.checkpoint.read(name).dtype != torch.float8_e4m3fn:
            return None
        _, group = scheme.tile(*shape[-2:])
        return next((each for each in (FP8, MXFP8) if group >= shape[-1] or group % each.block_size == 0), None)

    def read_quantized(self, name: str, shape: Shape, portion: Portion) -> Weight | None:
        if self._scale_name(name) not in self.checkpoint.tensor_names:
            return None
        scheme = self._scheme(name, shape)
        *stack, outputs, inputs = shape
        tile_outputs, group_size = scheme.tile(outputs, inputs)
        tiles = (*stack, math.ceil(outputs / tile_outputs), math.ceil(inputs / group_size))
        tile_of_output = slice(None) if tile_outputs == 1 else torch.arange(outputs) // tile_outputs
        group_of_input = self._group_of_input(f"{name}_g_idx", inputs, group_size)
        scales = self._read_scales(name, tiles, scheme)[..., tile_of_output, :]
        if scheme.is_fp4:
            return self._read_fp4(name, shape, scheme.format(outputs, inputs), scales, portion)
        if format := self._fp8_format(name, shape):
            return self._read_fp8(name, shape, format, scales[..., group_of_input[:: format.block_size]], portion)
        if scheme.type == "float":
            floats = portion.of(self._read_part(name, shape, FP8_TYPES)).float()
            return floats.mul_(portion.outputs.of(scales).float()[..., group_of_input[portion.inputs or slice(None)]])
        zeros = self._read_zeros(f"{name}_zero_point", tiles, scheme)[..., tile_of_output, :]
        levels = self._read_levels(name, shape, scheme.num_bits)
        weight = from_groups(levels, scheme.num_bits, scales, zeros, group_of_input, self.converter.repack, portion)
        if isinstance(weight, QuantizedTensor) and scheme.format(outputs, inputs) == W8A8:
            return replace(weight, format=W8A8)
        return weight

    def _scale_name(self, name: str) -> str:
        """Return the name of a matrix's scales. Whatever `_inv` suggests, the levels are multiplied by them."""
        return f"{name}_scale_inv" if f"{name}_scale_inv" in self.checkpoint.tensor_names else f"{name}_scale"

    def _read_scales(self, name: str, tiles: Shape, scheme: Scheme) -> Tensor:
        """Return each tile's scale, with any scale for the whole matrix applied to it."""
        stored = self._read_part(self._scale_name(name), tiles, SCALE_TYPES)
        scales = from_e8m0(stored) if stored.dtype == torch.uint8 else stored.float()
        one_each = (*tiles[:-2], 1, 1)
        if f"{name}_scale_2" in self.checkpoint.tensor_names:  # ModelOpt's
            return scales * self._read_part(f"{name}_scale_2", one_each, FLOAT_TYPES)
        if f"{name}_global_scale" in self.checkpoint.tensor_names:
            return scales / self._read_part(f"{name}_global_scale", one_each, FLOAT_TYPES)
        if scheme.strategy == "tensor_group":
            raise LoadError(f"{name} is in NVFP4, and has neither {name}_global_scale nor {name}_scale_2")
        return scales

    def _read_fp8(
        self, name: str, shape: Shape, format: WeightFormat, scales: Tensor, portion: Portion
    ) -> QuantizedTensor:
        floats = self._read_part(name, shape, FP8_TYPES).view(torch.int8)
        if padding := -shape[-1] % format.block_size:
            floats = functional.pad(floats, (0, padding))
        whole = QuantizedTensor(format, shape[-1], floats.contiguous().view(torch.int32), (scales * FP8_GAIN).half())
        return select(whole, portion).moved_to(self.converter.device)

    def _read_fp4(
        self, name: str, shape: Shape, format: WeightFormat, scales: Tensor, portion: Portion
    ) -> QuantizedTensor:
        *outputs, inputs = shape
        if inputs % format.group_size:
            raise LoadError(f"{name} has {inputs} inputs by config.json, and needs whole groups of {format.group_size}")
        stored_name = name if name in self.checkpoint.tensor_names else f"{name}_packed"
        pairs = self._read_part(stored_name, (*outputs, inputs // 2), (torch.uint8,))
        halved = (scales / 2).half()  # a level is twice its value
        return from_codes(pairs, halved, format, self.converter.repack, portion)

    def _read_levels(self, name: str, shape: Shape, bits: int) -> Tensor | PackedLevels:
        """Return the levels, counted from 0. Those that are not packed are stored signed."""
        if name in self.checkpoint.tensor_names:
            signed = self._read_part(name, shape, (torch.int8,))
            if bits == 8 and shape[-1] % 4 == 0:
                return PackedLevels((signed.contiguous() ^ -128).view(torch.int32), bits, shape[-1])
            return signed.short() + (1 << bits - 1)
        words = self._read_part(f"{name}_packed", (*shape[:-1], math.ceil(shape[-1] * bits / 32)), (torch.int32,))
        return PackedLevels(words, bits, shape[-1])

    def _read_zeros(self, name: str, tiles: Shape, scheme: Scheme) -> Tensor:
        """Return the zeros, counted like the levels. If they are packed, it is along the outputs."""
        bits = scheme.num_bits
        if scheme.symmetric:
            return torch.full(tiles, 1 << bits - 1, dtype=torch.int16)
        if self.checkpoint.read(name).dtype != torch.int32:
            return self._read_part(name, tiles, (torch.int8,)).short() + (1 << bits - 1)
        *stack, outputs, groups = tiles
        words = self._read_part(name, (*stack, math.ceil(outputs * bits / 32), groups), (torch.int32,))
        return unpack_bits(words.mT, bits, outputs).mT


class CompressedTensors(ScaledTensors):
    method = "compressed-tensors"

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        stated: dict[str, Any] = checkpoint.quantization_config or {}
        for key in ("transform_config", "moe_sparsity_config"):
            if stated.get(key):
                raise unsupported_setting(key, list(stated[key]))
        if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported_setting("sparsity_config.format", sparsity)
        config = Config.model_validate(stated)
        self._schemes: dict[str, Scheme] = {}  # by target
        for group in config.config_groups.values():
            if group.weights:
                _require_supported(group.weights, group.format or config.format)
                group.weights.has_quantized_inputs = group.input_activations is not None
                self._schemes |= dict.fromkeys(group.targets, group.weights)

    def _scheme(self, name: str, shape: Shape) -> Scheme:
        """Return the scheme whose target is the module's name, or else a pattern for it, or else its class."""
        module = name.removesuffix(".weight")
        patterns = [target for target in self._schemes if target.startswith("re:") and re.match(target[3:], module)]
        kind = "Embedding" if re.search("embed|wte|wpe", module) else "Linear"
        for target in (module, *sorted(patterns), kind):
            if target in self._schemes:
                return self._schemes[target]
        if not self.checkpoint.tensor_names:  # it is only for an estimate
            return next(iter(self._schemes.values()), Scheme())
        raise UnsupportedError(f"our kernels cannot tell which of its config_groups {module} is in")


class Fp8Tensors(ScaledTensors):
    method = "FP8"

    def _scheme(self, name: str, shape: Shape) -> Scheme:
        block = (self.checkpoint.quantization_config or {}).get("weight_block_size")
        scale_name = self._scale_name(name)
        has_one_scale = scale_name in self.checkpoint.tensor_names and self.checkpoint.read(scale_name).numel() == 1
        return Scheme(type="float", strategy="tensor" if has_one_scale else "channel", block_structure=block)


def _require_supported(scheme: Scheme, layout: str) -> None:
    if layout not in LAYOUTS:
        raise unsupported_setting("format", layout)
    if scheme.strategy not in (None, *STRATEGIES):
        raise unsupported_setting("strategy", scheme.strategy)
    is_float = scheme.type == "float" and scheme.num_bits in (4, 8) and scheme.symmetric
    if not (is_float or (scheme.type == "int" and scheme.num_bits <= 8)):
        raise unsupported_setting("weights", f"{scheme.type}{scheme.num_bits}")
    if scheme.is_fp4 and (scheme.group_size not in FP4_FORMATS or scheme.block_structure):
        raise unsupported_setting("group_size", scheme.group_size)
