"""Save a model's layers as `option.quantize` rounds them, in compressed-tensors' format, so that it is done once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.writer import write_json, write_shards
from utilities.errors import LoadError
from utilities.model.modules import Module
from utilities.model.parameters import quantizable_modules
from utilities.model.recipes import round_module
from utilities.model.spec import DecoderSpec
from utilities.model.weights import StoredWeights
from utilities.quantization.converter import Converter
from utilities.quantization.formats import QuantizedTensor, WeightFormat, to_dense, unpack_levels
from utilities.quantization.grouping import pack_bits


def write_quantized(checkpoint: Checkpoint, spec: DecoderSpec, folder: Path, converter: Converter) -> None:
    """Write the weights and config.json of a floating-point checkpoint whose spec has a recipe applied.

    The embeddings and the head stay in floating point, as other tools expect. Loading rounds those.
    """
    modules = {module.weight: module for module in quantizable_modules(spec) if not module.is_table}
    write_shards(_tensors(checkpoint, spec, modules, converter), folder)
    targets: dict[WeightFormat, list[str]] = defaultdict(list)
    for name in modules:
        weight_format = spec.format_of(name)
        assert weight_format is not None
        targets[weight_format].append(name.removesuffix(".weight"))
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": _config_group(*item) for index, item in enumerate(targets.items())},
        "ignore": [spec.names.head],
    }
    write_json(checkpoint.stored_config | {"quantization_config": quantization}, folder / "config.json")


def _config_group(weight_format: WeightFormat, targets: list[str]) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": weight_format.bits, "symmetric": not weight_format.has_zeros}
    return {"targets": targets, "weights": weights | {"strategy": "group", "group_size": weight_format.block_size}}


def _tensors(
    checkpoint: Checkpoint, spec: DecoderSpec, modules: dict[str, Module], converter: Converter
) -> Iterator[tuple[str, Tensor]]:
    weights = StoredWeights(checkpoint, spec, converter)
    for name in checkpoint.tensor_names:
        if module := modules.get(name):
            weight = to_dense(weights.read(name), torch.float32)
            rounded = round_module(
                weight.mT if module.transposed else weight, module, spec, weights, torch.device("cpu")
            )
            if not rounded.is_finite():
                raise LoadError(f"{name} has values too large for fp16. Remove option.quantize")
            yield from _parts(name, rounded)
        else:
            yield name, checkpoint.read(name).clone(memory_format=torch.contiguous_format)


def _parts(name: str, weight: QuantizedTensor) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that stand for a matrix. The format counts its levels from 0, and packs zeros by output."""
    bits = weight.format.bits
    levels = unpack_levels(weight.levels, weight.format)[..., : weight.inputs]
    yield f"{name}_packed", pack_bits(levels.short() + 128 if weight.zeros is None else levels, bits)
    yield f"{name}_scale", weight.scales
    yield f"{name}_shape", torch.tensor(weight.shape)
    if weight.zeros is not None:
        yield f"{name}_zero_point", pack_bits(weight.zeros.mT, bits).mT.contiguous()
