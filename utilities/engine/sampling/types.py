"""What a sampler is given for each row of logits, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from utilities.errors import RequestError
from utilities.types import Sampling


@dataclass(frozen=True)
class LogitEdits:
    """Changes to the logits of a few tokens. Every bias, penalty and ban is expressed this way.

    For each token: add `bias`, divide by `penalty` (or multiply, if the logit is negative), then add `offset`.
    """

    tokens: NDArray[np.int32]  # distinct
    bias: NDArray[np.float32]
    penalty: NDArray[np.float32]
    offset: NDArray[np.float32]


@dataclass(frozen=True)
class SamplingRow:
    """Everything that a sampler needs to choose a token from one row of logits."""

    sampling: Sampling
    edits: LogitEdits | None
    draw: float  # uniform in [0, 1): where the token lies on the cumulative distribution, in vocabulary order
    logprobs: int | None  # how many top log-probabilities to return beside the token's own, or None for neither
    allowed: NDArray[np.uint8] | None = None  # a grammar's mask: one bit per token, lowest first, in whole 32-bit words
    wants_distribution: bool = False  # for beam search


@dataclass(frozen=True)
class SampledToken:
    """The token chosen for one row. Its log-probabilities are the model's own, before any penalty or temperature."""

    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = field(default_factory=list)
    distribution: NDArray[np.float32] | None = None  # every token's log-probability, if the row wants that


# A row's error is returned and not raised, so that it fails only its own request.
SamplingResult: TypeAlias = SampledToken | RequestError

GREEDY = SamplingRow(Sampling(), edits=None, draw=0.0, logprobs=None)


def no_token_error(logits_are_finite: bool) -> RequestError:
    """Return the error for a row with no token to choose: the request banned them all, or the model overflowed."""
    if logits_are_finite:
        return RequestError(
            "no_repeat_ngram_size, bad_words, the minimum length and any grammar leave no token to choose from"
        )
    return RequestError(
        "The model's logits are not finite. A value may have overflowed fp16: set option.dtype=fp32, or on a GPU bf16",
        500,
    )
