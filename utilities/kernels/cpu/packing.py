"""Lay a weight matrix out as the panels that the kernels stream through. A panel holds 32 outputs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from einops import rearrange
from torch import Tensor

from utilities.kernels.cpu import abi
from utilities.kernels.cpu.abi import GROUP_DEPTH, PANEL_WIDTH
from utilities.kernels.cpu.memory import HUGE_PAGE, Arena
from utilities.kernels.interface import ExpertWeights, LoraWeights
from utilities.quantization.formats import Projection, QuantizedTensor

PAIRS_PER_GROUP = GROUP_DEPTH // 2


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix in panels. csrc/abi.h gives their layout in each format."""

    panels: Tensor
    bias: Tensor | None  # fp32 [panels, 1, PANEL_WIDTH]
    inputs: int
    outputs: int
    gated: bool
    depth: int  # the inputs, and any padding
    layout: abi.BlockLayout = field(default_factory=abi.BlockLayout)
    input_order: Tensor | None = None
    input_scales: Tensor | None = None

    @property
    def rounded_width(self) -> int:
        """How many floats hold a row of inputs once it is rounded for this matrix, or 0 if it is not quantized."""
        if self.panels.dtype == abi.ELEMENTS["int8"]:
            return self.depth // 2 + 1  # int16, and then one scale
        if self.panels.dtype == abi.ELEMENTS["packed"]:
            groups = self.depth // int(self.layout.group_depth)
            return self.depth // 4 + 2 * groups  # int8, and each group's scale and sum
        return 0

    def native(self) -> abi.Matrix:
        """Describe the matrix to the kernels. The result is valid while this object lives."""
        return abi.Matrix(
            data=self.panels.data_ptr(),
            bias=_address(self.bias),
            input_order=_address(self.input_order),
            input_scales=_address(self.input_scales),
            panels=len(self.panels),
            depth=self.depth,
            element=abi.element_number(self.panels.dtype),
            layout=self.layout,
            gated=self.gated,
        )


Packer = Callable[[Projection, Projection | None], PackedMatrix]  # `pack`, with its other arguments given


class PackedExperts:
    """A mixture of experts in panels. `up_table` and `down_table` describe each expert's matrices to the kernels."""

    def __init__(self, router: Projection, experts: Iterable[ExpertWeights], packer: Packer) -> None:
        self.router = packer(router, None)
        self.up: list[PackedMatrix] = []
        self.down: list[PackedMatrix] = []
        for expert in experts:
            self.up.append(packer(expert.up, expert.gate))
            self.down.append(packer(expert.down, None))
        self.up_table = (abi.Matrix * len(self.up))(*(matrix.native() for matrix in self.up))
        self.down_table = (abi.Matrix * len(self.down))(*(matrix.native() for matrix in self.down))


class PackedAdapter:
    """A LoRA adapter in panels. `address` points at its table, which has one `LoraWeights` for each slot."""

    def __init__(self, lora_slots: Sequence[LoraWeights | None], dtype: torch.dtype) -> None:
        arena = Arena(region_bytes=HUGE_PAGE)  # its own, so that the memory is freed with the adapter
        self._matrices: list[PackedMatrix] = []  # keeps alive what the table points at
        self._table = (abi.LoraWeights * len(lora_slots))()
        for slot, lora in enumerate(lora_slots):
            if lora:
                down, up = pack(lora.down, None, dtype, arena), pack(lora.up, lora.gate, dtype, arena)
                self._matrices += [down, up]
                self._table[slot] = abi.LoraWeights(down.native(), up.native())
        self.address = ctypes.addressof(self._table)


