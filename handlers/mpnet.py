"""MPNet: RoBERTa without token types, and with T5's learned bias for the distance from a query to a key."""

from __future__ import annotations

from dataclasses import replace

from handlers.bert import ROBERTA_HEAD, bert_names, bert_spec, count_positions_from
from handlers.services.contract import Encoder
from utilities.checkpoint.config import config_class
from utilities.checkpoint.reader import Checkpoint
from utilities.model.blocks.attention import AttentionBlock, RelativeBias
from utilities.model.spec import DecoderSpec, require_defaults

ATTENTION = "mpnet.encoder.layer.{}.attention."
NAMES = replace(
    bert_names("mpnet"),
    token_types=None,
    qkv=(ATTENTION + "attn.q", ATTENTION + "attn.k", ATTENTION + "attn.v"),
    attention_output=ATTENTION + "attn.o",
    attention_norm=ATTENTION + "LayerNorm",
)
# The model has these whatever its config says.
PADDING_ID, BUCKETS, MAX_DISTANCE = 1, 32, 128


class MpNet(Encoder):
    model_types = ("mpnet",)

    def decoder_spec(self, checkpoint: Checkpoint) -> DecoderSpec:
        config = config_class("mpnet")(**checkpoint.config)
        require_defaults(config, relative_attention_num_buckets=BUCKETS)
        spec = bert_spec(config, NAMES, config.intermediate_size, config.hidden_act, config.layer_norm_eps)
        bias = RelativeBias("mpnet.encoder.relative_attention_bias.weight", BUCKETS, MAX_DISTANCE, spec.max_positions)
        return count_positions_from(replace(spec, head=ROBERTA_HEAD), PADDING_ID).map_blocks(
            lambda block: replace(block, relative_bias=bias) if isinstance(block, AttentionBlock) else block
        )
