"""The Triton sampling kernels. Each row is cut into slices, a program takes one of them, and nothing is sorted.

A program leaves its slice's peak or sums in memory, and every program of the next launch adds up those of its row. So
no program waits for another, there are no atomics, and the same batch always gives the same tokens. A step launches
only what its rows' filters need, while the GPU is still busy with the forward pass.

A token's distance is how far its score lies below the best. Each filter keeps the tokens whose distance is nearest to
some centre, until their count or their weight reaches a target. That radius is found four bits at a time, since the
bits of a float that is not negative are in the same order as its values.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from utilities.kernels.gpu.gpu_info import INTERPRETER, GpuInfo, find_gpu, interpreter_is_on
from utilities.kernels.gpu.staging import ALIGNMENT
from utilities.kernels.gpu.tuning import choose_tile
from utilities.kernels.sampling import EDIT_STAGES, Filters, Result, SamplingBatch, Status

MAX_SLICES = 256  # of a row

LEVELS = tl.constexpr(8)  # of a search, each of which finds one hexadecimal digit
DIGITS = tl.constexpr(16)
STAGES = tl.constexpr(EDIT_STAGES)
FILTER_FIELDS = tl.constexpr(len(Filters._fields))
TOP_K, TOP_P, MIN_P, TYPICAL_P = (
    tl.constexpr(Filters._fields.index(name)) for name in ("top_k", "top_p", "min_p", "typical_p")
)
RESULT_FIELDS = tl.constexpr(len(Result))
NONE_ALLOWED = tl.constexpr(Status.NONE_ALLOWED.value)
NOT_FINITE = tl.constexpr(Status.NOT_FINITE.value)
# A slice's summary has its best score, the first token with that, the peak and the softmax total of its logits, and
# whether any of those is not finite.
PEAK, BEST_TOKEN, LOGIT_PEAK, LOGIT_TOTAL, HAS_BAD_LOGIT, SUMMARY_FIELDS = map(tl.constexpr, range(6))
# A slice's record of a search has a sum for each next digit, the radius's bits so far, what is left of the target, and
# the centre. That is passed on, since another kernel might add it up in another order.
BITS, TARGET, CENTRE, SEARCH_FIELDS = map(tl.constexpr, (16, 17, 18, 32))


@dataclass(frozen=True)
class Sample:
    """A problem for these kernels, as a table of tuned tiles names it."""

    vocabulary: int


@dataclass(frozen=True)
class SampleTile:
    block: int  # the tokens that a program takes at a time
    warps: int
    programs_per_multiprocessor: int


GPU_TILE = SampleTile(512, 4, 16)
INTERPRETER_TILE = SampleTile(4096, 4, 8)  # there, a program costs the same whatever its size


def sample(logits: Tensor, batch: SamplingBatch) -> Tensor:
    rows, size = logits.shape
    gpu = _find_gpu(logits.device)
    tile = _choose_tile(size, gpu)
    block = min(tile.block, triton.next_power_of_2(size))
    blocks = triton.cdiv(size, block)
    max_slices = min(triton.next_power_of_2(blocks), MAX_SLICES)
    wanted_slices = min(triton.cdiv(tile.programs_per_multiprocessor * gpu.multiprocessors, rows), max_slices)
    slice_blocks = triton.cdiv(blocks, wanted_slices)
    slices = triton.cdiv(blocks, slice_blocks)
    grid, sizes = (rows * slices,), (slices, slice_blocks)
    constants = {"SIZE": size, "BLOCK": block, "SLICES": max_slices, "num_warps": tile.warps}

    filters, draws, edits, edit_bounds, masks, mask_numbers = _upload(batch, logits.device)
    logits = logits.contiguous()  # so that the kernels know each row's alignment
    scores = logits.new_empty(rows, size, dtype=torch.float32)
    summaries = scores.new_empty(rows, SUMMARY_FIELDS.value, slices)
    weights = scores.new_empty(rows, 2, slices)  # of the kept tokens: their sum, and the sum of each times its distance
    # A launch writes one of these while its slower programs are still reading the other.
    records, next_records = scores.new_empty(2, rows, slices, SEARCH_FIELDS.value)
    results = scores.new_empty(rows, len(Result))
    common = scores, filters, summaries, weights, *sizes
    with torch.cuda.device_of(logits):  # Triton launches on the thread's current device
        mask_words = batch.masks.shape[1] // 4
        score_kernel[grid](
            logits, scores, summaries, edits, edit_bounds, masks, mask_numbers, mask_words, *sizes, **constants
        )
        for which, levels in _list_filters(batch, size):
            for level in range(levels):
                search_kernel[grid](*common, records, next_records, which, level, **constants)
                records, next_records = next_records, records
            keep_kernel[grid](*common, records, which, **constants)
        draw_kernel[(rows,)](*common, logits, draws, results, **constants)
    return results


@cache
def _find_gpu(device: torch.device) -> GpuInfo:
    return (find_gpu(device.index) if device.type == "cuda" else None) or INTERPRETER


def _choose_tile(vocabulary: int, gpu: GpuInfo) -> SampleTile:
    default = INTERPRETER_TILE if interpreter_is_on() else GPU_TILE
    changes = [{"programs_per_multiprocessor": 4}, {"programs_per_multiprocessor": 32}, {"block": 1024, "warps": 8}]
    return choose_tile(Sample(vocabulary), default, (replace(default, **change) for change in changes), gpu)


def _list_filters(batch: SamplingBatch, size: int) -> list[tuple[int, int]]:
    """Return the filters to apply, each with the levels of its search. Top-p's turn also applies min-p and weighs."""
    sampled = batch.filters[batch.filters[:, 0] > 0]
    top_k, top_p, typical_p = (sampled[:, which.value] for which in (TOP_K, TOP_P, TYPICAL_P))
    filters = [
        (TOP_K.value, LEVELS.value, ((top_k > 0) & (top_k < size)).any()),
        (TOP_P.value, LEVELS.value if (top_p < 1).any() else 0, len(sampled) > 0),
        (TYPICAL_P.value, LEVELS.value, (typical_p < 1).any()),
    ]
    return [(which, levels) for which, levels, is_needed in filters if is_needed]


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


