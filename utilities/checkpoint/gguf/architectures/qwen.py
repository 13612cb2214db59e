"""Qwen 2 and 3, the text of Qwen3-VL, which is Qwen 3, and the hybrids Qwen3-Next and Qwen3.5."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from utilities.checkpoint.gguf.architecture import (
    Architecture,
    Indices,
    consecutive,
    negated_exponential,
    one_added,
    squeezed_taps,
)
from utilities.checkpoint.gguf.architectures.llama import (
    FUSED_QKV,
    NAMES,
    experts,
    like_llama,
    rotated_share,
    split_qkv,
)
from utilities.checkpoint.gguf.model import Config, Entry, Model

DRAFT_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}
HYBRID_NAMES = {
    **NAMES,
    **DRAFT_NAMES,
    "attn_qkv": ".linear_attn.in_proj_qkv",
    "attn_gate": ".linear_attn.in_proj_z",
    "ssm_beta": ".linear_attn.in_proj_b",
    "ssm_alpha": ".linear_attn.in_proj_a",
    "ssm_conv1d": ".linear_attn.conv1d",
    "ssm_a": ".linear_attn.A_log",
    "ssm_dt.bias": ".linear_attn.dt_bias",
    "ssm_norm": ".linear_attn.norm",
    "ssm_out": ".linear_attn.out_proj",
    "ffn_gate_shexp": ".mlp.shared_expert.gate_proj",
    "ffn_up_shexp": ".mlp.shared_expert.up_proj",
    "ffn_down_shexp": ".mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": ".mlp.shared_expert_gate",
}


class _DeltaNet(NamedTuple):
    heads: int
    key_heads: int
    key_width: int  # of all the key heads together
    value_width: int

    @classmethod
    def of(cls, model: Model) -> _DeltaNet:
        heads, key_heads = model.setting("ssm.time_step_rank"), model.setting("ssm.group_count")
        return cls(heads, key_heads, key_heads * model.setting("ssm.state_size"), model.setting("ssm.inner_size"))

    def by_key_head(self, *widths: int) -> list[Indices]:
        """Return the rows of each part of a tensor that holds all of one key head's rows, and then the next one's."""
        rows = np.arange(sum(widths)).reshape(self.key_heads, -1)
        return [part.ravel() for part in np.split(rows, np.cumsum(widths[:-1]) // self.key_heads, axis=1)]

    def grouped(self, values: Indices) -> Indices:
        """Put the heads that share a key side by side. In Qwen3.5's files, the keys take turns instead."""
        return values.reshape(self.heads // self.key_heads, self.key_heads, -1).swapaxes(0, 1).ravel()


def draft_layer(module: str) -> str:
    return "mtp.layers.0"


def _qwen_3(model: Model) -> Config:
    if mixture := experts(model, "num_experts", "moe_intermediate_size"):
        return like_llama(model, "qwen3_moe") | mixture | {"norm_topk_prob": True}
    return like_llama(model, "qwen3")


def _hybrid(model: Model) -> Config:
    """Qwen3-Next too is described as Qwen3.5, since its files have the projections apart, often in different types."""
    delta_net, interval = _DeltaNet.of(model), model.setting("full_attention_interval", 4)
    usual_layers = [(layer + 1) % interval > 0 for layer in range(model.layers)]
    is_recurrent = model.by_layer("attention.recurrent_layers", usual_layers)
    if mixture := experts(model, "num_experts", "moe_intermediate_size"):
        mixture["shared_expert_intermediate_size"] = model.setting("expert_shared_feed_forward_length")
    return {
        **like_llama(model, "qwen3_5_moe_text" if mixture else "qwen3_5_text"),
        **mixture,
        "partial_rotary_factor": rotated_share(model),
        "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent],
        "linear_num_value_heads": delta_net.heads,
        "linear_num_key_heads": delta_net.key_heads,
        "linear_key_head_dim": delta_net.key_width // delta_net.key_heads,
        "linear_value_head_dim": delta_net.value_width // delta_net.heads,
        "linear_conv_kernel_dim": model.setting("ssm.conv_kernel"),
    }


def _split_qkv_and_gate(model: Model, layer: int) -> Mapping[str, Indices]:
    _, _, keys, values = _DeltaNet.of(model)
    return consecutive(attn_qkv=2 * keys + values, attn_gate=values)


def _split_rates(model: Model, layer: int) -> Mapping[str, Indices]:
    heads = _DeltaNet.of(model).heads
    return consecutive(ssm_beta=heads, ssm_alpha=heads)


def _split_qkv_and_gate_by_key_head(model: Model, layer: int) -> Mapping[str, Indices]:
    net = _DeltaNet.of(model)
    *qkv, gate = net.by_key_head(net.key_width, net.key_width, net.value_width, net.value_width)
    return {"attn_qkv": np.concatenate(qkv), "attn_gate": gate}


def _split_rates_by_key_head(model: Model, layer: int) -> Mapping[str, Indices]:
    net = _DeltaNet.of(model)
    beta, alpha = net.by_key_head(net.heads, net.heads)
    return {"ssm_beta": beta, "ssm_alpha": alpha}


def _flattened_row(model: Model, entry: Entry) -> Entry:
    return {"shape": [1, model.hidden_size]}


def _heads_by_turns(model: Model, entry: Entry, after_keys: bool = False) -> Entry:
    net, rows = _DeltaNet.of(model), entry.get("rows", np.arange(entry["shape"][0]))
    others, values = np.split(rows, [2 * net.key_width if after_keys else 0])
    return {"rows": np.concatenate([others, net.grouped(values)])}


def _inputs_by_turns(model: Model, entry: Entry) -> Entry:
    net = _DeltaNet.of(model)
    return {"columns": net.grouped(np.arange(entry["shape"][-1]))} if 1 < net.key_heads < net.heads else {}


QWEN_2 = Architecture(partial(like_llama, model_type="qwen2"), NAMES, FUSED_QKV)
QWEN_3 = Architecture(_qwen_3, NAMES, FUSED_QKV)
QWEN_3_NEXT = Architecture(
    _hybrid,
    HYBRID_NAMES,
    splits={
        "attn_qkv": partial(split_qkv, rows_per_query=2),  # each has a gate
        "ssm_in": _split_qkv_and_gate_by_key_head,  # only in the first files
        "ssm_ba": _split_rates_by_key_head,
    },
    changes={
        "(?!ssm_).*norm": one_added,
        "ssm_a": negated_exponential,
        "ssm_conv1d": squeezed_taps,
        "ffn_gate_inp_shexp": _flattened_row,
    },
    draft_layer=draft_layer,
)
QWEN_3_5 = replace(
    QWEN_3_NEXT,
    splits={
        "attn_qkv": partial(split_qkv, rows_per_query=2),
        "attn_qkv_gate": _split_qkv_and_gate,
        "ssm_beta_alpha": _split_rates,
    },
    changes={
        **QWEN_3_NEXT.changes,
        "attn_qkv|ssm_conv1d": partial(_heads_by_turns, after_keys=True),
        "attn_gate|ssm_(a|dt|beta|alpha)": _heads_by_turns,
        "ssm_out": _inputs_by_turns,
    },
)
