"""Falcon 7B, 11B, 40B and 180B."""

from __future__ import annotations

from typing import Any

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, find_activation, require_defaults

LAYER = "transformer.h.{}."


class FalconService(TextGenerationService):
    model_types = ("falcon",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("falcon")(**checkpoint.config)
        require_defaults(config, alibi=False)  # Falcon-RW was trained with each key's bias rounded to bf16
        heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        kv_heads = 1 if config.multi_query else heads
        if config.new_decoder_architecture:
            require_defaults(config, parallel_attn=True)
            kv_heads = config.num_kv_heads
        layer = LayerSpec(
            Attention(heads, kv_heads, head_dim, scale=head_dim**-0.5), rope_from_config(config, head_dim)
        )
        return DecoderSpec(
            names=_weight_names(config),
            layout=Layout(qkv_by_group=True),
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.ffn_hidden_size,
            layers=[layer] * config.num_hidden_layers,
            max_positions=config.max_position_embeddings,
            activation=find_activation(config.activation, "activation"),
            norm_eps=config.layer_norm_epsilon,
            rms_norm=False,
            norm_bias=True,
            qkv_bias=config.bias,
            attention_output_bias=config.bias,
            mlp_bias=config.bias,
            parallel_residual=config.parallel_attn,
            tied_head=config.tie_word_embeddings,
        )


def _weight_names(config: Any) -> WeightNames:
    if config.new_decoder_architecture and config.num_ln_in_parallel_attn != 1:
        attention_norm, mlp_norm = LAYER + "ln_attn", LAYER + "ln_mlp"
    elif config.parallel_attn:
        attention_norm, mlp_norm = LAYER + "input_layernorm", None
    else:
        attention_norm, mlp_norm = LAYER + "input_layernorm", LAYER + "post_attention_layernorm"
    return WeightNames(
        embedding="transformer.word_embeddings",
        attention_norm=attention_norm,
        qkv=(LAYER + "self_attention.query_key_value",),
        attention_output=LAYER + "self_attention.dense",
        mlp_norm=mlp_norm,
        mlp_up=LAYER + "mlp.dense_h_to_4h",
        mlp_down=LAYER + "mlp.dense_4h_to_h",
        final_norm="transformer.ln_f",
        head="lm_head",
    )
