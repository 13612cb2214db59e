"""Check Triton's matrix kernels on random matrices that have a model's own formats and sizes.

The kernels are specialised on those and on the number of rows, so this runs the very code that the model will.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from utilities.errors import UnavailableError
from utilities.kernels import tensor_ops
from utilities.kernels.gpu import product, routing
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.packing import PackedMatrix, pack
from utilities.kernels.gpu.unpacking import look_up_rows
from utilities.kernels.interface import Routing
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.modules import ExpertsParameter, MatrixParameter
from utilities.model.parameters import all_parameters
from utilities.model.spec import DecoderSpec
from utilities.quantization.formats import INT8, QuantizedTensor, Weight, WeightFormat, to_dense

ROW_COUNTS = (2, 24, 48, 1024)  # each gets other tiles. The interpreter compiles nothing, so it takes the first
MAX_OUTPUTS = 1 << 26  # in one product, which leaves out the last count for a head
CHUNK_WEIGHTS = 1 << 26  # are widened at a time for torch
ADVICE = "Check that torch and Triton were built for each other"


class Variant(NamedTuple):
    """A matrix, or a stack of experts' matrices, in all that a kernel is specialised on."""

    format: WeightFormat | None
    outputs: int
    inputs: int
    has_bias: bool = False
    experts: int = 0
    is_table: bool = False


def check_model_kernels(spec: DecoderSpec, gpu: GpuInfo, dtype: torch.dtype) -> None:
    """Raise `UnavailableError` if one of the model's products, or its choice of experts, would be wrong."""
    check_products(variants_of(spec), gpu, dtype)
    for rule in {block.routing for blocks in spec.blocks for block in blocks if isinstance(block, ExpertsBlock)}:
        _check_routing(rule, gpu.device)


def variants_of(spec: DecoderSpec) -> list[Variant]:
    """Return each kind of matrix that Triton multiplies by. cuBLAS takes the rest."""

    def describe(stack: Sequence[MatrixParameter], experts: int = 0) -> Variant:
        formats = {spec.format_of(module.weight) for matrix in stack for module in matrix.modules}
        format = formats.pop() if len(formats) == 1 else INT8  # as `make_alike` leaves them
        first, outputs = stack[0].parts[0], sum(module.outputs.size for module in stack[0].modules)
        assert first.inputs is not None
        return Variant(format, outputs, first.inputs.size, bool(first.bias), experts, first.is_table)

    variants = []
    for parameter in all_parameters(spec):
        if isinstance(parameter, ExpertsParameter):
            variants += [describe(stack, len(stack)) for stack in zip(*parameter.experts, strict=True)]
        elif isinstance(parameter, MatrixParameter) and (variant := describe([parameter])).format:
            variants.append(variant)
    return list(dict.fromkeys(variants))


def check_products(variants: Iterable[Variant], gpu: GpuInfo, dtype: torch.dtype) -> None:
    """Raise `UnavailableError` unless each row of each product is as close to torch's as `dtype` allows."""
    allowed = 2 * torch.finfo(dtype).eps + 1e-4
    for variant in variants:
        with torch.cuda.device(gpu.device.index if gpu.device.type == "cuda" else -1):  # where Triton launches
            error = _largest_error(variant, gpu, dtype)
        if not error <= allowed:  # so that NaN fails too
            weights = f"{variant.format.bits}-bit weights" if variant.format else "experts"
            raise UnavailableError(
                f"its product with {variant.outputs} x {variant.inputs} {weights} failed the self-check, with a "
                f"relative error of {error:.2g} where {allowed:.2g} is allowed. {ADVICE}"
            )


