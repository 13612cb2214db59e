"""ModernBERT: an encoder with RoPE and a gated MLP, in most of whose layers a token sees only its neighbours."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.services.contract import Encoder
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention, Rope
from utilities.model.heads.hidden_states import Classifier, HiddenStates
from utilities.model.positions import plain_rope, rope_of_layer_type, rope_parameters
from utilities.model.spec import DecoderSpec, LayerSpec, Layout, WeightNames, find_activation, require_defaults

LAYER = "model.layers.{}."
NAMES = WeightNames(
    embedding="model.embeddings.tok_embeddings",
    embedding_norm="model.embeddings.norm",
    attention_norm=LAYER + "attn_norm",
    qkv=(LAYER + "attn.Wqkv",),
    attention_output=LAYER + "attn.Wo",
    mlp_norm=LAYER + "mlp_norm",
    mlp_up=LAYER + "mlp.Wi",
    mlp_down=LAYER + "mlp.Wo",
    final_norm="model.final_norm",
)


class ModernBert(Encoder):
    model_types = ("modernbert",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("modernbert")(**checkpoint.config)
        heads = config.num_attention_heads
        head_dim = config.hidden_size // heads
        attention = Attention(heads, heads, head_dim, scale=head_dim**-0.5)
        layers = {
            kind: LayerSpec(replace(attention, window=window), _rope(config, kind, head_dim))
            for kind, window in {"full_attention": None, "sliding_attention": config.local_attention // 2 + 1}.items()
        }
        spec = DecoderSpec(
            names=NAMES,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            layers=[layers[kind] for kind in _layer_types(config)],
            max_positions=config.max_position_embeddings,
            activation=find_activation(config.hidden_activation, "hidden_activation"),
            norm_eps=config.norm_eps,
            rms_norm=False,
            norm_bias=config.norm_bias,
            qkv_bias=config.attention_bias,
            attention_output_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
            tied_head=False,
            head=HiddenStates(_classifier(config)),
            layout=Layout(fused_gate_up=True),
        ).in_both_directions()
        (first_attention, first_mlp), *later = spec.blocks  # the embedding's norm serves the first attention
        return replace(spec, layers=[[replace(first_attention, norm=None), first_mlp], *later])


def _classifier(config: Any) -> Classifier:
    return Classifier(config.classifier_pooling, "head.dense", config.classifier_activation, "head.norm", "classifier")


def _layer_types(config: Any) -> list[str]:
    """Return each layer's kind. transformers 4 has only their period."""
    return getattr(config, "layer_types", None) or [
        "sliding_attention" if index % config.global_attn_every_n_layers else "full_attention"
        for index in range(config.num_hidden_layers)
    ]


def _rope(config: Any, kind: str, head_dim: int) -> Rope:
    """Return the RoPE of one kind of layer. transformers 5 has a section for each, and 4 only a base."""
    if kind in rope_parameters(config):
        return rope_of_layer_type(config, kind, head_dim)
    require_defaults(config, rope_scaling=None)
    local_theta = config.local_rope_theta if kind == "sliding_attention" else None
    return plain_rope(local_theta or config.global_rope_theta, head_dim)
