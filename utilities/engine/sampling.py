"""Pick a sequence's next token from its logits.

Each row is handled by itself, in one thread, with its own random stream: its neighbours cannot affect it.
Penalties and filters follow transformers, in transformers' order.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from utilities.errors import RequestError
from utilities.generation import Request, Sampling
from utilities.kernels.interface import Logits

TokenIds: TypeAlias = NDArray[np.intp]
Weights: TypeAlias = NDArray[np.floating]  # probabilities that need not add up to one


class Sampler:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._sampling = request.sampling
        self._random = np.random.default_rng(request.sampling.seed) if request.sampling.temperature else None
        self._generated: Counter[int] = Counter()
        self._seen = set(request.prompt) if request.sampling.repetition_penalty != 1 else None
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._ngrams_indexed = 0

    def sample(self, logits: Logits, tokens: list[int]) -> int:
        """`tokens` is the sequence so far, prompt included."""
        scores = self.penalised(logits, tokens)
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            if np.isfinite(logits).all():
                raise RequestError("no_repeat_ngram_size and the minimum length leave no token to choose from")
            raise RequestError("The model's logits are not finite. If it runs in fp16, try option.dtype=bf16", 500)
        if self._random is not None:
            candidates, weights = filtered(scores, self._sampling)
            cumulative = weights.cumsum(dtype=np.float64)
            token = int(candidates[cumulative.searchsorted(self._random.random() * cumulative[-1], side="right")])
        self._generated[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def penalised(self, logits: Logits, tokens: list[int]) -> Logits:
        sampling, stopping = self._sampling, self._request.stopping
        banned = self._ngram_repeats(tokens)
        if len(tokens) - len(self._request.prompt) < stopping.min_new_tokens:
            banned = banned | stopping.end_tokens
        counts_matter = sampling.presence_penalty or sampling.frequency_penalty
        if not (banned or sampling.logit_bias or self._seen or counts_matter):
            return logits

        scores = logits.copy()
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if self._seen:
            seen, penalty = np.fromiter(self._seen, np.intp), sampling.repetition_penalty
            scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if counts_matter:
            counts = np.fromiter(self._generated.values(), np.float32)
            scores[list(self._generated)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        scores[list(banned)] = -np.inf
        return scores

    def _ngram_repeats(self, tokens: list[int]) -> set[int]:
        """The tokens that would complete an n-gram which the sequence already has."""
        if not self._sampling.no_repeat_ngram_size:
            return set()
        context = self._sampling.no_repeat_ngram_size - 1
        for end in range(max(self._ngrams_indexed, context), len(tokens)):
            self._followers[tuple(tokens[end - context : end])].add(tokens[end])
        self._ngrams_indexed = len(tokens)
        return self._followers.get(tuple(tokens[len(tokens) - context :]), set())


def filtered(scores: Logits, sampling: Sampling) -> tuple[TokenIds, Weights]:
    """The tokens that survive top-k, top-p, min-p and typical-p, and their weights."""
    if 0 < sampling.top_k < len(scores):
        candidates = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
        scores = scores[candidates]
    else:
        candidates = np.arange(len(scores))
    weights: Weights = np.exp((scores - scores.max()) / np.float32(sampling.temperature))

    if sampling.top_p < 1:
        keep = _nucleus(weights, sampling.top_p)
        candidates, weights = candidates[keep], weights[keep]
    if sampling.min_p > 0:
        keep = np.flatnonzero(weights >= sampling.min_p)  # the likeliest token weighs exactly 1
        candidates, weights = candidates[keep], weights[keep]
    if sampling.typical_p < 1:
        keep = _typical(weights, sampling.typical_p)
        candidates, weights = candidates[keep], weights[keep]
    return candidates, weights


def _nucleus(weights: Weights, mass: float) -> TokenIds:
    total = float(weights.sum())
    # Tokens below this weight cannot add up to the discarded mass, so they need not be sorted.
    plausible = np.flatnonzero(weights >= min(1, (1 - mass) * total / len(weights)))
    descending = np.sort(weights[plausible])[::-1]
    last = min(int(descending.cumsum(dtype=np.float64).searchsorted(mass * total)), len(descending) - 1)
    return plausible.compress(weights[plausible] >= descending[last])


def _typical(weights: Weights, mass: float) -> TokenIds:
    """The tokens whose surprise is nearest to the entropy."""
    possible = np.flatnonzero(weights)
    probabilities = weights[possible].astype(np.float64) / weights.sum()
    surprise = -np.log(probabilities)
    oddness = np.abs(surprise - (probabilities * surprise).sum())
    order = oddness.argsort()
    last = min(int(probabilities[order].cumsum().searchsorted(mass)), len(order) - 1)
    return possible.compress(oddness <= oddness[order[last]])


def log_probabilities(logits: Logits, token: int, likeliest: int) -> tuple[float, list[tuple[int, float]]]:
    """Of the chosen token and the likeliest ones, under the model itself: before any penalty or temperature."""
    peak = logits.max()
    normaliser = float(peak) + float(np.log(np.exp(logits - peak).sum()))
    count = min(likeliest, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    ranked = sorted(((best_id, float(logits[best_id]) - normaliser) for best_id in best), key=lambda pair: -pair[1])
    return float(logits[token]) - normaliser, ranked
