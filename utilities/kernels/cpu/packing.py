"""Lay a weight matrix out as the panels that the kernels stream through. A panel holds 32 outputs."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from utilities.kernels.cpu import abi
from utilities.kernels.cpu.abi import GROUP_DEPTH, PANEL_WIDTH
from utilities.kernels.cpu.memory import HUGE_PAGE, Arena
from utilities.kernels.interface import ExpertWeights, LoraWeights
from utilities.quantization.formats import Projection, WeightFormat
from utilities.quantization.int8 import Int8Format, split_into_groups

PAIRS_PER_GROUP = GROUP_DEPTH // 2


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix in panels. csrc/abi.h gives their layout in each format."""

    panels: Tensor
    bias: Tensor | None  # fp32 [panels, 1, PANEL_WIDTH]
    format: WeightFormat | None
    inputs: int
    outputs: int
    gated: bool

    def native(self) -> abi.Matrix:
        """Describe the matrix to the kernels. The result is valid while this object lives."""
        return abi.Matrix(
            data=self.panels.data_ptr(),
            bias=None if self.bias is None else self.bias.data_ptr(),
            panels=len(self.panels),
            depth=self.inputs,
            element=abi.element_number(self.panels.dtype),
            gated=self.gated,
        )


class PackedExperts:
    """A mixture of experts in panels. `up_table` and `down_table` describe each expert's matrices to the kernels."""

    def __init__(self, router: Projection, experts: Iterable[ExpertWeights], dtype: torch.dtype, arena: Arena) -> None:
        self.router = pack(router, None, dtype, arena)
        self.up: list[PackedMatrix] = []
        self.down: list[PackedMatrix] = []
        for expert in experts:
            self.up.append(pack(expert.up, expert.gate, dtype, arena))
            self.down.append(pack(expert.down, None, dtype, arena))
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


def pack(projection: Projection, gate: Projection | None, dtype: torch.dtype, arena: Arena) -> PackedMatrix:
    """Copy a linear layer into panels in the arena.

    A gate shares each panel with the outputs that it gates, so that one pass over the panel yields their product.
    """
    parts = [projection] if gate is None else [gate, projection]
    outputs, inputs = projection.weight.shape
    width = PANEL_WIDTH // len(parts)
    count = math.ceil(outputs / width)
    if projection.format is None:
        panels = arena.zeros((count, inputs, PANEL_WIDTH), dtype)
        fill = _fill_floats
    elif projection.format == Int8Format(GROUP_DEPTH):
        groups = math.ceil(inputs / GROUP_DEPTH)
        panels = arena.zeros((count, groups, PAIRS_PER_GROUP + 1, PANEL_WIDTH, 2), torch.int8)
        fill = _fill_int8
    else:
        raise NotImplementedError(f"The C++ back end has no kernel for {projection.format}")
    bias = None if projection.bias is None else arena.zeros((count, 1, PANEL_WIDTH), torch.float32)
    for index, part in enumerate(parts):
        columns = slice(index * width, (index + 1) * width)
        fill(panels, columns, part)
        if bias is not None and part.bias is not None:
            _transpose_into(bias[..., columns], part.bias[:, None])
    return PackedMatrix(panels, bias, projection.format, inputs, outputs, gated=gate is not None)


def _fill_floats(panels: Tensor, columns: slice, projection: Projection) -> None:
    _transpose_into(panels[..., columns], projection.weight)


def _fill_int8(panels: Tensor, columns: slice, projection: Projection) -> None:
    """Write each group's pairs of weights, and then its scale. Both are 16 bits wide, so both move as int16."""
    assert projection.scales is not None
    words = panels.view(torch.int16)[..., columns, 0]
    _transpose_into(words[:, :, :PAIRS_PER_GROUP], split_into_groups(projection.weight, GROUP_DEPTH).view(torch.int16))
    _transpose_into(words[:, :, PAIRS_PER_GROUP], projection.scales.view(torch.int16))


def _transpose_into(panels: Tensor, rows: Tensor) -> None:
    """Copy [outputs, ...] into [panels, ..., width] with no temporary. The last panel may stay partly zero."""
    width = panels.shape[-1]
    full, left_over = divmod(len(rows), width)
    if full:
        panels[:full] = rearrange(rows[: full * width], "(panel column) ... -> panel ... column", column=width)
    if left_over:
        panels[full, ..., :left_over] = rearrange(rows[full * width :], "column ... -> ... column")
