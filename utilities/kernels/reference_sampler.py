"""The sampling kernel in its plainest form, with numpy. It is the reference for the C++ and Triton ones."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from utilities.kernels.sampling import EDIT_STAGES, NO_MASK, Edits, Filters, Result, SamplingBatch, Status

Logits: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]
TokenWeights: TypeAlias = NDArray[np.floating]  # probabilities that need not add up to one


def sample(logits: torch.Tensor, batch: SamplingBatch) -> torch.Tensor:
    results = np.zeros((len(logits), len(Result)), np.float32)
    for row, row_logits in enumerate(logits.float().cpu().numpy()):
        bounds = batch.edit_bounds[row * EDIT_STAGES : (row + 1) * EDIT_STAGES + 1]
        scores = apply_edits(row_logits, [batch.edits[start:end] for start, end in pairwise(bounds)])
        if batch.mask_numbers[row] != NO_MASK:
            allowed = np.unpackbits(batch.masks[batch.mask_numbers[row]], count=len(scores), bitorder="little")
            scores = np.where(allowed, scores, np.float32(-np.inf))
        results[row] = _sample_row(row_logits, scores, Filters(*batch.filters[row].tolist()), batch.draws[row])
    return torch.from_numpy(results)


def _sample_row(logits: Logits, scores: Logits, filters: Filters, draw: float) -> tuple[float, ...]:
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        return 0, 0, 0, Status.NONE_ALLOWED if np.isfinite(logits).all() else Status.NOT_FINITE
    if filters.temperature:
        candidates, weights = apply_filters(scores, filters)
        cumulative = weights.cumsum(dtype=np.float64)
        token = int(candidates[cumulative.searchsorted(draw * cumulative[-1], side="right")])
    log_total = logits.max() + np.log(np.exp(logits - logits.max()).sum()) if filters.wants_logprobs else 0
    return token, logits[token], log_total, Status.SAMPLED


def apply_edits(logits: Logits, stages: Iterable[Edits]) -> Logits:
    """Return a copy of the logits with these biases, penalties and bans."""
    scores = logits.copy()
    for edits in stages:
        tokens, penalties, offsets = edits[:, 0].astype(np.intp), edits[:, 1], edits[:, 2]
        edited = scores[tokens]
        scores[tokens] = np.where(edited < 0, edited * penalties, edited / penalties) + offsets
    return scores


def apply_filters(scores: Logits, filters: Filters) -> tuple[Indices, TokenWeights]:
    """Return the tokens that pass top-k, top-p, min-p and typical-p, and their weights at this temperature."""
    candidates = _all_tokens(len(scores))
    top_k = int(filters.top_k)
    if 0 < top_k < len(scores):
        kth_score = np.partition(scores, -top_k)[-top_k]
        candidates = np.flatnonzero(scores >= kth_score)
        scores = scores.take(candidates)
    weights: TokenWeights = scores - scores.max()
    weights /= np.float32(filters.temperature)
    np.exp(weights, out=weights)

    min_weight = filters.min_p  # the most likely token weighs exactly 1, so min_p is a weight too
    if filters.top_p < 1:
        min_weight = max(_top_p_threshold(weights, filters.top_p), min_weight)
    if min_weight:
        keep = np.flatnonzero(weights >= min_weight)
        candidates, weights = candidates.take(keep), weights.take(keep)
    if filters.typical_p < 1:
        keep = _typical_indices(weights, filters.typical_p)
        candidates, weights = candidates.take(keep), weights.take(keep)
    return candidates, weights


def top_tokens(scores: Logits, count: int) -> list[tuple[int, float]]:
    """Return the ids and scores of the `count` best tokens, best first."""
    count = min(count, len(scores))
    if count == 0:
        return []
    best = np.argpartition(scores, -count)[-count:].tolist()
    return sorted(((token, float(scores[token])) for token in best), key=lambda pair: -pair[1])


@cache
def _all_tokens(count: int) -> Indices:
    return np.arange(count)


def _top_p_threshold(weights: TokenWeights, top_p: float) -> float:
    """Return the smallest weight among the most likely tokens that together hold `top_p` of the total."""
    total = float(weights.sum())
    # Even all the tokens below this weight together fall short of the mass to discard, so they need not be sorted.
    negligible = min(1, (1 - top_p) * total / len(weights))
    descending = np.sort(weights.compress(weights >= negligible))[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(descending[min(last, len(descending) - 1)])


def _typical_indices(weights: TokenWeights, typical_p: float) -> Indices:
    """Return the indices of the tokens whose surprisal is nearest to the entropy, up to a mass of `typical_p`."""
    possible = np.flatnonzero(weights)
    probabilities = weights[possible].astype(np.float64) / weights.sum()
    surprisal = -np.log(probabilities)
    entropy = (probabilities * surprisal).sum()
    distance = np.abs(surprisal - entropy)
    nearest_first = distance.argsort()
    last = int(probabilities[nearest_first].cumsum().searchsorted(typical_p))
    max_distance = distance[nearest_first[min(last, len(possible) - 1)]]
    return possible.compress(distance <= max_distance)
