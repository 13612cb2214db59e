"""Random matrices in every form that the kernels take."""

from dataclasses import replace

import torch

from utilities.checkpoint.gguf.tensors import undo_changes
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.build import INSTRUCTION_SETS
from utilities.quantization.formats import FP8, INT8, MXFP8, W8A8
from utilities.quantization.ggml import BLOCK_TYPES, read_blocks
from utilities.quantization.grouping import format_for, from_groups, select_inputs
from utilities.quantization.rounding import quantize

ROUNDED = {"int8": INT8, "int4": format_for(4, 64), "int5": format_for(5, 32), "int6": format_for(6, 128)}
KINDS = [*ROUNDED, *BLOCK_TYPES, "desc_act", "scaled inputs"]
IN_FP8 = {"FP8": FP8, "MXFP8": MXFP8}
GPU_KINDS = [*KINDS, *IN_FP8]
BF16_BUILDS = ("AVX512-BF16", "AMX", "NEON-BF16")  # they round a bf16 matrix's inputs to bf16


def random_weight(kind, outputs, inputs, device):
    """Return a matrix whose outputs have a variance near 1. Those of one kind and width can run together."""
    shared = torch.Generator().manual_seed(inputs)
    if format := (ROUNDED | IN_FP8).get(kind):
        weight = quantize(torch.randn(outputs, inputs), format, torch.device("cpu"))
    elif kind in BLOCK_TYPES:
        weight = random_blocks(BLOCK_TYPES[kind], outputs, inputs)
    elif kind == "Q5_K in halves":  # as Qwen3.5's reordered inputs leave it
        weight = random_blocks(BLOCK_TYPES["Q5_K"], outputs, inputs)
        weight = undo_changes(weight, {"type": "Q5_K", "columns": [[128, weight.depth], [0, 128]]})
    elif kind == "desc_act":
        group_of_input, groups = torch.randperm(inputs, generator=shared) // 32, (inputs + 31) // 32
        levels, zeros = torch.randint(16, [outputs, inputs]), torch.randint(6, 10, [outputs, groups])
        weight = from_groups(levels, 4, torch.rand(outputs, groups) + 0.5, zeros, group_of_input)
    else:
        powers_of_two = 2.0 ** torch.randint(-1, 2, [inputs], generator=shared)
        weight = replace(random_weight("int4", outputs, inputs, "cpu"), input_scales=powers_of_two)
    factor = inputs**-0.5 / weight.dequantize().square().mean().sqrt().clamp(min=1e-3)
    mins = None if weight.mins is None else weight.mins * factor
    return replace(weight, scales=weight.scales * factor, mins=mins).copy_to(device)


def random_blocks(block_type, outputs, inputs):
    """Any bytes make a valid block, but for its fp16 numbers, which could be NaN."""
    blocks = -(-inputs // (block_type.format.block_size * block_type.our_blocks))
    data = torch.randint(256, [outputs, blocks * sum(block_type.field_bytes)], dtype=torch.uint8)
    weight = read_blocks(data, block_type)
    scales = (torch.rand(weight.scales.shape) + 0.5).half()
    weight = replace(weight, scales=scales, mins=None if weight.mins is None else scales * 6)
    return select_inputs(weight, slice(0, inputs))


def has_dot_product(backend):
    return isinstance(backend, CpuBackend) and INSTRUCTION_SETS[backend._library.instruction_set].cpuinfo_flags


def exactly_roundable(rows, weight, backend):
    """Return inputs near these that lose nothing when the C++ kernels round them for this matrix."""
    if weight.format == INT8 or (
        weight.format == W8A8 and not has_dot_product(backend)
    ):  # a row's peak becomes 32767 = 217 * 151
        peak, peak_inputs = 217, torch.randint(weight.inputs, [1])
    else:  # a group's peak becomes 127
        order = torch.arange(weight.depth) if weight.input_order is None else weight.input_order.cpu()
        peak, peak_inputs = 127, order[::16][(order[::16] >= 0) & (order[::16] < weight.inputs)]
    rows = (rows * 64).round().clamp(-peak, peak)
    rows[:, peak_inputs] = -peak
    return rows / 64 / (1 if weight.input_scales is None else weight.input_scales.cpu())
