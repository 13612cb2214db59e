"""The contract of a sampling kernel, which chooses a token from each of a step's rows of logits.

A row's edits and its mask turn its logits into scores. Greedy takes the best score. Otherwise the filters apply in
transformers' order, and the row's draw picks a point on the cumulative distribution, in vocabulary order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

# [tokens, 3]: a token's id, a penalty and an offset. Its score is divided by the penalty, or multiplied if it is
# negative, and then the offset is added. Every bias, penalty and ban is expressed this way.
Edits: TypeAlias = NDArray[np.float32]

EDIT_STAGES = 3  # biases, then penalties, then bans. Within one of the first two, a token is edited once at most.
NO_EDITS: Edits = np.empty((0, 3), np.float32)
NO_MASK = -1


class Filters(NamedTuple):
    """The settings of a row that stay the same from token to token. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    wants_logprobs: bool = False


@dataclass(frozen=True)
class SamplingBatch:
    """One step's rows, as flat arrays."""

    filters: NDArray[np.float32]  # [rows, the fields of `Filters`]
    draws: NDArray[np.float64]  # [rows]: uniform in [0, 1)
    edits: Edits  # row after row, and within a row stage after stage
    edit_bounds: NDArray[np.int32]  # [rows * EDIT_STAGES + 1]: where each stage begins
    masks: NDArray[np.uint8]  # [masked rows, bytes]: a bit for each allowed token, lowest first, in 32-bit words
    mask_numbers: NDArray[np.int32]  # [rows]: each row's place in `masks`, or NO_MASK


class Result(IntEnum):
    """The columns of a kernel's result. The second and third are the model's own, before any edit or temperature."""

    TOKEN = 0  # always a valid id, since the next step may already be reading it
    LOGIT = 1
    LOG_TOTAL = 2  # the log of the sum of the logits' exponentials, if the row wants log-probabilities
    STATUS = 3


class Status(IntEnum):
    SAMPLED = 0
    NONE_ALLOWED = 1
    NOT_FINITE = 2  # of the logits themselves


# Takes [rows, vocabulary] logits, which it leaves unchanged, and returns fp32 [rows, the columns of `Result`].
SampleKernel: TypeAlias = Callable[["Tensor", SamplingBatch], "Tensor"]
