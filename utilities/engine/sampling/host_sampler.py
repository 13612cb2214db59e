"""Sample on the CPU, with numpy. The filters follow transformers, and are applied in transformers' order."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from utilities.engine.sampling.types import LogitEdits, SampledToken, SamplingResult, SamplingRow, no_token_error
from utilities.types import Sampling

Logits: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]
Weights: TypeAlias = NDArray[np.floating]  # probabilities that need not add up to one


class HostSampler:
    """Samples each row by itself, so that the other rows of a batch cannot affect its result."""

    def __init__(self, rows: list[SamplingRow]) -> None:
        self._rows = rows
        self._results: list[SamplingResult] = []

    def launch(self, logits: torch.Tensor) -> None:
        self._results = [
            sample_row(row, row_logits) for row, row_logits in zip(self._rows, logits.numpy(), strict=True)
        ]

    def collect(self) -> list[SamplingResult]:
        return self._results


def sample_row(row: SamplingRow, logits: Logits) -> SamplingResult:
    """Apply a row's edits and grammar mask, and then take the best token or draw one."""
    scores = apply_edits(logits, row.edits)
    if row.allowed is not None:
        allowed = np.unpackbits(row.allowed, count=len(scores), bitorder="little").view(bool)
        scores = np.where(allowed, scores, np.float32(-np.inf))
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        return no_token_error(logits_are_finite=bool(np.isfinite(logits).all()))
    if row.sampling.temperature:
        candidates, weights = apply_filters(scores, row.sampling)
        cumulative = weights.cumsum(dtype=np.float64)
        token = int(candidates[cumulative.searchsorted(row.draw * cumulative[-1], side="right")])

    sample = SampledToken(token) if row.logprobs is None else _with_logprobs(token, logits, row.logprobs)
    if row.wants_distribution:
        return replace(sample, distribution=torch.from_numpy(logits).float().log_softmax(0).numpy())
    return sample


def apply_edits(logits: Logits, edits: LogitEdits | None) -> Logits:
    """Return the logits with these biases, penalties and bans. The input is not changed."""
    if edits is None:
        return logits
    biased = logits[edits.tokens] + edits.bias
    scores = logits.copy()
    scores[edits.tokens] = np.where(biased < 0, biased * edits.penalty, biased / edits.penalty) + edits.offset
    return scores


def apply_filters(scores: Logits, sampling: Sampling) -> tuple[Indices, Weights]:
    """Return the tokens that pass top-k, top-p, min-p and typical-p, and their weights at this temperature."""
    candidates = _all_tokens(len(scores))
    if 0 < sampling.top_k < len(scores):
        kth_score = np.partition(scores, -sampling.top_k)[-sampling.top_k]
        candidates = np.flatnonzero(scores >= kth_score)
        scores = scores.take(candidates)
    weights: Weights = scores - scores.max()
    weights /= np.float32(sampling.temperature)
    np.exp(weights, out=weights)

    min_weight = sampling.min_p  # the most likely token weighs exactly 1, so min_p is a weight too
    if sampling.top_p < 1:
        min_weight = max(_top_p_threshold(weights, sampling.top_p), min_weight)
    if min_weight:
        keep = np.flatnonzero(weights >= min_weight)
        candidates, weights = candidates.take(keep), weights.take(keep)
    if sampling.typical_p < 1:
        keep = _typical_indices(weights, sampling.typical_p)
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


def _top_p_threshold(weights: Weights, top_p: float) -> float:
    """Return the smallest weight among the most likely tokens that together hold `top_p` of the total."""
    total = float(weights.sum())
    # Even all the tokens below this weight together fall short of the mass to discard, so they need not be sorted.
    negligible = min(1, (1 - top_p) * total / len(weights))
    descending = np.sort(weights.compress(weights >= negligible))[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return float(descending[min(last, len(descending) - 1)])


def _typical_indices(weights: Weights, typical_p: float) -> Indices:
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


def _with_logprobs(token: int, logits: Logits, top_count: int) -> SampledToken:
    max_logit = logits.max()
    log_sum_exp = float(max_logit) + float(np.log(np.exp(logits - max_logit).sum()))
    top_logprobs = [(token_id, logit - log_sum_exp) for token_id, logit in top_tokens(logits, top_count)]
    return SampledToken(token, float(logits[token]) - log_sum_exp, top_logprobs)
