"""MPT from llm-foundry's formulas, in float64, with no cache and nothing shared with the package."""

import math

import torch
from torch.nn import functional


def slopes(heads, bias_max):
    power = 2 ** math.ceil(math.log2(heads))
    ks = list(range(1, power + 1))
    if power != heads:
        ks = [k for k in ks if k % 2 == 0] + [k for k in ks if k % 2 == 1]
    return torch.tensor([2 ** (-bias_max * k / power) for k in ks[:heads]], dtype=torch.float64)


def logits(config, weights, tokens):
    """[len(tokens), vocabulary]"""
    weights = {name: tensor.double() for name, tensor in weights.items()}
    options, hidden, heads = config["attn_config"], config["d_model"], config["n_heads"]
    head_dim, length = hidden // heads, len(tokens)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        weight, eps = weights[f"{name}.weight"], config.get("norm_eps", 1e-5)
        if "rmsnorm" in config["norm_type"]:
            return functional.rms_norm(x, weight.shape, weight, eps)
        return functional.layer_norm(x, weight.shape, weight, weights.get(f"{name}.bias"), eps)

    def attention(x, prefix):
        parts = ["Wqkv"] if options.get("fused_qkv", True) else ["Wq", "Wk", "Wv"]
        qkv = torch.cat([linear(x, prefix + part) for part in parts], dim=1)
        if options["clip_qkv"]:
            qkv = qkv.clamp(-options["clip_qkv"], options["clip_qkv"])
        q, (k, v) = qkv[:, :hidden], qkv[:, hidden:].chunk(2, dim=1)
        if options["qk_ln"]:
            q, k = norm(q, prefix + "q_ln"), norm(k, prefix + "k_ln")
        q, k, v = (each.reshape(length, -1, head_dim) for each in (q, k, v))
        if options.get("qk_gn"):
            q, k = norm(q, prefix + "q_ln"), norm(k, prefix + "k_ln")
        k, v = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) * (options["softmax_scale"] or head_dim**-0.5)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        if options["alibi"]:
            scores = scores - slopes(heads, options["alibi_bias_max"])[:, None, None] * distance
        mixed = torch.einsum("hij,jhd->ihd", scores.masked_fill(distance < 0, -math.inf).softmax(-1), v)
        return linear(mixed.reshape(length, hidden), prefix + "out_proj")

    def feed_forward(x, prefix):
        ffn = config.get("ffn_config", {})
        arguments = dict(ffn.get("ffn_act_fn", {"name": "gelu"}))
        activation = getattr(functional, arguments.pop("name"))
        up = linear(x, prefix + "up_proj")
        if ffn.get("ffn_type") == "mptglu":
            return linear(activation(linear(x, prefix + "gate_proj"), **arguments) * up, prefix + "down_proj")
        return linear(activation(up, **arguments), prefix + "down_proj")

    x = weights["transformer.wte.weight"][list(tokens)]
    if config["learned_pos_emb"] and not options["alibi"]:
        x = x + weights["transformer.wpe.weight"][:length]
    for block in (f"transformer.blocks.{number}." for number in range(config["n_layers"])):
        x = x + attention(norm(x, block + "norm_1"), block + "attn.")
        x = x + feed_forward(norm(x, block + "norm_2"), block + "ffn.")
    head = "transformer.wte" if config.get("tie_word_embeddings", True) else "lm_head"
    scale = hidden**-0.5 if config["logit_scale"] == "inv_sqrt_d_model" else config["logit_scale"] or 1
    return linear(norm(x, "transformer.norm_f"), head) * scale
