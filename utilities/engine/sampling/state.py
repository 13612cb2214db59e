"""A request's side of sampling: its random stream and its penalties, as a `SamplingRow` for each step.

Penalties and filters follow transformers, in transformers' order. A picker answers the questions where the logits are.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from utilities.errors import RequestError
from utilities.text.grammar import Guide
from utilities.types import Request, Sampling

OVERWHELMING = 1e30


@dataclass(frozen=True)
class LogitEdits:
    """Changes to a few logits: add `bias`, divide by `penalty` (multiply if negative), then add `offset`."""

    tokens: NDArray[np.int32]  # distinct
    bias: NDArray[np.float32]
    penalty: NDArray[np.float32]
    offset: NDArray[np.float32]


@dataclass(frozen=True)
class SamplingRow:
    sampling: Sampling
    edits: LogitEdits | None
    draw: float  # uniform in [0, 1): where the token lies on the cumulative distribution, in vocabulary order
    logprobs: int | None
    allowed: NDArray[np.uint8] | None = None  # one bit per token, lowest first, in whole words
    wants_distribution: bool = False


@dataclass(frozen=True)
class SampledToken:
    """Log-probabilities are the model's own: before any penalty or temperature."""

    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)
    distribution: NDArray[np.float32] | None = None  # every token's log-probability


SamplingResult: TypeAlias = SampledToken | RequestError

GREEDY = SamplingRow(Sampling(), edits=None, draw=0.0, logprobs=None)


def no_token_error(logits_are_finite: bool) -> RequestError:
    if logits_are_finite:
        return RequestError("no_repeat_ngram_size, the minimum length and any grammar leave no token to choose from")
    return RequestError("The model's logits are not finite. If it runs in fp16, try option.dtype=bf16", 500)


def scoring_row(token: int, logprobs: int) -> SamplingRow:
    """One that can only be answered with this token, and so yields its log-probability."""
    bias, penalty, offset = np.array([[0], [1], [OVERWHELMING]], np.float32)
    return replace(GREEDY, edits=LogitEdits(np.array([token], np.int32), bias, penalty, offset), logprobs=logprobs)


class SamplingState:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._sampling = request.sampling
        self._random = np.random.default_rng(request.sampling.seed) if request.sampling.temperature else None
        self._seen: set[int] = set()
        self._generated: Counter[int] = Counter()
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._guide = Guide(request.grammar) if request.grammar else None
        self._indexed = 0

    @property
    def can_look_ahead(self) -> bool:
        """Whether a question depends on nothing but its position."""
        sampling = self._sampling
        penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        return not (sampling.temperature or penalised or sampling.no_repeat_ngram_size or self._guide)

    def question(self, tokens: list[int], ahead: int = 0) -> SamplingRow:
        """`tokens` is the sequence so far, prompt included. Ask once per token: each question takes a draw."""
        new_tokens = tokens[max(self._indexed, len(self._request.prompt)) :]
        allowed = self._guide.allowed_after(new_tokens) if self._guide else None
        self._index(tokens, new_tokens)
        draw = self._random.random() if self._random else 0.0
        return SamplingRow(self._sampling, self._edits(tokens, ahead), draw, self._request.logprobs, allowed)

    def _index(self, tokens: list[int], new_tokens: list[int]) -> None:
        """Only what this request's penalties need."""
        sampling, context = self._sampling, self._sampling.no_repeat_ngram_size - 1
        if sampling.repetition_penalty != 1:
            self._seen.update(tokens[self._indexed :])
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._generated.update(new_tokens)
        if sampling.no_repeat_ngram_size:
            for end in range(max(self._indexed, context), len(tokens)):
                self._followers[tuple(tokens[end - context : end])].add(tokens[end])
        self._indexed = len(tokens)

    def _banned(self, tokens: list[int], ahead: int) -> set[int]:
        banned: set[int] = set()
        if size := self._sampling.no_repeat_ngram_size:
            banned |= self._followers.get(tuple(tokens[len(tokens) + 1 - size :]), set())
        if len(tokens) + ahead - len(self._request.prompt) < self._request.stopping.min_new_tokens:
            banned |= self._request.stopping.end_tokens
        return banned

    def _edits(self, tokens: list[int], ahead: int) -> LogitEdits | None:
        sampling = self._sampling
        groups = (sampling.logit_bias, self._seen, self._generated, self._banned(tokens, ahead))
        if not any(groups):
            return None
        ids = [np.fromiter(group, np.int32) for group in groups]
        touched = np.unique(np.concatenate(ids))
        biased, seen, generated, banned = (touched.searchsorted(group) for group in ids)
        bias, penalty, offset = (np.full(len(touched), neutral, np.float32) for neutral in (0, 1, 0))
        bias[biased] = list(sampling.logit_bias.values())
        penalty[seen] = sampling.repetition_penalty
        counts = np.fromiter(self._generated.values(), np.float32)
        offset[generated] = -sampling.presence_penalty - sampling.frequency_penalty * counts
        offset[banned] = -np.inf
        return LogitEdits(touched, bias, penalty, offset)