def pack(
    projection: Projection, gate: Projection | None, dtype: torch.dtype, arena: Arena, has_dot_product: bool = False
) -> PackedMatrix:
    """Copy a linear layer into panels in the arena.

    A gate shares each panel with the outputs that it gates, so that one pass over the panel yields their product.
    With a dot-product instruction, `W8A8` takes the same layout and kernel as fewer bits do.
    """
    parts = [projection] if gate is None else [gate, projection]
    weight = projection.weight
    outputs, inputs = weight.shape
    width = PANEL_WIDTH // len(parts)
    count = math.ceil(outputs / width)
    layout = abi.BlockLayout()
    if not isinstance(weight, QuantizedTensor):
        panels = arena.zeros((count, inputs, PANEL_WIDTH), dtype)
    elif weight.format.bits == 8 and (weight.format.has_wide_inputs or not has_dot_product):
        panels = arena.zeros((count, weight.blocks, PAIRS_PER_GROUP + 1, PANEL_WIDTH, 2), abi.ELEMENTS["int8"])
    else:
        layout = _block_layout(weight)
        panels = arena.zeros((count, weight.blocks, layout.bytes), abi.ELEMENTS["packed"])
    bias = None if projection.bias is None else arena.zeros((count, 1, PANEL_WIDTH), torch.float32)
    for index, part in enumerate(parts):
        columns = slice(index * width, (index + 1) * width)
        if not isinstance(part.weight, QuantizedTensor):
            _transpose_into(panels[..., columns], part.weight)
        elif panels.dtype == abi.ELEMENTS["int8"]:
            _fill_int8(panels, columns, part.weight)
        else:
            _fill_blocks(panels, columns, part.weight)
        if bias is not None and part.bias is not None:
            _transpose_into(bias[..., columns], part.bias[:, None])
    matrix = PackedMatrix(panels, bias, inputs, outputs, gated=gate is not None, depth=inputs)
    if isinstance(weight, QuantizedTensor):
        matrix = replace(matrix, depth=weight.depth, layout=layout)
        return replace(matrix, input_order=weight.input_order, input_scales=weight.input_scales)
    return matrix


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _fill_int8(panels: Tensor, columns: slice, weight: QuantizedTensor) -> None:
    """Write each group's pairs of weights, and then its scale. Both are 16 bits wide, so both move as int16."""
    words = panels.view(torch.int16)[..., columns, 0]
    _transpose_into(words[:, :, :PAIRS_PER_GROUP], weight.levels.view(torch.int16).unflatten(1, (-1, PAIRS_PER_GROUP)))
    _transpose_into(words[:, :, PAIRS_PER_GROUP], weight.scales.view(torch.int16))


def _block_layout(weight: QuantizedTensor) -> abi.BlockLayout:
    """Place a block's share of each of the weight's tensors one after another."""
    offsets, size = {}, 0
    for name, tensor in weight.tensors.items():
        offsets[name] = size
        size += tensor[0].nbytes // weight.blocks * PANEL_WIDTH
    del offsets["scales"]  # they come first
    format = weight.format
    sizes = {"bytes": size, "bits": format.bits, "group_depth": format.group_size, "block_depth": format.block_size}
    return abi.BlockLayout(**offsets, **sizes, zero=format.zero)


def _fill_blocks(panels: Tensor, columns: slice, weight: QuantizedTensor) -> None:
    layout = _block_layout(weight)
    for name, tensor in weight.tensors.items():
        by_block = tensor.unflatten(1, (weight.blocks, -1))
        start = getattr(layout, name, 0)
        values = panels[..., start : start + by_block[0, 0].nbytes * PANEL_WIDTH].view(tensor.dtype)
        _transpose_into(values.unflatten(-1, (-1, PANEL_WIDTH))[..., columns], by_block)


def _transpose_into(panels: Tensor, rows: Tensor) -> None:
    """Copy [outputs, ...] into [panels, ..., width] with no temporary. The last panel may stay partly zero."""
    width = panels.shape[-1]
    full, left_over = divmod(len(rows), width)
    if full:
        panels[:full] = rearrange(rows[: full * width], "(panel column) ... -> panel ... column", column=width)
    if left_over:
        panels[full, ..., :left_over] = rearrange(rows[full * width :], "column ... -> ... column")
