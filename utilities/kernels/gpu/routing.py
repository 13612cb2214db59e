"""The Triton kernels that choose each row's experts, and sort those choices by expert.

Every shape depends only on the number of rows, and nothing waits for the device, so a CUDA graph can capture them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.product import Grouping
from utilities.kernels.interface import Routing

SORTED_BLOCK = 1024
LOWEST = tl.constexpr(-1e30)  # the rank of an expert that is a last resort. One that cannot be chosen has -inf


def route(logits: Tensor, routing: Routing, scale: float) -> tuple[Tensor, Tensor]:
    """Return the fp32 weights, times `scale`, and the numbers of each row's experts, both as [rows, top_k]."""
    weights = logits.new_empty(len(logits), routing.top_k, dtype=torch.float32)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    size = routing.experts // groups
    route_kernel[(len(logits),)](
        logits, routing.choice_bias, routing.expert_scales, weights, chosen, float(scale * routing.scale),
        float(routing.eps), SIGMOID=routing.sigmoid, RENORMALIZE=routing.renormalize, TOP_K=routing.top_k,
        TOP_GROUPS=routing.top_groups, GROUPS=groups, SIZE=size, BLOCK_K=triton.next_power_of_2(routing.top_k),
        BLOCK_GROUPS=triton.next_power_of_2(groups), BLOCK_SIZE=triton.next_power_of_2(size), num_warps=1,
    )  # fmt: skip
    return weights, chosen


def group_by_expert(chosen: Tensor, experts: int) -> Grouping:
    """Sort the choices in `chosen`, which holds the experts of each row as [rows, top_k]."""
    grouping = Grouping(chosen.new_empty(chosen.numel()), chosen.new_empty(experts + 1))
    group_kernel[(experts + 1,)](chosen, *grouping, chosen.numel(), BLOCK=SORTED_BLOCK)
    return grouping


@triton.jit
def route_kernel(
    logits, choice_bias, expert_scales, weights, chosen, scale, eps, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Choose one row's experts, which are in `GROUPS` of `SIZE`. Of two that rank alike, the first wins."""
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    exists = (group < GROUPS) & (member < SIZE)
    expert = tl.where(exists, group * SIZE + member, GROUPS * SIZE)
    scores = tl.load(logits + row * (GROUPS * SIZE) + expert, exists, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores if choice_bias is None else scores + tl.load(choice_bias + expert, exists, 0.0)
    # A padding row may hold NaN, and must still choose experts that exist.
    ranks = tl.where(exists, tl.where(ranks > LOWEST, ranks, LOWEST), float("-inf"))
    if GROUPS > 1:
        best = tl.max(ranks, 1, keep_dims=True)
        is_best = member == tl.min(tl.where(ranks == best, member, BLOCK_SIZE), 1, keep_dims=True)
        totals = best + tl.max(tl.where(is_best, float("-inf"), ranks), 1, keep_dims=True)
        for _ in range(TOP_GROUPS):
            totals = tl.where(group == first_highest(totals, group), float("-inf"), totals)
        ranks = tl.where(totals == float("-inf"), ranks, tl.minimum(ranks, LOWEST))

    k = tl.arange(0, BLOCK_K)
    choices, shares = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for index in range(TOP_K):
        winner = first_highest(ranks, expert)
        choices = tl.where(k == index, winner, choices)
        shares = tl.where(k == index, tl.sum(tl.where(expert == winner, scores, 0.0)), shares)
        ranks = tl.where(expert == winner, float("-inf"), ranks)
    if RENORMALIZE:
        shares /= tl.sum(shares) + eps
    if expert_scales is not None:
        shares *= tl.load(expert_scales + choices)
    tl.store(weights + row * TOP_K + k, shares * scale, k < TOP_K)
    tl.store(chosen + row * TOP_K + k, choices, k < TOP_K)


@triton.jit
def first_highest(values, numbers):
    """Return the lowest of the numbers whose value is the highest."""
    return tl.min(tl.where(values == tl.max(values), numbers, 1 << 30))


@triton.jit(do_not_specialize=["count"])
def group_kernel(chosen, choices, bounds, count, BLOCK: tl.constexpr):
    """List one expert's choices in order. It counts those of the experts before it, so it needs no other program."""
    expert = tl.program_id(0)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        earlier += tl.where(tl.load(chosen + choice, choice < count, expert) < expert, 1, 0)
    start = tl.sum(earlier)
    tl.store(bounds + expert, start)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        is_own = tl.where(tl.load(chosen + choice, choice < count, -1) == expert, 1, 0)
        tl.store(choices + start + tl.cumsum(is_own, 0) - 1, choice, is_own != 0)
        start += tl.sum(is_own)
