"""Arrange a LoRA adapter as the decoder's fused matrices are, so that it can be served unmerged."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import torch

from utilities.errors import LoadError
from utilities.kernels.interface import MAX_SLOT_RANK, LoraWeights
from utilities.lora.peft import Delta, PeftAdapter, stored_name
from utilities.model.decoder import LORA_SLOTS
from utilities.model.loading import qkv_in_decoder_order
from utilities.model.spec import DecoderSpec
from utilities.model.weights import tensor_shapes
from utilities.quantization.formats import Projection

MAX_RANK = MAX_SLOT_RANK // 3
MERGE_IT = "so it cannot be served unmerged. Serve its folder as the model, or run djl-llm merge"


def fuse_deltas(deltas: Mapping[str, Delta], spec: DecoderSpec) -> list[LoraWeights | None]:
    """One entry for each of the decoder's sites, in their order."""
    names, (fused, sizes) = spec.names, _matrices(spec)

    def join(lora_slot: str, parts: list[str]) -> LoraWeights | None:
        if not (present := [deltas[name] for name in parts if name in deltas]):
            return None
        # Each part's outputs read only its own rows of `down`.
        up = torch.block_diag(
            *(deltas[name].up if name in deltas else torch.empty(sizes[name][0], 0) for name in parts)
        )
        down = torch.cat([delta.down for delta in present])
        if lora_slot == "mlp_up" and names.mlp_gate:
            gate, up = up.chunk(2)
            return LoraWeights(Projection(down), Projection(up), Projection(gate))
        return LoraWeights(
            Projection(down), qkv_in_decoder_order(Projection(up), spec) if lora_slot == "qkv" else Projection(up)
        )

    return list(map(join, LORA_SLOTS * spec.layers, fused))


def servable_deltas(adapter: PeftAdapter, spec: DecoderSpec | None) -> dict[str, Delta]:
    """By the names of the weights that they change. A model with no spec runs on transformers."""
    if spec is None:
        raise LoadError(f"This model runs on transformers, {MERGE_IT}")
    deltas, (_, sizes), stored = {}, _matrices(spec), {*tensor_shapes(spec), f"{spec.names.head}.weight"}
    for module, delta in adapter.deltas.items():
        name = stored_name(f"{module}.weight", stored)
        if name is None:
            raise LoadError(f"{module} matches no layer of this model, whose layers are named like {min(sizes)}")
        if name not in sizes:
            raise LoadError(f"It adapts {module}, {MERGE_IT}")
        if delta.magnitude is not None or delta.bias is not None:
            raise LoadError(f"It uses {'lora_bias' if delta.magnitude is None else 'DoRA'}, {MERGE_IT}")
        if len(delta.down) > MAX_RANK:
            raise LoadError(f"{module} has rank {len(delta.down)}, above the limit of {MAX_RANK}, {MERGE_IT}")
        if (size := (len(delta.up), delta.down.shape[1])) != sizes[name]:
            raise LoadError(f"{module} is for a layer of {list(size)}, but this model's is {list(sizes[name])}")
        deltas[name] = delta
    if adapter.replacements:
        raise LoadError(f"It replaces {min(adapter.replacements)} whole, {MERGE_IT}")
    return deltas


def digest_of(deltas: Mapping[str, Delta]) -> bytes:
    """Of what was read, since a file may have changed again by now."""
    digest = hashlib.sha256()
    for name, delta in sorted(deltas.items()):
        digest.update(f"{name} {len(delta.down)}".encode())
        for tensor in (delta.down, delta.up):
            digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _matrices(spec: DecoderSpec) -> tuple[list[list[str]], dict[str, tuple[int, ...]]]:
    """The weights that each site fuses, and each one's [outputs, inputs]."""
    names, shapes = spec.names, tensor_shapes(spec)
    modules = {
        "qkv": names.qkv,
        "attention_output": [names.attention_output],
        "mlp_up": [*filter(None, [names.mlp_gate]), names.mlp_up],
        "mlp_down": [names.mlp_down],
    }
    fused = [
        [f"{name.format(layer)}.weight" for name in modules[lora_slot]]
        for layer in range(spec.layers)
        for lora_slot in LORA_SLOTS
    ]
    return fused, {
        name: shapes[name][:: -1 if spec.layout.transposed else 1] for lora_slot in fused for name in lora_slot
    }
