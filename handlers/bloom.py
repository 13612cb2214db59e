"""BLOOM and BLOOMZ."""

from __future__ import annotations

from handlers.services.generation import TextGenerationService
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.positions import alibi_slopes
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, require_defaults

TRAINED_POSITIONS = 2048  # most of its configs do not say
LAYER = "transformer.h.{}."
NAMES = WeightNames(
    embedding="transformer.word_embeddings",
    embedding_norm="transformer.word_embeddings_layernorm",
    attention_norm=LAYER + "input_layernorm",
    qkv=(LAYER + "self_attention.query_key_value",),
    attention_output=LAYER + "self_attention.dense",
    mlp_norm=LAYER + "post_attention_layernorm",
    mlp_up=LAYER + "mlp.dense_h_to_4h",
    mlp_down=LAYER + "mlp.dense_4h_to_h",
    final_norm="transformer.ln_f",
    head="lm_head",
)


class BloomService(TextGenerationService):
    model_types = ("bloom",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("bloom")(**checkpoint.config)
        require_defaults(config, apply_residual_connection_post_layernorm=False)
        if config.pretraining_tp > 1:  # transformers then drops two biases
            require_defaults(config, slow_but_exact=False)
        heads, head_dim = config.n_head, config.hidden_size // config.n_head
        layer = LayerSpec(Attention(heads, heads, head_dim, head_dim**-0.5, slopes=alibi_slopes(heads, bias_max=8)))
        return DecoderSpec(
            names=NAMES,
            layout=Layout(qkv_by_group=True),
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=4 * config.hidden_size,
            layers=[layer] * config.n_layer,
            max_positions=checkpoint.config.get("seq_length") or TRAINED_POSITIONS,
            activation="gelu_tanh",
            norm_eps=config.layer_norm_epsilon,
            rms_norm=False,
            norm_bias=True,
            qkv_bias=True,
            attention_output_bias=True,
            mlp_bias=True,
            tied_head=config.tie_word_embeddings,
        )
