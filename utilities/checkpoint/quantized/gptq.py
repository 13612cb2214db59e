"""GPTQ's and AWQ's checkpoints. A module's `qweight` and `qzeros` are packed integers, and `scales` goes with them."""

from __future__ import annotations

import math
import re
from collections.abc import Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import FLOAT_TYPES, Shape, Tensors, unsupported_setting
from utilities.errors import LoadError, UnsupportedError
from utilities.quantization.converter import Converter
from utilities.quantization.formats import QuantizedTensor, Weight, WeightFormat
from utilities.quantization.grouping import PackedLevels, format_for, from_groups, unpack_bits
from utilities.quantization.portion import Portion

PARTS = ("qweight", "qzeros", "scales", "g_idx")
DOWN_PROJECTIONS = ("down_proj", "dense_4h_to_h", "fc_out", "c_proj")


class Grouping(BaseModel):
    bits: int = Field(ge=2, le=8, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, ge=-1, validation_alias=AliasChoices("group_size", "q_group_size"))

    def inputs_per_group(self, inputs: int) -> int:
        return self.group_size if self.group_size > 0 else inputs


class _PackedTensors(Tensors):
    """What the two methods share. They differ in how they pack the integers."""

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        self._config: dict[str, Any] = checkpoint.quantization_config or {}
        Grouping.model_validate(self._config)
        self._modules = {name.removesuffix(".qweight") for name in checkpoint.tensor_names if name.endswith(".qweight")}

    @cached_property
    def names(self) -> Set[str]:
        parts = {f"{module}.{part}" for module in self._modules for part in PARTS}
        # AutoGPTQ gives a bias of zeros to a layer that had none.
        biases = {f"{module}.bias" for module in self._modules} & self.checkpoint.tensor_names
        zero_biases = {name for name in biases if not self.checkpoint.read(name).any()}
        return self.checkpoint.tensor_names - parts - zero_biases | {f"{module}.weight" for module in self._modules}

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        module = name.removesuffix(".weight")
        if not self._is_stored(f"{module}.qweight", is_table):
            return None
        grouping = self._grouping(module)
        return format_for(grouping.bits, grouping.inputs_per_group(shape[-1]))

    def read_quantized(self, name: str, shape: Shape, portion: Portion) -> Weight | None:
        module = name.removesuffix(".weight")
        if module not in self._modules:
            return None
        outputs, inputs = shape
        grouping = self._grouping(module)
        group_size = grouping.inputs_per_group(inputs)
        groups = math.ceil(inputs / group_size)
        scales = self._read_part(f"{module}.scales", (groups, outputs), FLOAT_TYPES).T
        levels, zeros = self._read_integers(module, outputs, inputs, groups, grouping.bits)
        group_of_input = self._group_of_input(f"{module}.g_idx", inputs, group_size)
        return from_groups(levels, grouping.bits, scales, zeros, group_of_input, self.converter.repack, portion)

    def _grouping(self, module: str) -> Grouping:
        """Return a module's bits and group size. GPTQModel's `dynamic` overrides them by the first pattern to match."""
        for pattern, overrides in (self._config.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("+:"), module):
                return Grouping.model_validate(self._config | overrides)
        return Grouping.model_validate(self._config)

    def _read_integers(
        self, module: str, outputs: int, inputs: int, groups: int, bits: int
    ) -> tuple[PackedLevels, Tensor]:
        """Return a module's levels, and its zeros, [outputs, groups]."""
        raise NotImplementedError

    def _read_words(self, name: str, rows: int, count: int, bits: int) -> Tensor:
        """Read the words of [rows, count] numbers that are packed along each row."""
        return self._read_part(name, (rows, math.ceil(count * bits / 32)), (torch.int32,))


class GptqTensors(_PackedTensors):
    method = "GPTQ"

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        layout = self._config.get("checkpoint_format") or self._config.get("format") or "gptq"
        if self._config.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported_setting("checkpoint_format", layout)
        if self._config.get("pack_dtype", "int32") != "int32":
            raise unsupported_setting("pack_dtype", self._config["pack_dtype"])
        for key in ("adapter", "rotation"):
            if self._config.get(key):
                raise unsupported_setting(key, self._config[key])
        self._zero_offset = 1 if layout == "gptq" else 0  # the first version stores each zero less one

    def needs_rounding(self, name: str, shape: Shape) -> bool:
        return self._grouping(name.removesuffix(".weight")).bits == 8 and not self._config.get("sym", True)

    def _read_integers(
        self, module: str, outputs: int, inputs: int, groups: int, bits: int
    ) -> tuple[PackedLevels, Tensor]:
        words = self._read_part(f"{module}.qweight", (math.ceil(inputs * bits / 32), outputs), (torch.int32,))
        zeros = unpack_bits(self._read_words(f"{module}.qzeros", groups, outputs, bits), bits, outputs)
        return PackedLevels(words.T, bits, inputs), (zeros.T.short() + self._zero_offset) % (1 << bits)


class AwqTensors(_PackedTensors):
    method = "AWQ"

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        layout = str(self._config.get("version") or self._config.get("format") or "gemm").lower()
        if layout != "gemm":
            raise unsupported_setting("version", layout)
        if self._config.get("backend") == "llm-awq":
            raise unsupported_setting("backend", "llm-awq")
        if self._config.get("zero_point") is False:
            raise unsupported_setting("zero_point", False)
        if (bits := Grouping.model_validate(self._config).bits) != 4:
            raise unsupported_setting("bits", bits)
        self._activation_scales = self._find_activation_scales()

    @cached_property
    def names(self) -> Set[str]:
        return super().names - set(self._activation_scales.values())

    def read_quantized(self, name: str, shape: Shape, portion: Portion) -> Weight | None:
        weight = super().read_quantized(name, shape, portion)
        divisors = self._activation_scales.get(name.removesuffix(".weight"))
        if divisors and isinstance(weight, QuantizedTensor):
            own = self._read_part(divisors, shape[-1:], FLOAT_TYPES)[portion.inputs or slice(None)]
            return replace(weight, input_scales=1 / own.to(weight.device, torch.float32))
        return weight

    def _find_activation_scales(self) -> dict[str, str]:
        """Return, by down projection, the tensor that its inputs are divided by. An MLP without a gate has one."""
        found = {}
        for name in self.checkpoint.tensor_names:
            if name.endswith(".scales") and name.removesuffix(".scales") not in self._modules:
                mlp = name.rsplit(".", 2)[0]
                down = {f"{mlp}.{down}" for down in DOWN_PROJECTIONS} & self._modules
                if not down:
                    raise UnsupportedError(f"our kernels do not know what AWQ's {name} applies to")
                found[down.pop()] = name
        return found

    def _read_integers(
        self, module: str, outputs: int, inputs: int, groups: int, bits: int
    ) -> tuple[PackedLevels, Tensor]:
        if outputs % 8:
            raise LoadError(f"{module} has {outputs} outputs by config.json, and AWQ needs a multiple of 8")

        def read(part: str, rows: int) -> PackedLevels:
            return PackedLevels(self._read_words(f"{module}.{part}", rows, outputs, bits), bits, rows, is_awq=True)

        return read("qweight", inputs), read("qzeros", groups).unpack()
