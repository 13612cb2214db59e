"""GPT-NeoX: Pythia, Dolly and RedPajama."""

from __future__ import annotations

from dataclasses import replace

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.positions import rope_from_config
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, find_activation
from utilities.text.chat.templates import transcript

LAYER = "gpt_neox.layers.{}."
NAMES = WeightNames(
    embedding="gpt_neox.embed_in",
    attention_norm=LAYER + "input_layernorm",
    qkv=(LAYER + "attention.query_key_value",),
    attention_output=LAYER + "attention.dense",
    mlp_norm=LAYER + "post_attention_layernorm",
    mlp_up=LAYER + "mlp.dense_h_to_4h",
    mlp_down=LAYER + "mlp.dense_4h_to_h",
    final_norm="gpt_neox.final_layer_norm",
    head="embed_out",
)


class GptNeoxService(TextGenerationService):
    model_types = ("gpt_neox",)
    end_tokens = ("### End",)  # Dolly's
    chat_format = transcript(user="<human>", assistant="<bot>")  # NeoXT's and RedPajama's

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("gpt_neox")(**checkpoint.config)
        heads, head_dim = config.num_attention_heads, config.hidden_size // config.num_attention_heads
        rope = rope_from_config(config, head_dim, allow_partial=True)
        layer = LayerSpec(Attention(heads, heads, head_dim, scale=head_dim**-0.5), rope)
        return DecoderSpec(
            # transformers 5 has renamed the head.
            names=replace(NAMES, head="lm_head") if "lm_head.weight" in checkpoint.tensor_names else NAMES,
            layout=Layout(qkv_by_group=True),
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=[layer] * config.num_hidden_layers,
            max_positions=config.max_position_embeddings,
            activation=find_activation(config.hidden_act, "hidden_act"),
            norm_eps=config.layer_norm_eps,
            rms_norm=False,
            norm_bias=True,
            qkv_bias=config.attention_bias,
            attention_output_bias=config.attention_bias,
            mlp_bias=True,
            parallel_residual=config.use_parallel_residual,
            tied_head=config.tie_word_embeddings,
        )
