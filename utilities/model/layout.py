"""Reorder a checkpoint's QKV rows, so that the kernels need to know only one arrangement."""

from __future__ import annotations

import torch

from utilities.kernels.interface import Projection
from utilities.model.spec import DecoderSpec


def qkv_in_decoder_order(qkv: Projection, spec: DecoderSpec) -> Projection:
    if not (spec.layout.qkv_by_group or spec.layout.adjacent_pairs):
        return qkv
    attention = spec.attention
    rows = torch.arange(len(qkv.weight), device=qkv.weight.device).view(-1, attention.head_dim)  # [all heads, head_dim]
    if spec.layout.qkv_by_group:
        groups = rows.unflatten(0, (attention.kv_heads, -1))  # [kv_heads, queries + key + value, head_dim]
        rows = torch.cat([groups[:, :-2].flatten(0, 1), groups[:, -2], groups[:, -1]])
    if spec.layout.adjacent_pairs and spec.rope:
        # Queries and keys are permuted alike, which leaves their products as they were.
        turned = rows[: attention.heads + attention.kv_heads, : 2 * len(spec.rope.frequencies)]
        turned[:] = torch.cat([turned[:, 0::2], turned[:, 1::2]], dim=1)
    order = rows.flatten()
    return Projection(qkv.weight[order], None if qkv.bias is None else qkv.bias[order])
