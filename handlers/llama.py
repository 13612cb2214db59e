"""Llama 2 and 3, SmolLM2 and Mistral."""

from __future__ import annotations

from typing import Any

from transformers import LlamaConfig, MistralConfig

from handlers.service import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, find_activation, unsupported
from utilities.text.chat_templates import LLAMA_2

CONFIGS = {"llama": LlamaConfig, "mistral": MistralConfig}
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


class LlamaService(TextGenerationService):
    model_types = tuple(CONFIGS)
    end_tokens = ("<|eot_id|>",)  # the first Llama 3 instruct checkpoints left it out of their configs
    chat_format = LLAMA_2

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = CONFIGS[checkpoint.config["model_type"]](**checkpoint.config)
        return llama_spec(config, window=config.sliding_window if config.model_type == "mistral" else None)


def llama_spec(config: Any, window: int | None) -> DecoderSpec:
    """Translate a config in Llama's terms. The families that descend from Llama start from this."""
    if len(set(getattr(config, "layer_types", None) or ())) > 1:
        raise unsupported("layer_types", "a mix of kinds")
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    attention = Attention(heads, config.num_key_value_heads, head_dim, scale=head_dim**-0.5, window=window)
    return DecoderSpec(
        names=NAMES,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=[LayerSpec(attention, rope_from_config(config, head_dim))] * config.num_hidden_layers,
        max_positions=config.max_position_embeddings,
        activation=find_activation(config.hidden_act, "hidden_act"),
        norm_eps=config.rms_norm_eps,
        rms_norm=True,
        qkv_bias=getattr(config, "attention_bias", False),
        attention_output_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
        tied_head=config.tie_word_embeddings,
    )
