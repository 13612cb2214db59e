"""Lay a weight matrix out as the panels that the kernels stream through."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from utilities.kernels.cpu import abi
from utilities.kernels.cpu.abi import PANEL_WIDTH
from utilities.kernels.cpu.memory import HUGE_PAGE, Arena
from utilities.kernels.interface import LoraWeights
from utilities.quantization.formats import GROUP_SIZE, Projection
from utilities.quantization.int8 import in_groups

PAIRS = GROUP_SIZE // 2


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor  # [panels, inputs, PANEL_WIDTH], or in int8 [panels, groups, PAIRS then the scales, PANEL_WIDTH, 2]
    bias: Tensor | None  # fp32 [panels, 1, PANEL_WIDTH]
    inputs: int
    outputs: int
    gated: bool

    def native(self) -> abi.Matrix:
        """Valid while this object lives."""
        count, element = len(self.panels), abi.ELEMENTS.index(self.panels.dtype)
        bias = None if self.bias is None else self.bias.data_ptr()
        return abi.Matrix(self.panels.data_ptr(), bias, count, self.inputs, element, self.gated)


class PackedAdapter:
    def __init__(self, lora_slots: Sequence[LoraWeights | None], dtype: torch.dtype) -> None:
        arena = Arena(region_bytes=HUGE_PAGE)  # its own, so that it is freed with the adapter
        self._matrices = [
            lora_slot and (pack(lora_slot.down, None, dtype, arena), pack(lora_slot.up, lora_slot.gate, dtype, arena))
            for lora_slot in lora_slots
        ]
        self._table = (abi.LoraWeights * len(lora_slots))(
            *(abi.LoraWeights(*(each.native() for each in pair or ())) for pair in self._matrices)
        )
        self.address = ctypes.addressof(self._table)


def pack(projection: Projection, gate: Projection | None, dtype: torch.dtype, arena: Arena) -> PackedMatrix:
    """A gate shares each panel with the outputs that it gates, so that one pass yields their product."""
    parts = [projection] if gate is None else [gate, projection]
    outputs, inputs = projection.weight.shape
    width = PANEL_WIDTH // len(parts)
    count = math.ceil(outputs / width)
    if projection.scales is None:
        panels = arena.zeros((count, inputs, PANEL_WIDTH), dtype)
    else:
        panels = arena.zeros((count, projection.scales.shape[1], PAIRS + 1, PANEL_WIDTH, 2), torch.int8)
    bias = None if projection.bias is None else arena.zeros((count, 1, PANEL_WIDTH), torch.float32)
    for index, part in enumerate(parts):
        columns = slice(index * width, (index + 1) * width)
        if part.scales is None:
            _fill(panels[..., columns], part.weight)
        else:  # a pair of weights is as wide as a scale, so both move as int16
            words = panels.view(torch.int16)[..., columns, 0]
            _fill(words[:, :, :PAIRS], in_groups(part.weight).view(torch.int16))
            _fill(words[:, :, PAIRS], part.scales.view(torch.int16))
        if bias is not None and part.bias is not None:
            _fill(bias[..., columns], part.bias[:, None])
    return PackedMatrix(panels, bias, inputs, outputs, gated=gate is not None)


def _fill(panels: Tensor, rows: Tensor) -> None:
    """Copy [outputs, ...] into [panels, ..., width] with no temporary. The last panel may stay partly zero."""
    width = panels.shape[-1]
    whole, left_over = divmod(len(rows), width)
    panels[:whole] = rows[: whole * width].unflatten(0, (whole, width)).movedim(1, -1)
    if left_over:
        panels[whole, ..., :left_over] = rows[whole * width :].movedim(0, -1)
