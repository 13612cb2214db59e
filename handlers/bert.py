"""BERT, RoBERTa and XLM-R: encoders with learned positions, and a norm after each block's result is added."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from handlers.services.contract import Encoder
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.interface import Attention
from utilities.model.heads.hidden_states import Classifier, HiddenStates
from utilities.model.spec import DecoderSpec, LayerSpec, WeightNames, find_activation, require_defaults

BERT_HEAD = HiddenStates(Classifier("cls", dense="bert.pooler.dense", output="classifier"))
ROBERTA_HEAD = HiddenStates(Classifier("cls", dense="classifier.dense", output="classifier.out_proj"))


class Bert(Encoder):
    model_types = ("bert", "roberta", "xlm-roberta", "camembert")

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class(checkpoint.config["model_type"])(**checkpoint.config)
        require_defaults(config, position_embedding_type="absolute", is_decoder=False)
        is_roberta = config.model_type != "bert"
        names = bert_names("roberta" if is_roberta else "bert")
        spec = bert_spec(config, names, config.intermediate_size, config.hidden_act, config.layer_norm_eps)
        spec = replace(spec, token_types=config.type_vocab_size, head=ROBERTA_HEAD if is_roberta else BERT_HEAD)
        return count_positions_from(spec, config.pad_token_id) if is_roberta else spec


def bert_names(model: str) -> WeightNames:
    layer = model + ".encoder.layer.{}."
    return WeightNames(
        embedding=f"{model}.embeddings.word_embeddings",
        positions=f"{model}.embeddings.position_embeddings",
        token_types=f"{model}.embeddings.token_type_embeddings",
        embedding_norm=f"{model}.embeddings.LayerNorm",
        qkv=(layer + "attention.self.query", layer + "attention.self.key", layer + "attention.self.value"),
        attention_output=layer + "attention.output.dense",
        attention_norm=layer + "attention.output.LayerNorm",
        mlp_up=layer + "intermediate.dense",
        mlp_down=layer + "output.dense",
        mlp_norm=layer + "output.LayerNorm",
        final_norm=None,
    )


def bert_spec(config: Any, names: WeightNames, mlp_size: int, activation: str, norm_eps: float) -> DecoderSpec:
    """Translate a config that is in BERT's terms, given the values whose keys differ from family to family."""
    heads = config.num_attention_heads
    head_dim = config.hidden_size // heads
    return DecoderSpec(
        names=names,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=mlp_size,
        layers=[LayerSpec(Attention(heads, heads, head_dim, scale=head_dim**-0.5))] * config.num_hidden_layers,
        max_positions=config.max_position_embeddings,
        activation=find_activation(activation, "its activation"),
        norm_eps=norm_eps,
        rms_norm=False,
        norm_bias=True,
        post_norm=True,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        tied_head=False,
    ).in_both_directions()


def count_positions_from(spec: DecoderSpec, padding_id: int) -> DecoderSpec:
    """Return the spec with RoBERTa's positions, which leave the first rows of their table unused."""
    return replace(spec, padding_id=padding_id, max_positions=spec.max_positions - padding_id - 1)
