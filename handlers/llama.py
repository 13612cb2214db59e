"""Llama 2 and 3, SmolLM2 and Mistral, and the parts that the families descended from Llama share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention, Rope, Routing
from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.positions import rope_from_config, rope_of_layer_type
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, find_activation, unsupported
from utilities.text.chat.templates import LLAMA_2

LAYER = "model.layers.{}."
NAMES = WeightNames(
    embedding="model.embed_tokens",
    attention_norm=LAYER + "input_layernorm",
    qkv=(LAYER + "self_attn.q_proj", LAYER + "self_attn.k_proj", LAYER + "self_attn.v_proj"),
    attention_output=LAYER + "self_attn.o_proj",
    mlp_norm=LAYER + "post_attention_layernorm",
    mlp_gate=LAYER + "mlp.gate_proj",
    mlp_up=LAYER + "mlp.up_proj",
    mlp_down=LAYER + "mlp.down_proj",
    final_norm="model.norm",
    head="lm_head",
)
QK_NORMS = (LAYER + "self_attn.q_norm", LAYER + "self_attn.k_norm")


class LlamaService(TextGenerationService):
    model_types = ("llama", "mistral")
    end_tokens = ("<|eot_id|>",)  # the first Llama 3 instruct checkpoints left it out of their configs
    chat_format = LLAMA_2

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        return llama_spec(config, has_window=config.model_type == "mistral")


def llama_spec(
    config: Any, *, has_window: bool = False, rope: Rope | None = None, activation_key: str = "hidden_act"
) -> DecoderSpec:
    """Translate a transformers config that is in Llama's terms.

    `has_window` is for a family that honours `sliding_window`. `rope` is for one whose RoPE is not read as Llama's is.
    """
    head_dim = head_dim_of(config)
    attention = Attention(config.num_attention_heads, config.num_key_value_heads, head_dim, scale=head_dim**-0.5)
    rope = rope or rope_from_config(config, head_dim)
    windows = _sliding_windows(config) if has_window else [None] * config.num_hidden_layers
    return DecoderSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=[LayerSpec(replace(attention, window=window), rope) for window in windows],
        max_positions=config.max_position_embeddings,
        activation=find_activation(getattr(config, activation_key), activation_key),
        norm_eps=config.rms_norm_eps,
        rms_norm=True,
        qkv_bias=getattr(config, "attention_bias", False),
        attention_output_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
        tied_head=config.tie_word_embeddings,
    )


def llama_spec_with_two_ropes(config: Any, activation_key: str = "hidden_act") -> DecoderSpec:
    """Do as `llama_spec` does, for a family whose layers with a window have another RoPE than the rest."""
    head_dim = head_dim_of(config)
    ropes = {kind: rope_of_layer_type(config, kind, head_dim) for kind in set(config.layer_types)}
    spec = llama_spec(config, has_window=True, rope=ropes[config.layer_types[0]], activation_key=activation_key)
    by_layer = iter(config.layer_types)
    return spec.map_layers(lambda layer: replace(layer, rope=ropes[next(by_layer)]))


def head_dim_of(config: Any) -> int:
    """Return the size of a head. Where a config does not state it, the heads share the hidden size."""
    head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return head_dim


def deepseek_routing(config: Any) -> Routing:
    """Read DeepSeek-V3's keys for routing by sigmoid within the best groups, which GLM and Nemotron have too."""
    return Routing(
        config.n_routed_experts,
        config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        sigmoid=True,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def llama_experts(routing: Routing, mlp_size: int) -> ExpertsBlock:
    """Describe experts that are each stored like Llama's MLP, as Qwen's and OLMoE's are."""
    gate, up, down = (f"{LAYER}mlp.experts.{{}}.{part}_proj.weight" for part in ("gate", "up", "down"))
    return ExpertsBlock(routing, mlp_size, router=LAYER + "mlp.gate.weight", gate=gate, up=up, down=down)


def require_one_window(config: Any) -> None:
    """Refuse `layer_types` in a family whose model gives every layer the window, whatever that key says."""
    if config.sliding_window and "full_attention" in (getattr(config, "layer_types", None) or ()):
        raise unsupported("layer_types", "full_attention", "this model has its window in every layer")


def _sliding_windows(config: Any) -> list[int | None]:
    """Return each layer's window. With no `layer_types` in the config, all layers are alike."""
    window_by_type = {"sliding_attention": config.sliding_window, "full_attention": None}
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if unknown := set(layer_types) - window_by_type.keys():
        raise unsupported("layer_types", min(unknown))
    return [window_by_type[layer_type] for layer_type in layer_types]
