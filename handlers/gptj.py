"""GPT-J."""

from __future__ import annotations

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.positions import plain_rope
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, find_activation

ROPE_THETA = 10000.0
LAYER = "transformer.h.{}."
NAMES = WeightNames(
    embedding="transformer.wte",
    attention_norm=LAYER + "ln_1",
    qkv=(LAYER + "attn.q_proj", LAYER + "attn.k_proj", LAYER + "attn.v_proj"),
    attention_output=LAYER + "attn.out_proj",
    mlp_norm=None,
    mlp_up=LAYER + "mlp.fc_in",
    mlp_down=LAYER + "mlp.fc_out",
    final_norm="transformer.ln_f",
    head="lm_head",
)


class GptjService(TextGenerationService):
    model_types = ("gptj",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("gptj")(**checkpoint.config)
        heads, head_dim = config.n_head, config.n_embd // config.n_head
        rope = plain_rope(ROPE_THETA, config.rotary_dim or config.n_embd)
        layer = LayerSpec(Attention(heads, heads, head_dim, scale=head_dim**-0.5), rope)
        return DecoderSpec(
            names=NAMES,
            layout=Layout(interleaved_rope=True),
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            mlp_size=config.n_inner or 4 * config.n_embd,
            layers=[layer] * config.n_layer,
            max_positions=config.n_positions,
            activation=find_activation(config.activation_function, "activation_function"),
            norm_eps=config.layer_norm_epsilon,
            rms_norm=False,
            norm_bias=True,
            mlp_bias=True,
            head_bias=True,
            parallel_residual=True,
            tied_head=config.tie_word_embeddings,
        )
