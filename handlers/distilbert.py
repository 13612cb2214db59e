"""DistilBERT: BERT under other names, and without token types."""

from __future__ import annotations

from dataclasses import replace

from handlers.bert import bert_spec
from handlers.services.contract import Encoder
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.model.heads.hidden_states import Classifier, HiddenStates
from utilities.model.spec import DecoderSpec, WeightNames

LAYER = "distilbert.transformer.layer.{}."
NAMES = WeightNames(
    embedding="distilbert.embeddings.word_embeddings",
    positions="distilbert.embeddings.position_embeddings",
    embedding_norm="distilbert.embeddings.LayerNorm",
    qkv=(LAYER + "attention.q_lin", LAYER + "attention.k_lin", LAYER + "attention.v_lin"),
    attention_output=LAYER + "attention.out_lin",
    attention_norm=LAYER + "sa_layer_norm",
    mlp_up=LAYER + "ffn.lin1",
    mlp_down=LAYER + "ffn.lin2",
    mlp_norm=LAYER + "output_layer_norm",
    final_norm=None,
)
HEAD = HiddenStates(Classifier("cls", dense="pre_classifier", activation="relu", output="classifier"))


class DistilBert(Encoder):
    model_types = ("distilbert",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("distilbert")(**checkpoint.config)
        return replace(bert_spec(config, NAMES, config.hidden_dim, config.activation, norm_eps=1e-12), head=HEAD)
