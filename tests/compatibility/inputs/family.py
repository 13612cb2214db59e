"""A user's model family, which gives every field that docs/python.md lists. It halves the checkpoint's logits."""

import math
from dataclasses import replace

from transformers import LlamaConfig

from handlers import Attention, DecoderSpec, LayerSpec, TextGenerationService, WeightNames, rope_from_config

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
    positions=None,
    embedding_norm=None,
    qk_norms=None,
    attention_output_norm=None,
    mlp_output_norm=None,
)


class GardenerService(TextGenerationService):
    model_types = ("llama",)

    def decoder_spec(self, checkpoint):
        config = LlamaConfig(**checkpoint.config)
        attention = Attention(heads=2, kv_heads=1, head_dim=16, scale=0.25, window=64, slopes=None, soft_cap=None)
        layer = LayerSpec(attention=attention, rope=rope_from_config(config, 16))
        spec = DecoderSpec(
            names=NAMES,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=[layer] * config.num_hidden_layers,
            max_positions=config.max_position_embeddings,
            activation="silu",
            norm_eps=config.rms_norm_eps,
            rms_norm=True,
            tied_head=True,
            norm_bias=False,
            qkv_bias=False,
            attention_output_bias=False,
            mlp_bias=False,
            head_bias=False,
            parallel_residual=False,
            qk_norm_per_head=False,
            clip_qkv=math.inf,
            embedding_scale=1.0,
            residual_scale=1.0,
            logit_soft_cap=None,
        )
        return replace(spec, logit_scale=0.5)
