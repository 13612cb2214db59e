"""Hand a weight matrix to the kernel that csrc/matmul/table.h chooses, which lays it out in panels of 32 outputs."""

from __future__ import annotations

import ctypes
import math
import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from utilities.errors import LoadError
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.abi import PANEL_WIDTH
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.memory import HUGE_PAGE, Arena, return_freed_memory
from utilities.kernels.interface import ExpertWeights, LoraWeights
from utilities.quantization.formats import Projection, QuantizedTensor, Weight

PANELS_PER_CALL = 32  # their weights may be copied on the way, and a copy of a whole matrix would raise a load's peak
# A matrix first gets room for one exception (csrc/matmul/twelve_bits.h) in this many weights. Most have far fewer.
WEIGHTS_PER_EXCEPTION = 64
# The fastest type in which products are about as exact as fp16, whatever type a checkpoint has. In int16
# (csrc/matmul/int16.h), x86 multiplies up to twice as fast as in fp32. Arm would gain nothing.
FINE_DTYPE = torch.int16 if platform.machine() == "x86_64" else torch.float16


@dataclass(frozen=True)
class PackedMatrix:
    """A matrix in panels. `native` describes it to the kernels, and is valid while this object lives."""

    native: abi.Matrix
    inputs: int
    outputs: int
    tensors: dict[str, Tensor]  # what `native` points at

    @property
    def rounded_width(self) -> int:
        """How many floats hold a row of inputs once the kernel has rounded it, or 0 if it does not."""
        return int(self.native.rounded_width)


Packer = Callable[..., PackedMatrix]  # `pack`, with its dtype, arena and library given


class PackedExperts:
    """A mixture of experts in panels. `up_table` and `down_table` describe each expert's matrices to the kernels."""

    def __init__(self, router: Projection, experts: Iterable[ExpertWeights], packer: Packer) -> None:
        self.router = packer(router, None, exact_inputs=True)  # rounding them would change which experts are chosen
        self.up: list[PackedMatrix] = []
        self.down: list[PackedMatrix] = []
        for expert in experts:
            self.up.append(packer(expert.up, expert.gate))
            self.down.append(packer(expert.down, None))
        self.up_table = (abi.Matrix * len(self.up))(*(matrix.native for matrix in self.up))
        self.down_table = (abi.Matrix * len(self.down))(*(matrix.native for matrix in self.down))
        return_freed_memory()  # the copies of so many matrices leave holes of a twentieth of their size


class PackedAdapter:
    """A LoRA adapter in panels. `address` points at its table, which has one `LoraWeights` for each slot."""

    def __init__(self, lora_slots: Sequence[LoraWeights | None], dtype: torch.dtype, library: Library) -> None:
        arena = Arena(region_bytes=HUGE_PAGE)  # its own, so that the memory is freed with the adapter
        packer = partial(pack, dtype=dtype, arena=arena, library=library, is_adapter=True)
        self._matrices: list[PackedMatrix] = []  # keeps alive what the table points at
        self._table = (abi.LoraWeights * len(lora_slots))()
        for slot, lora in enumerate(lora_slots):
            if lora:
                down, up = packer(lora.down, None), packer(lora.up, lora.gate)
                self._matrices += [down, up]
                self._table[slot] = abi.LoraWeights(down.native, up.native)
        self.address = ctypes.addressof(self._table)


