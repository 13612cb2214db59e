"""Quantized weights, in one form that holds GGUF's, GPTQ's, AWQ's, compressed-tensors' and our own, level for level.

Each weight is a small integer, its level. One output's inputs are cut into blocks, and a block into groups:

    scale = scales[block] * group_scales[group]
    weight = (level - zeros[block]) * scale         or, with mins,
    weight = level * scale - mins[block] * group_mins[group]

Every tensor but `scales` is optional. Only GGUF's K quants have the two that go by group. A format with a codebook
holds 4-bit codes, each of which stands for one of that table's 16 levels, or else it holds FP8.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

MAX_BLOCK_SIZE = 256  # every block size divides it
NIBBLES = 0x0F0F0F0F
BYTE_ONES = 0x01010101
BYTE_TYPES = (torch.int8, torch.uint8)
FP8_GAIN = 256  # a checkpoint's scales are multiplied by this, which lifts them into the normal range of fp16
CODEBOOKS = {
    "fp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),  # twice the value of each E2M1 float
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


@dataclass(frozen=True)
class WeightFormat:
    """How a matrix is quantized. The kernels take 4, 5 and 8 bits in groups of 32, and 4 and 6 in groups of 16."""

    bits: int
    block_size: int
    group_size: int = 32
    zero: int = 0  # the level that stands for zero, where there are neither zeros nor mins
    has_zeros: bool = False
    has_mins: bool = False
    has_group_scales: bool = False  # and group mins, if it has mins
    has_wide_inputs: bool = False  # the C++ kernels round what it multiplies to int16, which is slower than to int8
    codebook: str | None = None  # one of `CODEBOOKS`, or `fp8`

    @property
    def is_fp8(self) -> bool:
        return self.codebook == "fp8"

    @property
    def bytes_per_weight(self) -> float:
        """The memory that one weight takes, its share of the scales included."""
        per_block = 2 + self.has_zeros + 2 * self.has_mins
        per_group = 1 + self.has_mins if self.has_group_scales else 0
        return self.bits / 8 + per_block / self.block_size + per_group / self.group_size


# Levels of 8 bits are signed. W8A8 is for checkpoints whose own kernels take int8 inputs, as those of GGUF's Q8_0 do.
INT8 = WeightFormat(bits=8, block_size=32, has_wide_inputs=True)
W8A8 = WeightFormat(bits=8, block_size=32)
MXFP4 = WeightFormat(bits=4, block_size=32, codebook="fp4")
NVFP4 = WeightFormat(bits=4, block_size=16, group_size=16, codebook="fp4")  # a scale is the product of its two
# Each byte is an E4M3 float, which is `FP8_GAIN` times its level. The C++ kernels do not take these.
FP8 = WeightFormat(bits=8, block_size=128, codebook="fp8")
MXFP8 = replace(FP8, block_size=32)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A quantized matrix, [outputs, inputs], or a stack of them. Indexing it selects outputs, as with a tensor."""

    format: WeightFormat
    inputs: int
    # The last dimension of each of these runs along the depth, which is the inputs padded to whole blocks.
    levels: Tensor  # int32 words, as `pack_levels` returns them
    scales: Tensor  # fp16
    zeros: Tensor | None = None  # int8
    mins: Tensor | None = None  # fp16
    group_scales: Tensor | None = None  # int8
    group_mins: Tensor | None = None  # int8
    # int32 [depth]: the input that each level multiplies, or -1 for none. It is None where they are in order.
    input_order: Tensor | None = None
    input_scales: Tensor | None = None  # fp32 [inputs]: what each input is multiplied by first, in some of AWQ's models

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.scales.shape[:-1], self.inputs)

    @property
    def device(self) -> torch.device:
        return self.scales.device

    @property
    def blocks(self) -> int:
        return self.scales.shape[-1]

    @property
    def depth(self) -> int:
        return self.blocks * self.format.block_size

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output, by name."""
        names = ("scales", "zeros", "mins", "group_scales", "group_mins", "levels")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def __len__(self) -> int:
        return len(self.scales)

    def __getitem__(self, index: Any) -> QuantizedTensor:
        return self.map(lambda tensor: tensor[index])

    def map(self, change: Callable[[Tensor], Tensor]) -> QuantizedTensor:
        """Return a copy with each of `tensors` changed."""
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self.tensors.items()}
        return replace(self, **changed)

    def scaled(self, factors: Tensor) -> QuantizedTensor:
        """Return the matrix times these factors, which broadcast against its shape and are alike for all its inputs."""
        mins = None if self.mins is None else (self.mins.float() * factors).half()
        return replace(self, scales=(self.scales.float() * factors).half(), mins=mins)

    def is_finite(self) -> bool:
        # E4M3's two NaNs are the largest signed byte and the largest unsigned one.
        if self.format.is_fp8 and any(self.levels.view(kind).amax() == torch.iinfo(kind).max for kind in BYTE_TYPES):
            return False
        numbers = (self.scales, self.mins, self.input_scales)
        return all(tensor is None or math.isfinite(tensor.sum(dtype=torch.float32)) for tensor in numbers)

    def scales_and_offsets(self) -> tuple[Tensor, Tensor]:
        """Return each group's two numbers in `weight = level * scale - offset`. fp32 holds both exactly."""

        def by_group(by_block: Tensor, factors: Tensor | None = None) -> Tensor:
            values = by_block.float().repeat_interleave(self.format.block_size // self.format.group_size, dim=-1)
            return values if factors is None else values * factors

        scales = by_group(self.scales, self.group_scales)
        if self.mins is not None:
            return scales, by_group(self.mins, self.group_mins)
        return scales, scales * (self.format.zero if self.zeros is None else by_group(self.zeros))

    def dequantize(self) -> Tensor:
        """Return the weights in fp32."""
        scales, offsets = self.scales_and_offsets()
        levels = unpack_levels(self.levels, self.format).unflatten(-1, (-1, self.format.group_size))
        if self.format.is_fp8:
            levels = levels.view(torch.float8_e4m3fn).float() / FP8_GAIN
        elif self.format.codebook:
            levels = levels.new_tensor(CODEBOOKS[self.format.codebook])[levels.int()]
        weights: Tensor = levels.float().mul_(scales[..., None]).sub_(offsets[..., None]).flatten(-2)
        weights = weights[..., self.input_positions()]
        return weights if self.input_scales is None else weights * self.input_scales

    def input_positions(self) -> slice | Tensor:
        """Return where each input is along the depth."""
        if self.input_order is None:
            return slice(self.inputs)
        return self.input_order.argsort()[self.depth - self.inputs :]  # the padding sorts first

    def moved_to(self, device: torch.device) -> QuantizedTensor:
        """Return the matrix with `tensors` on the device. The order of its inputs stays where it is worked out."""
        return self.map(lambda tensor: tensor.to(device))

    def copy_to(self, device: torch.device) -> QuantizedTensor:
        """Return a contiguous copy on the device."""
        copied: dict[str, Any] = {
            name: value.to(device, copy=True, memory_format=torch.contiguous_format)
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, **copied)


Weight: TypeAlias = Tensor | QuantizedTensor


def pack_levels(levels: Tensor, format: WeightFormat) -> Tensor:
    """Pack int8 levels, [..., depth], into int32 words, so that one mask takes out a quad: four neighbouring levels.

    A group's first words hold the low four bits: those of its first half in each byte's low nibble, and those of its
    second half in the high one. A last word holds any higher bits, with the first quad's lowest in each byte. Levels
    of 8 bits stay as they are.
    """
    quads = levels.contiguous().view(torch.int32)
    if format.bits == 8:
        return quads
    quads = quads.unflatten(-1, (-1, format.group_size // 4))
    first_half, second_half = (quads & NIBBLES).chunk(2, dim=-1)
    words: Tensor = first_half | second_half << 4
    if format.bits > 4:
        high = (quads >> 4 & _high_mask(format)) << _high_shifts(format, levels.device)
        words = torch.cat([words, high.sum(-1, keepdim=True, dtype=torch.int32)], dim=-1)
    return words.flatten(-2)


def unpack_levels(words: Tensor, format: WeightFormat) -> Tensor:
    """Undo `pack_levels`."""
    if format.bits == 8:
        return words.view(torch.int8)
    groups = words.unflatten(-1, (-1, format.group_size * format.bits // 32))
    nibbles = groups[..., : format.group_size // 8]
    quads: Tensor = torch.cat([nibbles, nibbles >> 4], dim=-1) & NIBBLES
    if format.bits > 4:
        quads |= (groups[..., -1:] >> _high_shifts(format, words.device) & _high_mask(format)) << 4
    return quads.flatten(-2).view(torch.int8)


def _high_mask(format: WeightFormat) -> int:
    return BYTE_ONES * ((1 << format.bits - 4) - 1)


def _high_shifts(format: WeightFormat, device: torch.device) -> Tensor:
    return torch.arange(0, 8, format.bits - 4, dtype=torch.int32, device=device)


def from_e8m0(exponents: Tensor) -> Tensor:
    """Return, in fp32, the powers of two that the MX formats' scales stand for. Each is a byte: an fp32's exponent."""
    return exponents.int().bitwise_left_shift_(23).view(torch.float32)


def are_alike(weights: Sequence[Weight]) -> bool:
    """Whether these matrices can be joined into one: all in floating point, or all quantized in one way."""
    quantized = [weight for weight in weights if isinstance(weight, QuantizedTensor)]
    if len(quantized) < len(weights):
        return not quantized

    def same(a: Tensor | None, b: Tensor | None) -> bool:
        return a is b or (a is not None and b is not None and torch.equal(a, b))

    first = quantized[0]
    return all(
        weight.format == first.format
        and same(weight.input_order, first.input_order)
        and same(weight.input_scales, first.input_scales)
        for weight in quantized
    )


def concatenate(weights: Sequence[Any]) -> Any:
    """Join matrices that `are_alike`, with their outputs in order."""
    first = weights[0]
    if not isinstance(first, QuantizedTensor):
        return torch.cat(list(weights))
    joined: dict[str, Any] = {name: torch.cat([weight.tensors[name] for weight in weights]) for name in first.tensors}
    return replace(first, **joined)


def to_dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Return the weights in floating point, whatever their format."""
    return (weight.dequantize() if isinstance(weight, QuantizedTensor) else weight).to(dtype)


@dataclass(frozen=True)
class Projection:
    """The weights of one linear layer, before a back end lays them out in its own way.

    Each matrix carries its own format, so one model can mix several.
    """

    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]

    @classmethod
    def stack(cls, parts: Sequence[Projection]) -> Projection:
        """Join layers that have the same inputs and format into one, with their outputs in order."""
        if len(parts) == 1:
            return parts[0]
        biases = [part.bias for part in parts if part.bias is not None]
        return cls(concatenate([part.weight for part in parts]), torch.cat(biases) if biases else None)

    def select_outputs(self, rows: slice | Tensor) -> Projection:
        """Return the layer that computes only these outputs, in this order."""
        return Projection(self.weight[rows], None if self.bias is None else self.bias[rows])
