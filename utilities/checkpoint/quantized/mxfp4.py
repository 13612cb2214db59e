"""gpt-oss's checkpoints, whose experts are in MXFP4: 4-bit floats, with a power of two for each block of 32.

A tensor of all the experts is stored by output, as `_blocks` of two codes to a byte and as `_scales` of exponents.
"""

from __future__ import annotations

import re
from collections.abc import Set
from functools import cached_property

import torch

from utilities.checkpoint.tensors import Shape, Tensors
from utilities.errors import LoadError
from utilities.quantization.formats import MXFP4, Weight, WeightFormat, from_e8m0
from utilities.quantization.grouping import from_codes
from utilities.quantization.portion import Portion

PART = re.compile(r"_(blocks|scales)$")


class Mxfp4Tensors(Tensors):
    method = "MXFP4"

    @cached_property
    def names(self) -> Set[str]:
        return {PART.sub("", name) for name in self.checkpoint.tensor_names}

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        return MXFP4 if len(shape) == 3 and self._is_stored(f"{name}_blocks", is_table) else None

    def read_quantized(self, name: str, shape: Shape, portion: Portion) -> Weight | None:
        if f"{name}_blocks" not in self.checkpoint.tensor_names:
            return None
        *outputs, inputs = shape
        blocks, left_over = divmod(inputs, MXFP4.block_size)
        if left_over:
            raise LoadError(f"{name} has {inputs} inputs by config.json, and MXFP4 needs whole blocks of 32")
        codes = self._read_part(f"{name}_blocks", (*outputs, blocks, MXFP4.block_size // 2), (torch.uint8,))
        exponents = self._read_part(f"{name}_scales", (*outputs, blocks), (torch.uint8,))
        scales = from_e8m0(exponents).div_(2).half()  # a level is twice its value
        return from_codes(codes.flatten(-2), scales, MXFP4, self.converter.repack, portion)
