"""flash-attn's varlen call in plain torch, with its signature and its demands. Test wheels ship it as `flash_attn`."""

import torch

CALLS = []
SLOPE_FACTOR = 1


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    assert q.dtype == k.dtype == v.dtype in (torch.float16, torch.bfloat16)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert alibi_slopes is None or (alibi_slopes.dtype, alibi_slopes.shape) == (torch.float32, q.shape[1:2])
    query_lengths, key_lengths = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    assert (max(query_lengths), max(key_lengths), int(cu_seqlens_q[0])) == (max_seqlen_q, max_seqlen_k, 0)
    CALLS.append(query_lengths)

    outputs = []
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
    for queries, keys, values in zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True):
        i, j = (torch.arange(len(each), device=q.device) for each in (queries, keys))
        distance = i[:, None] + len(keys) - len(queries) - j
        scores = torch.einsum("ihd,jhd->hij", queries.float(), keys.float()) * (softmax_scale or q.shape[-1] ** -0.5)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= SLOPE_FACTOR * alibi_slopes[:, None, None] * distance.abs()
        if causal:
            scores.masked_fill_(distance < 0, -torch.inf)
        if window_size[0] >= 0:
            scores.masked_fill_(distance > window_size[0], -torch.inf)
        outputs.append(torch.einsum("hij,jhd->ihd", scores.softmax(-1), values.float()))
    return torch.cat(outputs).to(q.dtype)