def _largest_error(variant: Variant, gpu: GpuInfo, dtype: torch.dtype) -> float:
    device, matrices, outputs = gpu.device, variant.experts or 1, variant.outputs
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=dtype)

    weight: Weight
    if variant.format:
        weight = _random_matrix(variant.format, matrices * outputs, variant.inputs, generator)
    else:
        weight = normal(matrices * outputs, variant.inputs)
    packed, bias = pack(weight, matrices), normal(matrices * outputs).div(16) if variant.has_bias else None
    counts = [rows for rows in ROW_COUNTS[: None if device.type == "cuda" else 1] if rows * outputs <= MAX_OUTPUTS]
    if variant.experts:  # their tiles go by the mean number of rows that each has
        counts[1:] = [min(rows, 128) * matrices * 2 // 3 for rows in counts[1:]]
    in_use = sorted({0, matrices // 2, matrices - 1})
    x = normal(max(counts), variant.inputs)
    chosen = torch.tensor(in_use, dtype=torch.int32, device=device).flip(0).repeat(len(x))[: len(x)]
    exact = x.new_empty(len(x), outputs, dtype=torch.float32)
    for matrix in in_use:
        own = slice(matrix * outputs, (matrix + 1) * outputs)
        exact[chosen == matrix] = _in_fp32(x[chosen == matrix], weight[own]) + (0 if bias is None else bias[own])

    # A product with few outputs can be nearly zero by chance, so no error is measured against less than the usual.
    sizes = exact.norm(dim=1)
    sizes = sizes.maximum(sizes.square().mean().sqrt())
    errors = []
    for rows in counts:
        grouping = routing.group_by_expert(chosen[:rows, None], matrices) if variant.experts else None
        actual = product.multiply(x[:rows], packed, bias, gpu, grouping)
        errors.append((actual - exact[:rows]).norm(dim=1) / sizes[:rows])
    if variant.is_table and isinstance(packed, PackedMatrix):
        ends = torch.tensor([outputs - 1, 0], dtype=torch.int32, device=device)
        stored = to_dense(weight[ends], torch.float32)
        errors.append((look_up_rows(ends, packed, dtype) - stored).norm(dim=1) / stored.norm(dim=1))
    return float(torch.cat(errors).max())


def _in_fp32(x: Tensor, weight: Weight) -> Tensor:
    step = max(CHUNK_WEIGHTS // x.shape[1], 1)
    chunks = (to_dense(weight[first : first + step], torch.float32) for first in range(0, len(weight), step))
    return torch.cat([x.float() @ chunk.T for chunk in chunks], dim=1)


def _random_matrix(format: WeightFormat, outputs: int, inputs: int, generator: torch.Generator) -> QuantizedTensor:
    """Return a matrix with every tensor that its format has. Rounding would give no mins and no group scales."""
    blocks = -(-inputs // format.block_size)
    groups = blocks * format.block_size // format.group_size

    def integers(low: int, high: int, width: int) -> Tensor:
        return torch.randint(
            low, high, (outputs, width), generator=generator, device=generator.device, dtype=torch.int8
        )

    levels = integers(-128, 128, blocks * format.block_size * format.bits // 8)
    if format.is_fp8:
        levels[levels & 127 == 127] = 0  # NaN
    return QuantizedTensor(
        format,
        inputs,
        levels.view(torch.int32),
        scales=integers(32, 128, blocks).half() / 2**14,
        zeros=integers(0, 1 << format.bits, blocks) if format.has_zeros else None,
        mins=integers(32, 128, blocks).half() / 2 ** (15 - format.bits) if format.has_mins else None,
        group_scales=integers(0 if format.has_mins else -32, 32, groups) if format.has_group_scales else None,
        group_mins=integers(0, 32, groups) if format.has_group_scales and format.has_mins else None,
    )


def _check_routing(rule: Routing, device: torch.device) -> None:
    """The logits come from the host, and are the same on every GPU, so no near tie makes this fail by chance."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(4, rule.experts, generator=generator).to(device)
    if rule.sigmoid:
        rule = replace(rule, choice_bias=torch.rand(rule.experts, generator=generator).to(device))
    with torch.cuda.device_of(logits):
        weights, chosen = routing.route(logits, rule, scale=1.0)
    expected_weights, expected = tensor_ops.route(logits, rule)
    if not (torch.equal(chosen.long(), expected) and torch.allclose(weights, expected_weights * rule.scale, rtol=1e-3)):
        raise UnavailableError(f"its choice of experts failed the self-check. {ADVICE}")
