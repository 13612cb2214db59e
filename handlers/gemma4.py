"""Gemma 4: Gemma 3's decoder, with wider heads in its global layers and a scale after each layer.

E2B and E4B add per-layer embeddings and share KV caches between layers. The larger ones take their global layers'
values from the keys, and 26B-A4B has experts beside each MLP.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.gemma import GEMMA_NAMES
from handlers.llama import LAYER, QK_NORMS, llama_spec
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class, rope_type_of
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention, Rope, Routing
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.blocks.base import Block
from utilities.model.blocks.layer_input import LayerInputBlock, LayerInputs
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.blocks.normed_experts import NormedExpertsBlock
from utilities.model.positions import plain_rope, rope_of_layer_type
from utilities.model.spec import DecoderSpec, require_defaults, unsupported

PER_LAYER_KEYS = {"head_dim", "num_key_value_heads"}
# It keeps `llama_spec` from reading one RoPE for all the layers, which each get their own afterwards.
PLACEHOLDER_ROPE = plain_rope(theta=1, columns=2)


class Gemma4Service(TextGenerationService):
    model_types = ("gemma4_text", "gemma4_unified_text")
    end_tokens = ("<turn|>", "<|tool_response>")

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        # Versions of transformers differ in how they hold what varies by layer, so that is read from the file.
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config | {"per_layer_config": None})
        if config.use_bidirectional_attention == "all":
            raise unsupported("use_bidirectional_attention", "all")
        usual = llama_spec(config, has_window=True, rope=PLACEHOLDER_ROPE, activation_key="hidden_activation")
        usual = replace(usual, names=replace(GEMMA_NAMES, qk_norms=QK_NORMS), qk_norm_per_head=True, mlp_bias=False)
        layer_inputs = _layer_inputs(config)
        ropes: dict[tuple[str, int], Rope] = {}
        layers = []
        for index, (kind, (attention, mlp)) in enumerate(zip(config.layer_types, usual.blocks, strict=True)):
            assert isinstance(attention, AttentionBlock)
            assert isinstance(mlp, MlpBlock)
            heads = _heads(checkpoint.config, config, index, attention.attention)
            rope = ropes.setdefault((kind, heads.head_dim), _rope(config, kind, heads.head_dim))
            attention = _attention(config, index, replace(attention, attention=heads, rope=rope))
            if attention.cache_from is not None and config.use_double_wide_mlp:
                mlp = replace(mlp, size=2 * mlp.size)
            blocks = [attention, _beside_experts(config, mlp) if getattr(config, "enable_moe_block", False) else mlp]
            if layer_inputs:
                names = LAYER + "per_layer_input_gate", LAYER + "per_layer_projection"
                output_norm = LAYER + "post_per_layer_input_norm"
                blocks.append(LayerInputBlock(layer_inputs.size, *names, usual.activation, output_norm=output_norm))
            layers.append([*blocks[:-1], replace(blocks[-1], stream_scale=LAYER + "layer_scalar")])
        return replace(
            usual,
            layers=layers,
            layer_inputs=layer_inputs,
            embedding_scale=config.hidden_size**0.5,
            logit_soft_cap=config.final_logit_softcapping,
        )


def _heads(stored: dict[str, Any], config: Any, index: int, usual: Attention) -> Attention:
    """Return a layer's heads. The published configs have keys for the global layers, and newer ones for each layer."""
    changes = {}
    if "per_layer_config" in stored:
        changes = {int(layer): each for layer, each in (stored["per_layer_config"] or {}).items()}.get(index, {})
    elif config.layer_types[index] == "full_attention":
        kv_heads = stored.get("num_global_key_value_heads") if config.attention_k_eq_v else None
        changes = {"head_dim": stored.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    if changes.keys() - PER_LAYER_KEYS:
        raise unsupported("per_layer_config", changes)
    kv_heads, head_dim = changes.get("num_key_value_heads") or usual.kv_heads, changes.get("head_dim") or usual.head_dim
    return replace(usual, kv_heads=kv_heads, head_dim=head_dim, scale=1.0)


def _rope(config: Any, layer_type: str, head_dim: int) -> Rope:
    """Return a layer's RoPE. A `proportional` one spans the whole head, and stops its slowest pairs."""
    section = config.rope_parameters[layer_type]
    if rope_type_of(section) != "proportional":
        return rope_of_layer_type(config, layer_type, head_dim)
    frequencies = plain_rope(section["rope_theta"], head_dim).frequencies / section.get("factor", 1.0)
    frequencies[int(section.get("partial_rotary_factor", 1.0) * head_dim // 2) :] = 0
    return Rope(frequencies)


def _attention(config: Any, index: int, block: AttentionBlock) -> AttentionBlock:
    """The last layers may have no cache, and read that of the last layer of their kind that has one."""
    kind, with_caches = config.layer_types[index], config.num_hidden_layers - config.num_kv_shared_layers
    if index >= with_caches:
        source = max(earlier for earlier in range(with_caches) if config.layer_types[earlier] == kind)
        return replace(block, qkv=block.qkv[:1], cache_from=source)
    has_values = not (config.attention_k_eq_v and kind == "full_attention")
    return replace(block, qkv=block.qkv if has_values else block.qkv[:2], value_norm=True)


def _beside_experts(config: Any, mlp: MlpBlock) -> Block:
    gate, up, down = (f"{LAYER}experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down"))
    return NormedExpertsBlock(
        Routing(config.num_experts, config.top_k_experts),
        mlp_size=config.moe_intermediate_size,
        router=LAYER + "router.proj.weight",
        gate=gate,
        up=up,
        down=down,
        activation=mlp.activation,
        expert_scales=LAYER + "router.per_expert_scale",
        shared=mlp,
        shared_norms=(LAYER + "pre_feedforward_layernorm", LAYER + "post_feedforward_layernorm_1"),
        routed_norms=(LAYER + "pre_feedforward_layernorm_2", LAYER + "post_feedforward_layernorm_2"),
        router_norm=LAYER + "router.scale",
        router_scale=config.hidden_size**-0.5,
        output_norm=mlp.output_norm,
    )


def _layer_inputs(config: Any) -> LayerInputs | None:
    if config.model_type != "gemma4_text" or not config.hidden_size_per_layer_input:
        return None
    require_defaults(config, vocab_size_per_layer_input=config.vocab_size)
    names = "model.embed_tokens_per_layer", "model.per_layer_model_projection", "model.per_layer_projection_norm"
    return LayerInputs(config.hidden_size_per_layer_input, *names)
