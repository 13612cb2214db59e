"""What a sampler is given for each row of logits, and what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from utilities.errors import RequestError
from utilities.kernels.sampling import NO_EDITS, Edits, Filters

UNEDITED = (NO_EDITS, NO_EDITS, NO_EDITS)


class SamplingRow(NamedTuple):
    """Everything that a sampler needs to choose a token from one row of logits."""

    filters: Filters
    draw: float = 0.0  # uniform in [0, 1): where the token lies on the cumulative distribution, in vocabulary order
    logprobs: int | None = None  # how many top log-probabilities to return beside the token's own, or None for neither
    edits: tuple[Edits, Edits, Edits] = UNEDITED  # biases, penalties and bans
    allowed: NDArray[np.uint8] | None = None  # a grammar's mask: one bit per token, lowest first, in whole 32-bit words
    wants_distribution: bool = False  # for beam search

    def with_logprobs(self, count: int | None) -> SamplingRow:
        return self._replace(filters=self.filters._replace(wants_logprobs=count is not None), logprobs=count)


class SampledToken(NamedTuple):
    """The token chosen for one row. Its log-probabilities are the model's own, before any penalty or temperature."""

    token: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()
    distribution: NDArray[np.float32] | None = None  # every token's log-probability, if the row wants that


# A row's error is returned and not raised, so that it fails only its own request.
SamplingResult: TypeAlias = SampledToken | RequestError

GREEDY = SamplingRow(Filters())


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
