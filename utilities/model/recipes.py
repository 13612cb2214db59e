"""What `option.quantize` does: the format that each of its values gives to each of a model's matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from utilities.model.parameters import Axis, Module, all_modules
from utilities.model.spec import DecoderSpec, Quantization
from utilities.quantization.formats import INT8, WeightFormat
from utilities.quantization.grouping import format_for


def _int8(spec: DecoderSpec, module: Module) -> WeightFormat:
    return INT8


def _int4(spec: DecoderSpec, module: Module) -> WeightFormat:
    return format_for(4, 64)


RECIPES: dict[str, Callable[[DecoderSpec, Module], WeightFormat]] = {"int8": _int8, "int4": _int4}


def quantizable_modules(spec: DecoderSpec) -> list[Module]:
    """Return every matrix but the routers. Those are tiny, and their rounding would change which experts run."""
    return [module for module in all_modules(spec) if module.inputs and module.outputs is not Axis.EXPERTS]


def apply_recipe(spec: DecoderSpec, name: str | None) -> DecoderSpec:
    """Return the spec with this recipe's format for each matrix that is not quantized already."""
    if name is None:
        return spec
    formats = {module.weight: RECIPES[name](spec, module) for module in quantizable_modules(spec)}
    if stored := spec.quantization:
        return replace(spec, quantization=replace(stored, formats={**formats, **stored.formats}))
    return replace(spec, quantization=Quantization(name, formats))
