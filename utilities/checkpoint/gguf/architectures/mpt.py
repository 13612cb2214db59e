"""MPT."""

from __future__ import annotations

from utilities.checkpoint.gguf.architecture import Architecture
from utilities.checkpoint.gguf.model import Config, Model

NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.norm_f",
    "output": "lm_head",
    "attn_norm": ".norm_1",
    "attn_qkv": ".attn.Wqkv",
    "attn_q_norm": ".attn.q_ln",
    "attn_k_norm": ".attn.k_ln",
    "attn_output": ".attn.out_proj",
    "ffn_norm": ".norm_2",
    "ffn_up": ".ffn.up_proj",
    "ffn_down": ".ffn.down_proj",
}


def _mpt(model: Model) -> Config:
    alibi_bias_max = model.setting("attention.max_alibi_bias", 0)
    attention = {
        "alibi": bool(alibi_bias_max),
        "alibi_bias_max": int(alibi_bias_max or 8),
        "clip_qkv": model.setting("attention.clamp_kqv", None),
        "qk_ln": model.has("attn_q_norm.weight"),
    }
    if model.kv_heads != model.heads:
        attention |= {"attn_type": "grouped_query_attention", "kv_n_heads": model.kv_heads}
    model.ignore("feed_forward_length")  # the converter writes four times the hidden size, whatever it is
    return {
        "model_type": "mpt",
        "d_model": model.hidden_size,
        "n_heads": model.heads,
        "n_layers": model.layers,
        "max_seq_len": model.context,
        "norm_eps": model.setting("attention.layer_norm_epsilon"),
        "no_bias": not model.has("attn_qkv.bias"),
        "attn_config": attention,
        "ffn_config": {"ffn_type": "mptmlp", "ffn_hidden_size": model.shape("blk.0.ffn_up.weight")[0]},
    }


MPT = Architecture(_mpt, NAMES, layers="transformer.blocks")
