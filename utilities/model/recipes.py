"""What `option.quantize` does: the format that each of its values gives to each matrix, and the rounding to it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from utilities.model.modules import Module, Quantization, Role
from utilities.model.parameters import quantizable_modules
from utilities.model.spec import DecoderSpec
from utilities.model.weights import Weights
from utilities.quantization.formats import INT8, QuantizedTensor, Weight, WeightFormat, to_dense
from utilities.quantization.grouping import format_for


def _int8(role: Role | None, inputs: int, has_experts: bool) -> WeightFormat:
    return INT8


def _int4(role: Role | None, inputs: int, has_experts: bool) -> WeightFormat:
    """Return 4 bits for most weights, and more where an error costs most or the matrix is a small share of them."""
    if role in (Role.TABLE, Role.VALUES):
        bits = 6
    elif role is Role.MLP_DOWN or (has_experts and role is not Role.EXPERT_UP):
        bits = 5
    else:
        bits = 4
    block_size = 64 if bits == 4 else 128
    return format_for(bits, math.gcd(block_size, inputs))


# Each takes a matrix's role and its number of inputs, and whether the model has experts.
RECIPES: dict[str, Callable[[Role | None, int, bool], WeightFormat]] = {"int8": _int8, "int4": _int4}


def apply_recipe(spec: DecoderSpec, name: str | None) -> DecoderSpec:
    """Return the spec with this recipe's format for each matrix that is not quantized already."""
    if name is None:
        return spec
    formats = {
        module.weight: RECIPES[name](module.role, module.inputs.size, spec.has_experts)
        for module in quantizable_modules(spec)
        if module.inputs
    }
    if stored := spec.quantization:
        return replace(spec, quantization=replace(stored, formats={**formats, **stored.formats}))
    return replace(spec, quantization=Quantization(name, formats))


def round_module(
    weight: Weight, module: Module, spec: DecoderSpec, weights: Weights, device: torch.device
) -> QuantizedTensor:
    """Round a module's [outputs, inputs] to its format in the spec.

    A norm's weight says which inputs are large, and those are where an error counts. So no sample text is needed.
    """
    weight_format = spec.format_of(module.weight)
    assert weight_format is not None
    importance = None
    if module.input_norm and weight_format != INT8:
        importance = (to_dense(weights.read(module.input_norm), torch.float32) + spec.layout.norm_offset).square()
    return weights.converter.quantize(weight, weight_format, device, importance)
