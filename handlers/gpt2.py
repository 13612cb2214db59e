"""GPT-2."""

from __future__ import annotations

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, find_activation, require_defaults

LAYER = "transformer.h.{}."
NAMES = WeightNames(
    embedding="transformer.wte",
    positions="transformer.wpe",
    attention_norm=LAYER + "ln_1",
    qkv=(LAYER + "attn.c_attn",),
    attention_output=LAYER + "attn.c_proj",
    mlp_norm=LAYER + "ln_2",
    mlp_up=LAYER + "mlp.c_fc",
    mlp_down=LAYER + "mlp.c_proj",
    final_norm="transformer.ln_f",
    head="lm_head",
)


class Gpt2Service(TextGenerationService):
    model_types = ("gpt2",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("gpt2")(**checkpoint.config)
        require_defaults(config, scale_attn_by_inverse_layer_idx=False, add_cross_attention=False)
        heads, head_dim = config.n_head, config.n_embd // config.n_head
        scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
        layer = LayerSpec(Attention(heads, heads, head_dim, scale))
        return DecoderSpec(
            names=NAMES,
            layout=Layout(transposed=True),
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            mlp_size=config.n_inner or 4 * config.n_embd,
            layers=[layer] * config.n_layer,
            max_positions=config.n_positions,
            activation=find_activation(config.activation_function, "activation_function"),
            norm_eps=config.layer_norm_epsilon,
            rms_norm=False,
            norm_bias=True,
            qkv_bias=True,
            attention_output_bias=True,
            mlp_bias=True,
            tied_head=config.tie_word_embeddings,
        )
