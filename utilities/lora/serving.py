"""Arrange a LoRA adapter as the decoder's fused matrices are, so that it can be served without being merged."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import torch

from utilities.checkpoint.leftovers import layer_of_keys_or_values
from utilities.checkpoint.multimodal import VISION_PREFIX
from utilities.errors import LoadError
from utilities.kernels.interface import MAX_SLOT_RANK, LoraWeights
from utilities.lora.experts import Mixtures
from utilities.lora.peft import LoraDelta, PeftAdapter, find_stored_name
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.modules import MatrixParameter, Module
from utilities.model.parameters import adaptable_matrices, tensor_shapes
from utilities.model.sharding import Shard
from utilities.model.spec import DecoderSpec
from utilities.quantization.formats import Projection

MAX_RANK = MAX_SLOT_RANK // 3  # one matrix fuses three modules at most: the queries, the keys and the values
NEEDS_A_MERGE = "so it cannot be served unmerged. Serve its folder as the model, or run djl-llm merge"
NEEDS_PEFT = "so it cannot be served unmerged. Merge it with peft, since djl-llm merge takes no adapter of experts"


def servable_deltas(adapter: PeftAdapter, spec: DecoderSpec | None) -> dict[str, LoraDelta]:
    """Return the adapter's deltas by the name of each one's module, or raise if it cannot be served unmerged.

    `spec` is None for a model that runs on transformers.
    """
    remedy = NEEDS_PEFT if adapter.expert_deltas else NEEDS_A_MERGE
    if spec is None:
        raise LoadError(f"This model runs on transformers, {remedy}")
    modules, mixtures = _adaptable_modules(spec), Mixtures(spec)
    stored_names = {*tensor_shapes(spec), f"{spec.names.head}.weight"}
    deltas = {}
    for target, delta in adapter.deltas.items():
        if VISION_PREFIX.match(target):  # it changes only what the model makes of images
            continue
        name = find_stored_name(f"{target}.weight", stored_names) or mixtures.find_router(target)
        if name is None and _is_never_read(f"{target}.weight", spec):
            continue
        if name is None:
            raise LoadError(f"{target} matches no layer of this model, whose layers are named like {min(modules)}")
        if name not in modules:
            raise LoadError(f"It adapts {target}, {remedy}")
        deltas[name] = _checked(target, delta, modules[name], remedy)
    for target, by_expert in adapter.expert_deltas.items():
        for module, delta in mixtures.split(target, by_expert):
            deltas[module.name] = _checked(target, delta, module, remedy)
    if not deltas:
        raise LoadError(f"It adapts only the layers that read images, {remedy}")
    if adapter.replacements:
        raise LoadError(f"It replaces {min(adapter.replacements)} whole, {remedy}")
    return deltas


def _is_never_read(name: str, spec: DecoderSpec) -> bool:
    """Whether a tensor is for the keys or values of a layer that reads another's, as Gemma 4's last layers do."""
    layer = layer_of_keys_or_values(name)
    if layer is None or layer >= len(spec.blocks):
        return False
    return any(isinstance(each, AttentionBlock) and each.cache_from is not None for each in spec.blocks[layer])


def _checked(target: str, delta: LoraDelta, module: Module, remedy: str) -> LoraDelta:
    if delta.magnitude is not None or delta.bias is not None:
        raise LoadError(f"It uses {'lora_bias' if delta.magnitude is None else 'DoRA'}, {remedy}")
    if delta.rank > MAX_RANK:
        raise LoadError(f"{target} has rank {delta.rank}, above the limit of {MAX_RANK}, {remedy}")
    assert module.inputs is not None
    shape, expected = [len(delta.up), delta.down.shape[1]], [module.outputs.size, module.inputs.size]
    if shape != expected:
        raise LoadError(f"{target} is for a layer of {shape}, but this model's is {expected}")
    return delta


def fuse_deltas(deltas: Mapping[str, LoraDelta], spec: DecoderSpec) -> list[LoraWeights | None]:
    """Return the adapter's change to the matrix in each LoRA slot, or None where it changes nothing."""
    return [_fuse_slot(matrix, deltas) for matrix in adaptable_matrices(spec)]


def shard_deltas(deltas: Mapping[str, LoraDelta], shard: Shard) -> dict[str, LoraDelta]:
    """Return one tensor-parallel rank's part of the deltas.

    Where a module's inputs are split, each rank expands its own partial `down` product. The all-reduce after that
    module then adds those up, along with the base model's.
    """
    modules = _adaptable_modules(shard.whole)
    return {
        name: replace(
            delta,
            down=shard.select(delta.down, (None, modules[name].inputs)),
            up=shard.select(delta.up, (modules[name].outputs, None)),
        )
        for name, delta in deltas.items()
    }


def hash_deltas(deltas: Mapping[str, LoraDelta]) -> bytes:
    """Hash an adapter's weights for the prefix cache. Its files would not do, since they may have changed by now."""
    digest = hashlib.sha256()
    for name, delta in sorted(deltas.items()):
        digest.update(f"{name} {delta.rank}".encode())
        for tensor in (delta.down, delta.up):
            digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _fuse_slot(matrix: MatrixParameter, deltas: Mapping[str, LoraDelta]) -> LoraWeights | None:
    """Join the deltas of one matrix's modules into one pair, whose rank is the sum of theirs.

    Their `down`s are stacked. `up` is block-diagonal, so each module's outputs read only its own rows of that stack.
    """
    downs = [deltas[module.name].down for module in matrix.modules if module.name in deltas]
    if not downs:
        return None
    blocks = [
        deltas[module.name].up if module.name in deltas else torch.empty(module.outputs.size, 0)
        for module in matrix.modules
    ]
    padded = torch.block_diag(*blocks).split([len(block) for block in blocks])
    ups = dict(zip(matrix.modules, padded, strict=True))
    up, gate = matrix.fuse(lambda module: Projection(ups[module]))
    return LoraWeights(Projection(torch.cat(downs)), up, gate)


def _adaptable_modules(spec: DecoderSpec) -> dict[str, Module]:
    return {module.name: module for matrix in adaptable_matrices(spec) for module in matrix.modules}