def pack(
    projection: Projection,
    gate: Projection | None,
    dtype: torch.dtype,
    arena: Arena,
    library: Library,
    is_adapter: bool = False,
    exact_inputs: bool = False,
) -> PackedMatrix:
    """Copy a linear layer into panels in the arena.

    A gate shares each panel with the outputs that it gates, so that one pass over the panel yields their product.
    """
    if dtype == torch.int16 and (is_adapter or exact_inputs):  # its kernel rounds the inputs
        dtype = torch.float32
    parts = [projection] if gate is None else [gate, projection]
    weight = projection.weight
    outputs, inputs = weight.shape
    width = PANEL_WIDTH // len(parts)
    matrix = abi.Matrix(panels=math.ceil(outputs / width), depth=inputs, gated=gate is not None)
    matrix.format = _describe_format(weight, dtype, is_adapter, exact_inputs)
    tensors = {}
    if isinstance(weight, QuantizedTensor):
        matrix.depth = weight.depth
        of_inputs = {"input_order": weight.input_order, "input_scales": weight.input_scales}
        tensors = {name: tensor for name, tensor in of_inputs.items() if tensor is not None}
    library.choose_kernel(matrix)
    if not matrix.kernel:
        raise LoadError(f"No C++ kernel takes {getattr(weight, 'format', dtype)}. Set option.attention_backend=torch")

    tensors["data"] = arena.zeros((matrix.panels, matrix.panel_bytes), torch.uint8)
    if projection.bias is not None:
        biases = [torch.zeros(outputs) if part.bias is None else part.bias for part in parts]
        tensors["bias"] = torch.cat([_in_panels(bias, width) for bias in biases], dim=1).float()
    for name, tensor in tensors.items():
        setattr(matrix, name, tensor.data_ptr())

    def fill(room: int) -> Tensor:
        exceptions = torch.empty(room, dtype=torch.int32)
        matrix.exceptions = abi.Exceptions(exceptions.data_ptr(), room, count=0)
        for first in range(0, matrix.panels, PANELS_PER_CALL):
            rows = slice(first * width, (first + PANELS_PER_CALL) * width)
            _fill_panels(library, matrix, first, [_tensors_of(part.weight[rows], dtype) for part in parts])
        return exceptions

    exceptions = fill(len(parts) * outputs * inputs // WEIGHTS_PER_EXCEPTION)
    if matrix.exceptions.count > len(exceptions):
        exceptions = fill(matrix.exceptions.count)
    if count := matrix.exceptions.count:
        tensors["exceptions"] = exceptions[:count].clone()
    matrix.exceptions = abi.Exceptions(tensors["exceptions"].data_ptr(), count, count) if count else abi.Exceptions()
    return PackedMatrix(matrix, inputs, outputs, tensors)


def float_weight_bytes(dtype: torch.dtype, library: Library) -> float:
    """Return the memory that each weight of a large matrix takes once it is packed, if it is not quantized."""
    matrix = abi.Matrix(depth=1 << 16, format=abi.Format(abi.element_number(dtype), min_input_bits=16))
    library.choose_kernel(matrix)
    return round(int(matrix.panel_bytes) / (PANEL_WIDTH * int(matrix.depth)), 2)


def _describe_format(weight: Weight, dtype: torch.dtype, is_adapter: bool, exact_inputs: bool) -> abi.Format:
    if not isinstance(weight, QuantizedTensor):
        return abi.Format(abi.element_number(dtype), is_adapter, min_input_bits=32 if exact_inputs else 16)
    format = weight.format
    return abi.Format(
        abi.element_number(weight.levels.dtype),
        is_adapter,
        min_input_bits=16 if format.has_wide_inputs else 8,
        bits=format.bits,
        group_depth=format.group_size,
        block_depth=format.block_size,
        zero=format.zero,
        codebook=abi.CODEBOOK_NAMES.index(format.codebook or "none"),
        **{f"has_{name}": name in weight.tensors for name in ("zeros", "mins", "group_scales", "group_mins")},
    )


def _tensors_of(weight: Weight, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the tensors that have a row for each output, by their names in `abi.Weights`."""
    if not isinstance(weight, QuantizedTensor):
        return {"values": weight.to(torch.float32 if dtype == torch.int16 else dtype)}
    return {"values" if name == "levels" else name: tensor for name, tensor in weight.tensors.items()}


def _fill_panels(library: Library, matrix: abi.Matrix, first_panel: int, parts: Sequence[dict[str, Tensor]]) -> None:
    width = PANEL_WIDTH // len(parts)
    *gate, tensors = ({name: _in_panels(tensor, width) for name, tensor in part.items()} for part in parts)
    rows = {
        name: abi.WeightRows(tensor.data_ptr(), tensor[0, 0].nbytes, gate[0][name].data_ptr() if gate else None)
        for name, tensor in tensors.items()
    }
    library.pack_panels(matrix, abi.Weights(**rows), first_panel, len(tensors["values"]), torch.get_num_threads())


def _in_panels(tensor: Tensor, width: int) -> Tensor:
    """Return [outputs, ...] as a contiguous [panels, width, ...]. Zeros fill the last panel."""
    if missing := -len(tensor) % width:
        tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return torch.unflatten(tensor, 0, (-1, width)).contiguous()
