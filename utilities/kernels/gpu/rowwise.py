"""Triton kernels that treat each token by itself: the norms, the activations and the KV write."""

import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.interface import SWIGLU_LIMIT, Activation, Attention, Norm

ACTIVATION_BLOCK = 1024
LIMIT = tl.constexpr(SWIGLU_LIMIT)


def normalise(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return `x + residual` and its norm, computed in one pass."""
    size = norm.run_size
    block = triton.next_power_of_2(size)
    out = x.new_empty(x.shape)
    total = x if residual is None else x.new_empty(x.shape)
    if residual is not None:
        residual = residual.contiguous()  # a quantized embedding's rows may be a view into padded ones
    norm_kernel[len(x), x.shape[1] // size](
        x, residual, total, out, norm.weight, norm.bias, x.stride(0), norm.eps,
        SIZE=size, GROUPS=norm.groups, BLOCK=block, SUBTRACT_MEAN=norm.subtract_mean,
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip
    return total, out


@triton.jit
def norm_kernel(
    x, residual, total, out, weight, bias, x_stride, eps,
    SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr, SUBTRACT_MEAN: tl.constexpr,
):  # fmt: skip
    """Normalise one run of SIZE columns. Only `x` may be a view into wider rows."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    dense = (row * tl.num_programs(1) + run) * SIZE + column
    in_weight = run % GROUPS * SIZE + column

    values = tl.load(x + row * x_stride + run * SIZE + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + dense, inside, 0.0).to(tl.float32)
        tl.store(total + dense, values, inside)
    if SUBTRACT_MEAN:
        values = tl.where(inside, values - tl.sum(values) / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + in_weight, inside, 0.0)
    if bias is not None:
        values += tl.load(bias + in_weight, inside, 0.0)
    tl.store(out + dense, values, inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Apply the activation. Each row of a gated `x` holds the gates, and then the values that they multiply."""
    width = x.shape[1] // (2 if gated else 1)
    out = x.new_empty(len(x), width)
    activation_kernel[len(x), triton.cdiv(width, ACTIVATION_BLOCK)](
        x, out, x.stride(0), width, ACTIVATION=activation, GATED=gated, BLOCK=ACTIVATION_BLOCK
    )
    return out


@triton.jit
def activation_kernel(x, out, x_stride, width, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if ACTIVATION == "relu":
        values = tl.maximum(values, 0.0)
    elif ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.70710678)
    elif ACTIVATION == "gelu_tanh":
        values *= tl.sigmoid(1.59576912 * (values + 0.044715 * values * values * values))
    elif ACTIVATION == "quick_gelu":
        values *= tl.sigmoid(1.702 * values)
    elif ACTIVATION == "mish":
        values *= 2 * tl.sigmoid(2 * tl.log(1 + tl.exp(tl.minimum(values, 20.0)))) - 1
    elif ACTIVATION == "elu":
        values = tl.where(values > 0, values, tl.exp(tl.minimum(values, 0.0)) - 1)
    elif ACTIVATION == "leaky_relu":
        values = tl.where(values > 0, values, 0.01 * values)
    elif ACTIVATION == "relu6":
        values = tl.minimum(tl.maximum(values, 0.0), 6.0)
    elif ACTIVATION == "hardswish":
        values *= tl.minimum(tl.maximum(values + 3, 0.0), 6.0) / 6
    elif ACTIVATION == "sigmoid":
        values = tl.sigmoid(values)
    elif ACTIVATION == "tanh":
        values = 2 * tl.sigmoid(2 * values) - 1
    elif ACTIVATION == "relu2":
        values *= tl.maximum(values, 0.0)
    elif ACTIVATION == "swiglu_oai":
        values = tl.minimum(values, LIMIT)
        values *= tl.sigmoid(1.702 * values)
    if GATED:
        gated = tl.load(x + row * x_stride + width + column, inside, 0.0).to(tl.float32)
        if ACTIVATION == "swiglu_oai":
            gated = tl.minimum(tl.maximum(gated, -LIMIT), LIMIT) + 1
        values *= gated
    tl.store(out + row * width + column, values, inside)


def rotate_and_store(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rotation: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    attention: Attention,
) -> Tensor:
    """Write each token's key and value to its slot, and return the queries as RoPE leaves them."""
    group = attention.queries_per_kv_head
    rotated = queries if rotation is None else queries.new_empty(queries.shape)
    store_kernel[len(keys), attention.kv_heads](
        queries, keys, values, rotation, rotated, cache[0], cache[1], slots,
        queries.stride(0), keys.stride(0), values.stride(0),
        KV_HEADS=attention.kv_heads, GROUP=group, HEAD_DIM=attention.head_dim, SLOT_STRIDE=cache.stride(1),
        PAIRS=0 if rotation is None else rotation.shape[1] // 2,
        BLOCK_GROUP=triton.next_power_of_2(group), BLOCK_DIM=triton.next_power_of_2(attention.head_dim),
    )  # fmt: skip
    return rotated


@triton.jit
def store_kernel(
    queries, keys, values, rotation, rotated_queries, key_cache, value_cache, slots,
    query_stride, key_stride, value_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, SLOT_STRIDE: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """Rotate and store one token's KV head, and rotate the query heads that share it."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim = tl.arange(0, BLOCK_DIM)
    inside = dim < HEAD_DIM
    key_head = keys + row * key_stride + kv_head * HEAD_DIM
    key = tl.load(key_head + dim, inside, 0.0).to(tl.float32)

    if rotation is not None:
        rotates, partner = dim < 2 * PAIRS, (dim + PAIRS) % (2 * PAIRS)
        angle = rotation + row * 2 * PAIRS + dim % PAIRS
        cosine = tl.load(angle, rotates, 1.0)
        sine = tl.load(angle + PAIRS, rotates, 0.0) * tl.where(dim < PAIRS, -1.0, 1.0)
        key = key * cosine + tl.load(key_head + partner).to(tl.float32) * sine

        member = tl.arange(0, BLOCK_GROUP)[:, None]
        head, live = kv_head * GROUP + member, (member < GROUP) & inside[None, :]
        query_heads = queries + row * query_stride + head * HEAD_DIM  # [group, 1]
        query = tl.load(query_heads + dim[None, :], live, 0.0).to(tl.float32) * cosine[None, :]
        query += tl.load(query_heads + partner[None, :], live, 0.0).to(tl.float32) * sine[None, :]
        tl.store(rotated_queries + (row * KV_HEADS * GROUP + head) * HEAD_DIM + dim[None, :], query, live)

    slot = tl.load(slots + row).to(tl.int64)
    if slot >= 0:  # a graph's padding rows have no slot
        value = tl.load(values + row * value_stride + kv_head * HEAD_DIM + dim, inside, 0.0)
        stored = slot * SLOT_STRIDE + kv_head * HEAD_DIM + dim
        tl.store(key_cache + stored, key, inside)
        tl.store(value_cache + stored, value, inside)
