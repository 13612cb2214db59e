"""Triton kernels that carry a state from token to token: the short convolution and the scan.

A program holds a piece of one sequence's state in registers, and takes it through that sequence's rows in order.
"""

import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.staging import DeviceStates
from utilities.kernels.interface import UNIT_LENGTH_EPS, Convolution, LayerCache, Scan

CHANNEL_BLOCK = 128
SCAN_BLOCK_ELEMENTS = 4096


def convolve(x: Tensor, convolution: Convolution, cache: LayerCache, states: DeviceStates) -> Tensor:
    """Return the convolution, before its activation. A graph's padding rows are zeros."""
    channels, _, taps = convolution.weight.shape
    out = x.new_zeros(x.shape)
    convolution_kernel[len(states.spans), triton.cdiv(channels, CHANNEL_BLOCK)](
        x, convolution.weight.contiguous(), convolution.bias, out, x.stride(0), *_state_arguments(cache, states),
        CHANNELS=channels, TAPS=taps, BLOCK_TAPS=triton.next_power_of_2(taps), BLOCK=CHANNEL_BLOCK,
        STRIPS=cache.tensor.shape[1], STRIP=cache.tensor.shape[2],
    )  # fmt: skip
    return out


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    strengths: Tensor | None,
    scan: Scan,
    cache: LayerCache,
    states: DeviceStates,
) -> Tensor:
    """Return the scan's outputs. A graph's padding rows are zeros."""
    out = values.new_zeros(values.shape)
    block_keys = triton.next_power_of_2(scan.key_dim)
    block_values = min(triton.next_power_of_2(scan.value_dim), SCAN_BLOCK_ELEMENTS // block_keys)
    scan_kernel[len(states.spans), scan.heads, triton.cdiv(scan.value_dim, block_values)](
        queries, keys, values, steps, strengths, scan.log_rates, scan.step_bias, scan.skip, out,
        queries.stride(0), keys.stride(0), values.stride(0), steps.stride(0),
        0 if strengths is None else strengths.stride(0), *_state_arguments(cache, states),
        HEADS=scan.heads, SHARING=scan.heads // scan.key_heads, KEY_DIM=scan.key_dim, VALUE_DIM=scan.value_dim,
        EPS=UNIT_LENGTH_EPS, QUERY_SCALE=scan.key_dim**-0.5, BLOCK_KEYS=block_keys, BLOCK_VALUES=block_values,
        STRIPS=cache.tensor.shape[1], STRIP=cache.tensor.shape[2],
    )  # fmt: skip
    return out


def _state_arguments(cache: LayerCache, states: DeviceStates) -> tuple[Tensor | int, ...]:
    return cache.tensor, cache.tensor.stride(1), cache.offset, states.spans, states.saved, states.pages


@triton.jit
def _locate(memory, strip_stride, pages, element, inside, STRIPS: tl.constexpr, STRIP: tl.constexpr):
    """Return the addresses of some elements of the state that has these pages. A page is a strip of each KV tensor."""
    page = tl.load(pages + element // (STRIPS * STRIP), inside, 0).to(tl.int64)
    strip = (element // STRIP % STRIPS).to(tl.int64)
    return memory + strip * strip_stride + page * STRIP + element % STRIP


@triton.jit
def _load_state(memory, strip_stride, pages, loaded, element, inside, STRIPS: tl.constexpr, STRIP: tl.constexpr):
    state = tl.zeros(element.shape, tl.float32)
    if loaded >= 0:
        state = tl.load(_locate(memory, strip_stride, pages + loaded, element, inside, STRIPS, STRIP), inside, 0.0)
    tl.debug_barrier()  # another of the program's threads may be the one to overwrite an element
    return state


@triton.jit(do_not_specialize=["offset"])
def convolution_kernel(
    x, weight, bias, out, x_stride, memory, strip_stride, offset, spans, saved_states, pages,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK: tl.constexpr,
    STRIPS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """The state is the last inputs, as a ring: that of position p is in slot p % TAPS."""
    span = spans + tl.program_id(0) * 4
    first_row, tokens, first_position = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    if tokens == 0:  # a graph's padding
        return
    channel, slot = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_TAPS)[:, None]
    is_channel = channel < CHANNELS
    inside = (slot < TAPS) & is_channel[None, :]
    element = offset + slot * CHANNELS + channel[None, :]
    inputs = _load_state(memory, strip_stride, pages, tl.load(span + 3), element, inside, STRIPS, STRIP)

    for token in range(tokens):
        row, newest = first_row + token, (first_position + token) % TAPS
        new_input = tl.load(x + row * x_stride + channel, is_channel, 0.0).to(tl.float32)
        inputs = tl.where(slot == newest, new_input[None, :], inputs)
        tap = (slot + TAPS - 1 - newest) % TAPS
        total = tl.sum(inputs * tl.load(weight + channel[None, :] * TAPS + tap, inside, 0.0), 0)
        if bias is not None:
            total += tl.load(bias + channel, is_channel, 0.0)
        tl.store(out + row * CHANNELS + channel, total, is_channel)
        saved = tl.load(saved_states + row)
        if saved >= 0:
            tl.store(_locate(memory, strip_stride, pages + saved, element, inside, STRIPS, STRIP), inputs, inside)


@triton.jit(do_not_specialize=["offset"])
def scan_kernel(
    queries, keys, values, steps, strengths, log_rates, step_bias, skip, out,
    query_stride, key_stride, value_stride, step_stride, strength_stride,
    memory, strip_stride, offset, spans, saved_states, pages,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr, QUERY_SCALE: tl.constexpr, BLOCK_KEYS: tl.constexpr, BLOCK_VALUES: tl.constexpr,
    STRIPS: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """There is one program per sequence, head and block of the values. A head's state is [values, keys]."""
    span, head = spans + tl.program_id(0) * 4, tl.program_id(1)
    first_row, tokens = tl.load(span).to(tl.int64), tl.load(span + 1)
    if tokens == 0:  # a graph's padding
        return
    key_dim, value_dim = tl.arange(0, BLOCK_KEYS), tl.program_id(2) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    is_key, is_value = key_dim < KEY_DIM, value_dim < VALUE_DIM
    key_column, value_column = head // SHARING * KEY_DIM + key_dim, head * VALUE_DIM + value_dim
    inside = is_value[:, None] & is_key[None, :]
    element = offset + value_column[:, None] * KEY_DIM + key_dim[None, :]
    state = _load_state(memory, strip_stride, pages, tl.load(span + 3), element, inside, STRIPS, STRIP)
    rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)

    for token in range(tokens):
        row = first_row + token
        query = tl.load(queries + row * query_stride + key_column, is_key, 0.0).to(tl.float32)
        key = tl.load(keys + row * key_stride + key_column, is_key, 0.0).to(tl.float32)
        value = tl.load(values + row * value_stride + value_column, is_value, 0.0).to(tl.float32)
        step = tl.load(steps + row * step_stride + head).to(tl.float32) + bias
        # Softplus. The logarithm of 1 and a little would lose most of the little.
        power = tl.exp(-tl.abs(step))
        series = power * (1 - power * (0.5 - power / 3))
        step = tl.maximum(step, 0.0) + tl.where(power < 0.01, series, tl.log(1 + power))
        state *= tl.exp(-rate * step)
        if strengths is not None:
            query *= tl.rsqrt(tl.sum(query * query) + EPS) * QUERY_SCALE
            key *= tl.rsqrt(tl.sum(key * key) + EPS)
            strength = tl.sigmoid(tl.load(strengths + row * strength_stride + head).to(tl.float32))
            update = strength * (value - tl.sum(state * key[None, :], 1))
        else:
            update = step * value
        state += update[:, None] * key[None, :]
        result = tl.sum(state * query[None, :], 1)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + row * (HEADS * VALUE_DIM) + value_column, result, is_value)
        saved = tl.load(saved_states + row)
        if saved >= 0:
            tl.store(_locate(memory, strip_stride, pages + saved, element, inside, STRIPS, STRIP), state, inside)
