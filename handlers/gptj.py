"""GPT-J."""

from __future__ import annotations

from transformers import GPTJConfig

from handlers.service import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.positions import plain_rope
from utilities.model.spec import DecoderSpec, Layout, WeightNames, activation_named

ROPE_THETA = 10000.0
BLOCK = "transformer.h.{}."
NAMES = WeightNames(
    embedding="transformer.wte",
    attention_norm=BLOCK + "ln_1",
    qkv=(BLOCK + "attn.q_proj", BLOCK + "attn.k_proj", BLOCK + "attn.v_proj"),
    attention_output=BLOCK + "attn.out_proj",
    mlp_norm=None,
    mlp_up=BLOCK + "mlp.fc_in",
    mlp_down=BLOCK + "mlp.fc_out",
    final_norm="transformer.ln_f",
    head="lm_head",
)


class GptjService(TextGenerationService):
    model_types = ("gptj",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = GPTJConfig(**checkpoint.config)
        heads, head_dim = config.n_head, config.n_embd // config.n_head
        return DecoderSpec(
            names=NAMES,
            layout=Layout(adjacent_pairs=True),
            vocab_size=config.vocab_size,
            hidden_size=config.n_embd,
            mlp_size=config.n_inner or 4 * config.n_embd,
            layers=config.n_layer,
            max_positions=config.n_positions,
            attention=Attention(heads, heads, head_dim, scale=head_dim**-0.5),
            rope=plain_rope(ROPE_THETA, config.rotary_dim or config.n_embd),
            activation=activation_named(config.activation_function, "activation_function"),
            norm_eps=config.layer_norm_epsilon,
            rms_norm=False,
            norm_bias=True,
            mlp_bias=True,
            head_bias=True,
            parallel_residual=True,
            tied_head=config.tie_word_embeddings,
        )
