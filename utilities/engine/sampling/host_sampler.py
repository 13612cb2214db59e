"""Answer a step's questions on the CPU. Each row is handled by itself, so its neighbours cannot affect it."""

from __future__ import annotations

from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from utilities.engine.sampling.state import LogitEdits, SampledToken, SamplingResult, SamplingRow, no_token_error
from utilities.types import Sampling

Logits: TypeAlias = NDArray[np.float32]
TokenIds: TypeAlias = NDArray[np.intp]
Weights: TypeAlias = NDArray[np.floating]  # probabilities that need not add up to one


class HostSampler:
    def __init__(self, questions: list[SamplingRow]) -> None:
        self._questions = questions

    def sample(self, logits: Tensor) -> list[SamplingResult]:
        return [_pick(question, row) for question, row in zip(self._questions, logits.numpy(), strict=True)]


def _pick(question: SamplingRow, logits: Logits) -> SamplingResult:
    scores = edited(logits, question.edits)
    if question.allowed is not None:
        allowed = np.unpackbits(question.allowed, count=len(scores), bitorder="little").view(bool)
        scores = np.where(allowed, scores, np.float32(-np.inf))
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        return no_token_error(bool(np.isfinite(logits).all()))
    if question.sampling.temperature:
        candidates, weights = filtered(scores, question.sampling)
        cumulative = weights.cumsum(dtype=np.float64)
        token = int(candidates[cumulative.searchsorted(question.draw * cumulative[-1], side="right")])
    return (
        SampledToken(token) if question.logprobs is None else _with_log_probabilities(token, logits, question.logprobs)
    )


def edited(logits: Logits, edits: LogitEdits | None) -> Logits:
    if edits is None:
        return logits
    scores, touched = logits.copy(), logits[edits.tokens] + edits.bias
    scores[edits.tokens] = np.where(touched < 0, touched * edits.penalty, touched / edits.penalty) + edits.offset
    return scores


def filtered(scores: Logits, sampling: Sampling) -> tuple[TokenIds, Weights]:
    """The tokens that survive top-k, top-p, min-p and typical-p, and their weights."""
    candidates = _all_tokens(len(scores))
    if 0 < sampling.top_k < len(scores):
        candidates = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
        scores = scores.take(candidates)
    weights: Weights = scores - scores.max()
    weights /= np.float32(sampling.temperature)
    np.exp(weights, out=weights)

    floor = max(_nucleus_floor(weights, sampling.top_p) if sampling.top_p < 1 else 0, sampling.min_p)
    if floor:  # the likeliest token weighs exactly 1, so min_p is a weight too
        keep = np.flatnonzero(weights >= floor)
        candidates, weights = candidates.take(keep), weights.take(keep)
    if sampling.typical_p < 1:
        keep = _typical(weights, sampling.typical_p)
        candidates, weights = candidates.take(keep), weights.take(keep)
    return candidates, weights


@cache
def _all_tokens(count: int) -> TokenIds:
    return np.arange(count)


def _nucleus_floor(weights: Weights, mass: float) -> float:
    """The least weight among the likeliest tokens that together have this share."""
    total = float(weights.sum())
    # Tokens below this weight cannot add up to the discarded mass, so they need not be sorted.
    descending = np.sort(weights.compress(weights >= min(1, (1 - mass) * total / len(weights))))[::-1]
    last = min(int(descending.cumsum(dtype=np.float64).searchsorted(mass * total)), len(descending) - 1)
    return float(descending[last])


def _typical(weights: Weights, mass: float) -> TokenIds:
    """The tokens whose surprise is nearest to the entropy."""
    possible = np.flatnonzero(weights)
    probabilities = weights[possible].astype(np.float64) / weights.sum()
    surprise = -np.log(probabilities)
    oddness = np.abs(surprise - (probabilities * surprise).sum())
    order = oddness.argsort()
    last = min(int(probabilities[order].cumsum().searchsorted(mass)), len(order) - 1)
    return possible.compress(oddness <= oddness[order[last]])


def _with_log_probabilities(token: int, logits: Logits, top_logprobs: int) -> SampledToken:
    peak = logits.max()
    normaliser = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    ranked = [(other, logit - normaliser) for other, logit in top_tokens(logits, top_logprobs)]
    return SampledToken(token, float(logits[token]) - normaliser, ranked)


def top_tokens(scores: Logits, count: int) -> list[tuple[int, float]]:
    """Token ids with their scores, best first."""
    count = min(count, len(scores))
    best = np.argpartition(scores, -count)[-count:].tolist() if count else []
    return sorted(((token, float(scores[token])) for token in best), key=lambda pair: -pair[1])
