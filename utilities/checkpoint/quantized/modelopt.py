"""The checkpoints of NVIDIA's ModelOpt, whose matrices are 4-bit or 8-bit floats.

They are stored much as compressed-tensors stores them. The types and shapes of a matrix's own tensors tell how it is
quantized, since the config may list its module under the name that it had in memory.
"""

from __future__ import annotations

from fnmatch import fnmatchcase

import torch
from pydantic import AliasChoices, BaseModel, Field

from utilities.checkpoint.quantized.compressed import FP4_FORMATS, Fp8Tensors, Scheme
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import Shape
from utilities.errors import LoadError
from utilities.quantization.converter import Converter
from utilities.quantization.formats import FP8, INT8, MXFP4, NVFP4, WeightFormat

FP8_BLOCK = 128
# The group sizes that we read for each algorithm, the usual one first. Those of one kind differ only in their inputs.
GROUP_SIZES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), (NVFP4.group_size, MXFP4.group_size)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "MXFP8"), (MXFP4.group_size,)),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), (FP8_BLOCK,)),
}


class Algorithm(BaseModel):
    quant_algo: str | None = None  # None where only the KV cache is quantized
    group_size: int | None = None

    def require_supported(self) -> None:
        """Refuse what we lack outright, since transformers reads none of ModelOpt's checkpoints."""
        if self.quant_algo is None:
            return
        if (sizes := GROUP_SIZES.get(self.quant_algo.upper())) is None:
            raise LoadError(f"ModelOpt's quant_algo is {self.quant_algo}, and we read only {', '.join(GROUP_SIZES)}")
        if self.group_size and self.group_size not in sizes:
            raise LoadError(f"ModelOpt's group_size is {self.group_size}, and we read {self.quant_algo} with {sizes}")

    @property
    def format(self) -> WeightFormat | None:
        if self.quant_algo is None:
            return None
        name = self.quant_algo.upper()
        return FP4_FORMATS[self.group_size or GROUP_SIZES[name][0]] if "FP4" in name else INT8


class Config(Algorithm):
    quantized_layers: dict[str, Algorithm] = {}  # by module, under MIXED_PRECISION
    exclude_modules: list[str] | None = Field(None, validation_alias=AliasChoices("exclude_modules", "ignore"))

    @property
    def algorithms(self) -> dict[str, Algorithm]:
        """Each algorithm, by a pattern for the modules that have it."""
        return self.quantized_layers if self.quant_algo == "MIXED_PRECISION" else {"*": self}


class ModelOptTensors(Fp8Tensors):
    method = "ModelOpt"

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        super().__init__(checkpoint, converter)
        self._config = Config.model_validate(checkpoint.quantization_config)
        for algorithm in self._config.algorithms.values():
            algorithm.require_supported()

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        if self.checkpoint.tensor_names:
            return super().format_of(name, shape, is_table)
        stated = None if is_table else self._stated_format(name)
        return FP8 if stated == INT8 and self.keeps_fp8 else stated

    def _stated_format(self, name: str) -> WeightFormat | None:
        """Return a matrix's format by the config alone, which is for an estimate before the weights are downloaded."""
        parts = name.split(".")
        modules = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]  # and those that it is inside
        if any(fnmatchcase(module, pattern) for module in modules for pattern in self._config.exclude_modules or ()):
            return None
        algorithms = self._config.algorithms
        return next((algorithms[module].format for module in (*modules, "*") if module in algorithms), None)

    def _scheme(self, name: str, shape: Shape) -> Scheme:
        if not self.checkpoint.tensor_names:
            return Scheme(type="float", num_bits=8 if self._stated_format(name) == INT8 else 4)
        scales = self.checkpoint.read(self._scale_name(name))
        bits = 4 if self.checkpoint.read(name).dtype == torch.uint8 else 8
        if scales.dtype == torch.uint8:
            return Scheme(type="float", num_bits=bits, group_size=MXFP4.group_size)
        if bits == 4:
            format = MXFP4 if scales.shape[-1:] == (shape[-1] // MXFP4.group_size,) else NVFP4
            return Scheme(type="float", num_bits=4, strategy="tensor_group", group_size=format.group_size)
        if scales.ndim == 4:  # [blocks of outputs, 1, blocks of inputs, 1]
            return Scheme(type="float", block_structure=(FP8_BLOCK, FP8_BLOCK))
        return super()._scheme(name, shape)
