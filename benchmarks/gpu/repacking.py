"""Check that a quantized checkpoint is repacked on the GPU as it is on the CPU. Random weights never go that way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.gpu.device import DEVICE, synchronize
from benchmarks.gpu.probes import verdict
from benchmarks.gpu.results import Line
from benchmarks.gpu.sizes import Sizes
from utilities.quantization.converter import IN_TORCH, Converter
from utilities.quantization.formats import QuantizedTensor
from utilities.quantization.ggml import BLOCK_TYPES
from utilities.quantization.grouping import PackedLevels, from_groups

GROUP_SIZE = 64


def check_repacking(sizes: Sizes) -> Iterator[Line]:
    """The error is the number of tensors that differ. The times are rough, since other workers share the GPU."""
    torch.manual_seed(0)
    for name, read in _readers(outputs=sizes.width(1024), inputs=256 if sizes.is_tiny else 4096):
        expected, actual = read(IN_TORCH), read(Converter(DEVICE))
        differing = sum(
            not torch.equal(tensor.nan_to_num(), actual.tensors[key].cpu().nan_to_num())
            for key, tensor in expected.tensors.items()
        )
        synchronize()
        started = time.perf_counter()
        read(Converter(DEVICE))
        synchronize()
        rate = len(expected) * expected.inputs / (time.perf_counter() - started)
        yield {"compared": name, "weights_per_s": rate, **verdict(differing, 0)}


def _readers(outputs: int, inputs: int) -> Iterator[tuple[str, Callable[[Converter], QuantizedTensor]]]:
    """Yield the conversion of a matrix of random bytes, for each way of storing one."""

    def random_bytes(*shape: int) -> torch.Tensor:
        return torch.randint(256, shape, dtype=torch.uint8)

    def from_words(levels: PackedLevels, order: torch.Tensor, converter: Converter) -> QuantizedTensor:
        zeros = torch.full(scales.shape, levels.middle)
        return from_groups(levels, levels.bits, scales, zeros, order // GROUP_SIZE, converter.repack)

    scales, in_order = torch.rand(outputs, inputs // GROUP_SIZE), torch.arange(inputs)
    awq = PackedLevels(random_bytes(inputs, outputs // 2).view(torch.int32), 4, inputs, is_awq=True)
    yield "AWQ", partial(from_words, awq, in_order)
    for bits in (4, 3, 8):
        words = random_bytes(inputs * bits // 32, 4 * outputs).view(torch.int32).T
        yield f"GPTQ in {bits} bits", partial(from_words, PackedLevels(words, bits, inputs), in_order)
        if bits == 4:
            yield "desc_act", partial(from_words, PackedLevels(words, bits, inputs), torch.randperm(inputs))
    for name, block in BLOCK_TYPES.items():
        row_bytes = inputs // (block.format.block_size * block.our_blocks) * sum(block.field_bytes)
        yield name, partial(Converter.read_blocks, rows=random_bytes(outputs, row_bytes), type_name=name)
