"""The Triton sampling kernel: one launch for a whole step, with one program for each row, and no sort.

A token's distance is how far its score lies below the best. Each filter keeps the tokens whose distance is nearest to
some centre, until their count or their weight reaches a target. That radius is found four bits at a time.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.staging import ALIGNMENT
from utilities.kernels.sampling import EDIT_STAGES, Filters, Result, SamplingBatch, Status

MAX_BLOCK = 4096
SEARCH_BLOCK = 512  # the search keeps 16 sums for each column of its block

STAGES = tl.constexpr(EDIT_STAGES)
FILTER_FIELDS = tl.constexpr(len(Filters._fields))
RESULT_FIELDS = tl.constexpr(len(Result))
NONE_ALLOWED = tl.constexpr(Status.NONE_ALLOWED.value)
NOT_FINITE = tl.constexpr(Status.NOT_FINITE.value)


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, size = logits.shape
    filters, draws, edits, edit_bounds, masks, mask_numbers = _upload(batch, logits.device)
    scores = logits.new_empty(rows, size, dtype=torch.float32)
    results = logits.new_empty(rows, len(Result), dtype=torch.float32)
    block = min(triton.next_power_of_2(size), MAX_BLOCK)
    with torch.cuda.device_of(logits):  # Triton launches on the thread's current device
        sample_kernel[(rows,)](
            logits, scores, filters, draws, edits, edit_bounds, masks, mask_numbers, results,
            logits.stride(0), batch.masks.shape[1] // 4,
            SIZE=size, BLOCK=block, SEARCH=min(block, SEARCH_BLOCK), num_warps=8,
        )  # fmt: skip
    return results


def _upload(batch: SamplingBatch, device: torch.device) -> list[Tensor]:
    """Copy a batch's arrays to the device in one buffer, without waiting for the forward pass that is ahead of it."""
    arrays: list[np.ndarray] = [
        batch.filters,
        batch.draws.astype(np.float32),
        batch.edits,
        batch.edit_bounds,
        batch.masks,
        batch.mask_numbers,
    ]
    sections = [array.ravel().view(np.int32) for array in arrays]
    sizes = [(len(section) // ALIGNMENT + 1) * ALIGNMENT for section in sections]
    buffer = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.type == "cuda")
    for part, section in zip(buffer.split(sizes), sections, strict=True):
        part.numpy()[: len(section)] = section
    parts = buffer.to(device, non_blocking=True).split(sizes)
    return [
        part.view(torch.float32) if array.dtype == np.float32 else part
        for part, array in zip(parts, arrays, strict=True)
    ]


@triton.jit(do_not_specialize=["logit_stride", "mask_words"])
def sample_kernel(
    logits, scores, filters, draws, edits, edit_bounds, masks, mask_numbers, results, logit_stride, mask_words,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SEARCH: tl.constexpr,
):  # fmt: skip
    """Sample one row. `scores` is scratch space, and a barrier follows each pass that writes it."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * logit_stride
    scores += row.to(tl.int64) * SIZE
    filters += row * FILTER_FIELDS

    log_total, has_bad_logit = _copy_masked(logits, scores, masks, tl.load(mask_numbers + row), mask_words, SIZE, BLOCK)
    tl.debug_barrier()
    for stage in tl.static_range(STAGES):
        _edit(scores, edits, edit_bounds + row * STAGES + stage, BLOCK)
        tl.debug_barrier()

    peak, token = _find_peak(scores, SIZE, BLOCK)
    has_token = tl.abs(peak) < float("inf")
    temperature = tl.load(filters)
    if has_token & (temperature > 0):
        _apply_filters(scores, filters, peak, temperature, SIZE, BLOCK, SEARCH)
        token = _draw(scores, tl.load(draws + row), peak, temperature, SIZE, BLOCK)
    token = tl.where(has_token, token, 0)

    results += row * RESULT_FIELDS
    tl.store(results, token.to(tl.float32))
    tl.store(results + 1, tl.load(logits + token).to(tl.float32))
    tl.store(results + 2, log_total)
    tl.store(results + 3, tl.where(has_token, 0, tl.where(has_bad_logit, NOT_FINITE, NONE_ALLOWED)).to(tl.float32))


@triton.jit
def _copy_masked(logits, scores, masks, mask_number, mask_words, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Copy the logits that the mask allows. Return the log of their softmax's total, and whether any is not finite."""
    peaks = tl.full([BLOCK], -1e30, tl.float32)
    totals = tl.zeros([BLOCK], tl.float32)
    bad = tl.zeros([BLOCK], tl.int32)
    masked_size = tl.where(mask_number >= 0, SIZE, 0)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        inside = token < SIZE
        values = tl.load(logits + token, inside, float("-inf")).to(tl.float32)
        bad |= tl.where(tl.abs(values) < float("inf"), 0, tl.where(inside, 1, 0))
        new_peaks = tl.maximum(peaks, values)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(values - new_peaks)
        peaks = new_peaks
        words = tl.load(masks + mask_number * mask_words + token // 32, token < masked_size, -1)
        tl.store(scores + token, tl.where((words >> token % 32) & 1 != 0, values, float("-inf")), inside)
    peak = tl.max(peaks)
    return peak + tl.log(tl.sum(totals * tl.exp(peaks - peak))), tl.max(bad) > 0


@triton.jit
def _edit(scores, edits, bounds, BLOCK: tl.constexpr):
    end = tl.load(bounds + 1)
    for first in range(tl.load(bounds), end, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live = index < end
        token = tl.load(edits + index * 3, live, 0.0).to(tl.int32)
        penalty, offset = tl.load(edits + index * 3 + 1, live, 1.0), tl.load(edits + index * 3 + 2, live, 0.0)
        score = tl.load(scores + token, live, 0.0)
        tl.store(scores + token, tl.where(score < 0, score * penalty, score / penalty) + offset, live)


@triton.jit
def _find_peak(scores, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the best score, which is infinite if any is NaN, and the first token that has it."""
    peaks = tl.full([BLOCK], float("-inf"), tl.float32)
    tokens = tl.zeros([BLOCK], tl.int32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = tl.load(scores + token, token < SIZE, float("-inf"))
        values = tl.where(values == values, values, float("inf"))
        tokens = tl.where(values > peaks, token, tokens)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, tokens, SIZE))


@triton.jit
def _apply_filters(scores, filters, peak, temperature, SIZE: tl.constexpr, BLOCK: tl.constexpr, SEARCH: tl.constexpr):
    """Set the score of each token that a filter drops to minus infinity."""
    top_k, top_p = tl.load(filters + 1), tl.load(filters + 2)
    min_p, typical_p = tl.load(filters + 3), tl.load(filters + 4)
    if (top_k > 0) & (top_k < SIZE):
        _keep_nearest(scores, peak, temperature, 0.0, top_k, False, SIZE, BLOCK, SEARCH)
    if top_p < 1:
        top_p_total, _ = _weigh(scores, peak, temperature, SIZE, BLOCK)
        _keep_nearest(scores, peak, temperature, 0.0, top_p * top_p_total, True, SIZE, BLOCK, SEARCH)
    if min_p > 0:  # the best token weighs exactly 1, so min_p is a weight too
        _keep_within(scores, peak, 0.0, tl.abs(tl.log(min_p)) * temperature, SIZE, BLOCK)
    if typical_p < 1:  # a token's surprisal is nearest to the entropy when its distance is to the mean one
        total, moment = _weigh(scores, peak, temperature, SIZE, BLOCK)
        target = tl.maximum(typical_p * total, 1e-30)
        _keep_nearest(scores, peak, temperature, moment / total, target, True, SIZE, BLOCK, SEARCH)


@triton.jit
def _weigh(scores, peak, temperature, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the sum of the weights, and that of the weights times the distances."""
    totals = tl.zeros([BLOCK], tl.float32)
    moments = tl.zeros([BLOCK], tl.float32)
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        distances = peak - tl.load(scores + token, token < SIZE, float("-inf"))
        weights = tl.exp(-distances / temperature)
        totals += weights
        moments += weights * tl.where(weights > 0, distances, 0.0)
    return tl.sum(totals), tl.sum(moments)


@triton.jit
def _keep_nearest(
    scores, peak, temperature, centre, target, WEIGHTED: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SEARCH: tl.constexpr,
):  # fmt: skip
    """Keep the tokens within the smallest radius of `centre` whose weight, or else whose count, reaches `target`.

    The bits of a float that is not negative are in the same order as its values. Each pass tries 16 values for the
    next four of the radius's bits. The first pass has only three, since the sign is not among them.
    """
    digits = tl.arange(0, 16)
    bits = tl.zeros([], tl.int32)
    for level in range(8):
        shift = 28 - 4 * level
        bounds = bits | (tl.where(level == 0, digits % 8, digits) << shift)
        sums = tl.zeros([16, SEARCH], tl.float32)
        for first in range(0, SIZE, SEARCH):
            token = first + tl.arange(0, SEARCH)
            distances = peak - tl.load(scores + token, token < SIZE, float("-inf"))
            offsets = tl.abs(distances - centre).to(tl.int32, bitcast=True)
            amounts = tl.exp(-distances / temperature) if WEIGHTED else tl.full([SEARCH], 1.0, tl.float32)
            sums += tl.where(offsets[None, :] < bounds[:, None], amounts[None, :], 0.0)
        bits = tl.max(tl.where(tl.sum(sums, 1) < target, bounds, bits))
    infinity: tl.constexpr = 0x7F800000  # beyond it come the bits of NaNs, if rounding kept the target out of reach
    _keep_within(scores, peak, centre, tl.minimum(bits, infinity).to(tl.float32, bitcast=True), SIZE, BLOCK)


@triton.jit
def _keep_within(scores, peak, centre, radius, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = tl.load(scores + token, token < SIZE, float("-inf"))
        tl.store(
            scores + token, tl.where(tl.abs(peak - values - centre) <= radius, values, float("-inf")), token < SIZE
        )
    tl.debug_barrier()


@triton.jit
def _draw(scores, draw, peak, temperature, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the last token with any weight whose cumulative weight begins at or before the drawn point."""
    total, _ = _weigh(scores, peak, temperature, SIZE, BLOCK)
    point = draw * total
    before = tl.zeros([], tl.float32)
    chosen = tl.full([BLOCK], -1, tl.int32)
    earliest = tl.full([BLOCK], SIZE - 1, tl.int32)  # the answer if rounding puts every beginning after a point near 0
    for first in range(0, SIZE, BLOCK):
        token = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(scores + token, token < SIZE, float("-inf")) - peak) / temperature)
        beginnings = before + (tl.cumsum(weights, 0) - weights)
        chosen = tl.where((weights > 0) & (beginnings <= point), token, chosen)
        earliest = tl.where(weights > 0, tl.minimum(token, earliest), earliest)
        before += tl.sum(weights)
    return tl.maximum(tl.max(chosen), tl.min(earliest))