@triton.jit(do_not_specialize=["mask_words", "slices", "slice_blocks"])
def score_kernel(
    logits, scores, summaries, edits, edit_bounds, masks, mask_numbers, mask_words, slices, slice_blocks,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Write one slice's scores, which are its logits after the mask and the edits, and its summary."""
    row, own = tl.program_id(0) // slices, tl.program_id(0) % slices
    begin, end = own * slice_blocks * BLOCK, tl.minimum((own + 1) * slice_blocks * BLOCK, SIZE)
    logits += row.to(tl.int64) * SIZE
    scores += row.to(tl.int64) * SIZE
    summary = summaries + row * SUMMARY_FIELDS * slices + own
    mask_number = tl.load(mask_numbers + row)

    peaks = tl.full([BLOCK], -1e30, tl.float32)
    totals, bad = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for first in range(begin, end, BLOCK):
        token = first + tl.arange(0, BLOCK)
        inside = token < SIZE
        values = tl.load(logits + token, inside, float("-inf")).to(tl.float32)
        bad = tl.where(inside, tl.where(tl.abs(values) < float("inf"), bad, 1.0), bad)
        new_peaks = tl.maximum(peaks, values)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(values - new_peaks)
        peaks = new_peaks
        if mask_number >= 0:
            words = tl.load(masks + mask_number * mask_words + token // 32, inside, 0)
            values = tl.where((words >> token % 32) & 1 != 0, values, float("-inf"))
        tl.store(scores + token, values, inside)
    logit_peak = tl.max(peaks)
    tl.store(summary + LOGIT_PEAK * slices, logit_peak)
    tl.store(summary + LOGIT_TOTAL * slices, tl.sum(totals * tl.exp(peaks - logit_peak)))
    tl.store(summary + HAS_BAD_LOGIT * slices, tl.max(bad))
    tl.debug_barrier()  # other threads read those scores

    for stage in range(row * STAGES, (row + 1) * STAGES):
        last_edit = tl.load(edit_bounds + stage + 1)
        for first in range(tl.load(edit_bounds + stage), last_edit, BLOCK):
            index = first + tl.arange(0, BLOCK)
            token = tl.load(edits + index * 3, index < last_edit, -1.0).to(tl.int32)
            live = (token >= begin) & (token < end)
            penalty, offset = tl.load(edits + index * 3 + 1, live, 1.0), tl.load(edits + index * 3 + 2, live, 0.0)
            score = tl.load(scores + token, live, 0.0)
            tl.store(scores + token, tl.where(score < 0, score * penalty, score / penalty) + offset, live)
        tl.debug_barrier()

    peaks, tokens = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], 0, tl.int32)
    for first in range(begin, end, BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = tl.load(scores + token, token < SIZE, float("-inf"))
        values = tl.where(values == values, values, float("inf"))  # so a NaN leaves the row with no token
        tokens = tl.where(values > peaks, token, tokens)
        peaks = tl.maximum(peaks, values)
    peak = tl.max(peaks)
    tl.store(summary + PEAK * slices, peak)
    tl.store(summary + BEST_TOKEN * slices, tl.min(tl.where(peaks == peak, tokens, SIZE)).to(tl.float32))


@triton.jit(do_not_specialize=["slices", "slice_blocks", "which", "level"])
def search_kernel(
    scores, filters, summaries, weights, slices, slice_blocks, records, next_records, which, level,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Take the tokens of one slice whose offsets begin with the radius's digits so far, and sum them by their next."""
    row, own = tl.program_id(0) // slices, tl.program_id(0) % slices
    temperature, target = tl.load(filters + row * FILTER_FIELDS), tl.load(filters + row * FILTER_FIELDS + which)
    if (temperature <= 0) | tl.where(which == TOP_K, (target <= 0) | (target >= SIZE), target >= 1):
        return
    each = tl.arange(0, SLICES)
    peak = tl.max(tl.load(summaries + (row * SUMMARY_FIELDS + PEAK) * slices + each, each < slices, float("-inf")))
    if tl.abs(peak) == float("inf"):
        return
    begin, end = own * slice_blocks * BLOCK, tl.minimum((own + 1) * slice_blocks * BLOCK, SIZE)
    scores += row.to(tl.int64) * SIZE

    bits, centre = tl.full([], 0, tl.int32), tl.full([], 0, tl.float32)
    if level > 0:
        bits, target, centre, own_sum = _choose_digit(records, row, own, slices, which, level - 1, SLICES)
        end = tl.where(own_sum > 0, end, begin)  # after a few levels, most slices have no token left
    elif which == TYPICAL_P:  # a token's surprisal is nearest to the entropy when its distance is to the mean one
        totals = weights + row * 2 * slices + each
        centre = tl.sum(tl.load(totals + slices, each < slices, 0.0)) / tl.sum(tl.load(totals, each < slices, 0.0))

    shift, digits = 28 - 4 * level, tl.arange(0, DIGITS)
    sums = tl.full([DIGITS, BLOCK], 0, tl.float32)
    for first in range(begin, end, BLOCK):
        token = first + tl.arange(0, BLOCK)[None, :]
        distances = peak - tl.load(scores + token, token < SIZE, float("-inf"))
        digit = (tl.abs(distances - centre).to(tl.int32, bitcast=True) >> shift) - (bits >> shift)
        counts = tl.where(distances < float("inf"), 1.0, 0.0)
        amounts = tl.where(which == TOP_K, counts, tl.exp(-distances / temperature))
        sums = tl.where(digit == digits[:, None], sums + amounts, sums)
    record = next_records + tl.program_id(0) * SEARCH_FIELDS
    tl.store(record + digits, tl.sum(sums, 1))
    tl.store(record + BITS, bits.to(tl.float32, bitcast=True))
    tl.store(record + TARGET, target)
    tl.store(record + CENTRE, centre)


@triton.jit
def _choose_digit(records, row, own, slices, which, level, SLICES: tl.constexpr):
    """Finish a level of a search, with the first digit at which the row's sums reach the target.

    Return the radius's bits, what is left of the target, the centre, and this slice's own sum for that digit.
    """
    each, digits = tl.arange(0, SLICES)[:, None], tl.arange(0, DIGITS)
    records += row * slices * SEARCH_FIELDS
    sums = tl.sum(tl.load(records + each * SEARCH_FIELDS + digits[None, :], each < slices, 0.0), 0)
    record = records + own * SEARCH_FIELDS
    target = tl.load(record + TARGET)
    if (level == 0) & (which != TOP_K):  # the target began as a share of the total
        target *= tl.sum(sums)
    # Take the last digit with any tokens whose sum begins below the target, so that rounding cannot pass them all.
    before = tl.sum(tl.where(digits[:, None] < digits[None, :], sums[:, None], 0.0), 0)
    digit = tl.max(tl.where((sums > 0) & ((before < target) | (before == 0)), digits, 0))
    target -= tl.sum(tl.where(digits == digit, before, 0.0))
    bits = tl.load(record + BITS).to(tl.int32, bitcast=True) | (digit << (28 - 4 * level))
    return bits, target, tl.load(record + CENTRE), tl.load(record + digit)


@triton.jit(do_not_specialize=["slices", "slice_blocks", "which"])
def keep_kernel(
    scores, filters, summaries, weights, slices, slice_blocks, records, which,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Set the scores of one slice's tokens beyond the radius to minus infinity, and weigh the others."""
    row, own = tl.program_id(0) // slices, tl.program_id(0) % slices
    filters += row * FILTER_FIELDS
    temperature, target = tl.load(filters), tl.load(filters + which)
    has_searched = tl.where(which == TOP_K, (target > 0) & (target < SIZE), target < 1)
    if (temperature <= 0) | ((which != TOP_P) & ~has_searched):
        return
    each = tl.arange(0, SLICES)
    peak = tl.max(tl.load(summaries + (row * SUMMARY_FIELDS + PEAK) * slices + each, each < slices, float("-inf")))
    if tl.abs(peak) == float("inf"):
        return
    scores += row.to(tl.int64) * SIZE

    radius, centre = tl.full([], float("inf"), tl.float32), tl.full([], 0, tl.float32)
    if has_searched:
        bits, _, centre, _ = _choose_digit(records, row, own, slices, which, tl.full([], LEVELS - 1, tl.int32), SLICES)
        radius = bits.to(tl.float32, bitcast=True)
    min_p = tl.load(filters + MIN_P)
    if (which == TOP_P) & (min_p > 0):  # the best token weighs exactly 1, so min_p is a weight too
        radius = tl.minimum(radius, tl.abs(tl.log(min_p)) * temperature)

    totals, moments = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for first in range(own * slice_blocks * BLOCK, tl.minimum((own + 1) * slice_blocks * BLOCK, SIZE), BLOCK):
        token = first + tl.arange(0, BLOCK)
        values = tl.load(scores + token, token < SIZE, float("-inf"))
        values = tl.where(tl.abs(peak - values - centre) <= radius, values, float("-inf"))
        if radius < float("inf"):
            tl.store(scores + token, values, token < SIZE)
        weight = tl.exp((values - peak) / temperature)
        totals += weight
        moments += weight * tl.where(weight > 0, peak - values, 0.0)
    tl.store(weights + row * 2 * slices + own, tl.sum(totals))
    tl.store(weights + (row * 2 + 1) * slices + own, tl.sum(moments))


@triton.jit(do_not_specialize=["slices", "slice_blocks"])
def draw_kernel(
    scores, filters, summaries, weights, slices, slice_blocks, logits, draws, results,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, SLICES: tl.constexpr,
):  # fmt: skip
    """Write one row's result. The drawn point picks a slice by its weight, and then a token within it."""
    row, each = tl.program_id(0), tl.arange(0, SLICES)
    summary, exists = summaries + row * SUMMARY_FIELDS * slices + each, each < slices
    peaks = tl.load(summary + PEAK * slices, exists, float("-inf"))
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, tl.load(summary + BEST_TOKEN * slices, exists, 0.0), SIZE)).to(tl.int32)
    has_token = tl.abs(peak) < float("inf")
    temperature = tl.load(filters + row * FILTER_FIELDS)
    if has_token & (temperature > 0):
        totals = tl.load(weights + row * 2 * slices + each, exists, 0.0)
        point = tl.load(draws + row) * tl.sum(totals)
        beginnings = tl.cumsum(totals, 0) - totals
        first_slice = tl.min(tl.where(totals > 0, each, slices - 1))
        chosen = tl.max(tl.where((totals > 0) & (beginnings <= point), each, first_slice))
        point -= tl.sum(tl.where(each == chosen, beginnings, 0.0))
        begin, end = chosen * slice_blocks * BLOCK, tl.minimum((chosen + 1) * slice_blocks * BLOCK, SIZE)
        token = _draw(scores + row.to(tl.int64) * SIZE, begin, end, point, peak, temperature, SIZE, BLOCK)

    token = tl.where(has_token, token, 0)
    has_bad_logit = tl.max(tl.load(summary + HAS_BAD_LOGIT * slices, exists, 0.0)) > 0
    status = tl.where(has_token, 0, tl.where(has_bad_logit, NOT_FINITE, NONE_ALLOWED))
    logit_peaks = tl.load(summary + LOGIT_PEAK * slices, exists, -1e30)
    logit_peak = tl.max(logit_peaks)
    logit_total = tl.sum(tl.load(summary + LOGIT_TOTAL * slices, exists, 0.0) * tl.exp(logit_peaks - logit_peak))
    results += row * RESULT_FIELDS
    tl.store(results, token.to(tl.float32))
    tl.store(results + 1, tl.load(logits + row.to(tl.int64) * SIZE + token).to(tl.float32))
    tl.store(results + 2, logit_peak + tl.log(logit_total))
    tl.store(results + 3, status.to(tl.float32))


@triton.jit
def _draw(scores, begin, end, point, peak, temperature, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the last token with any weight whose cumulative weight begins at or before the drawn point."""
    before = tl.full([], 0, tl.float32)
    chosen = tl.full([BLOCK], -1, tl.int32)
    earliest = tl.full([BLOCK], SIZE - 1, tl.int32)  # the answer if rounding puts every beginning after a point near 0
    for first in range(begin, end, BLOCK):
        token = first + tl.arange(0, BLOCK)
        weights = tl.exp((tl.load(scores + token, token < SIZE, float("-inf")) - peak) / temperature)
        beginnings = before + (tl.cumsum(weights, 0) - weights)
        chosen = tl.where((weights > 0) & (beginnings <= point), token, chosen)
        earliest = tl.where(weights > 0, tl.minimum(token, earliest), earliest)
        before += tl.sum(weights)
    return tl.maximum(tl.max(chosen), tl.min(earliest))
