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
from utilities.kernels.interface import LowRank, Projection


@dataclass(frozen=True)
class PackedMatrix:
    panels: Tensor  # [panels, inputs, PANEL_WIDTH]
    bias: Tensor | None  # fp32 [panels, 1, PANEL_WIDTH]
    outputs: int
    gated: bool

    def native(self) -> abi.Matrix:
        """Valid while this object lives."""
        count, depth, _ = self.panels.shape
        bias = None if self.bias is None else self.bias.data_ptr()
        return abi.Matrix(self.panels.data_ptr(), bias, count, depth, abi.ELEMENTS.index(self.panels.dtype), self.gated)


class PackedAdapter:
    def __init__(self, sites: Sequence[LowRank | None], dtype: torch.dtype) -> None:
        arena = Arena(region_bytes=HUGE_PAGE)  # its own, so that it is freed with the adapter
        self._matrices = [
            site and (pack(site.down, None, dtype, arena), pack(site.up, site.gate, dtype, arena)) for site in sites
        ]
        self._table = (abi.LowRank * len(sites))(
            *(abi.LowRank(*(each.native() for each in pair or ())) for pair in self._matrices)
        )
        self.address = ctypes.addressof(self._table)


def pack(projection: Projection, gate: Projection | None, dtype: torch.dtype, arena: Arena) -> PackedMatrix:
    """A gate shares each panel with the outputs that it gates, so that one pass yields their product."""
    parts = [projection] if gate is None else [gate, projection]
    outputs, inputs = projection.weight.shape
    width = PANEL_WIDTH // len(parts)
    count = math.ceil(outputs / width)
    panels = arena.zeros((count, inputs, PANEL_WIDTH), dtype)
    bias = None if projection.bias is None else arena.zeros((count, 1, PANEL_WIDTH), torch.float32)
    for index, part in enumerate(parts):
        columns = slice(index * width, (index + 1) * width)
        _fill(panels[..., columns], part.weight)
        if bias is not None and part.bias is not None:
            _fill(bias[..., columns], part.bias[:, None])
    return PackedMatrix(panels, bias, outputs, gated=gate is not None)


def _fill(panels: Tensor, rows: Tensor) -> None:
    """Copy [outputs, depth] into [panels, depth, width] with no temporary. The last panel may stay partly zero."""
    width = panels.shape[-1]
    whole, left_over = divmod(len(rows), width)
    panels[:whole] = rows[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
    if left_over:
        panels[whole, :, :left_over] = rows[whole * width :].T
