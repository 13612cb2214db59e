"""Sample on the device, with torch, all rows at once. It chooses the same tokens as host_sampler.py.

The rows' parameters are uploaded in one buffer, and the host decides from its own copy which stages to run. So the only
wait for the device is the copy of the results in `collect`.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utilities.engine.sampling.types import LogitEdits, SampledToken, SamplingResult, SamplingRow, no_token_error

NO_TOP_K = 1 << 30
EDIT_COLUMNS = 5  # the row's index, then the four fields of `LogitEdits`


class _RandomParameters(NamedTuple):
    """The parameters of the rows that are not greedy, each [rows, 1]. `_random_parameters` lists them in this order."""

    row_index: Tensor
    draw: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    typical_p: Tensor


class DeviceSampler:
    """Samples one step's rows with batched tensor operations."""

    def __init__(self, rows: list[SamplingRow]) -> None:
        self._rows = rows
        self._random_samplings = [row.sampling for row in rows if row.sampling.temperature]
        self._result_table = torch.empty(0)
        self._distributions: dict[int, Tensor] = {}  # by the row's index

    def launch(self, logits: Tensor) -> None:
        if not self._rows:
            return
        self._result_table = self.compute_results(logits)
        for index, row in enumerate(self._rows):
            if row.wants_distribution:
                self._distributions[index] = logits[index].float().log_softmax(0)

    def collect(self) -> list[SamplingResult]:
        table = self._result_table.tolist()  # this waits for the device
        results = [_parse_result(row, values) for row, values in zip(self._rows, table, strict=True)]
        for index, distribution in self._distributions.items():
            result = results[index]
            if isinstance(result, SampledToken):
                results[index] = replace(result, distribution=distribution.cpu().numpy())
        return results

    def compute_results(self, logits: Tensor) -> Tensor:
        """Sample every row, and return one float64 table on the device, so that a single copy can fetch it all.

        Its columns are the token, the best score and the best logit. If any row wants log-probabilities, the token's
        own follows, then the top ones' values, then their ids.
        """
        logits = logits.float()
        random_table, edit_table, mask_table = _upload_tables(self._rows, logits.device)
        scores = logits
        if edit_table is not None:
            scores = _apply_edits(scores, edit_table)
        if mask_table is not None:
            scores = _apply_masks(scores, mask_table)
        best_scores, tokens = scores.max(dim=1)
        if random_table is not None:
            parameters = _RandomParameters(*random_table.split(1, dim=1))
            indices = parameters.row_index[:, 0].long()
            tokens[indices] = self._sample_random(scores[indices], parameters)

        columns = [tokens[:, None], best_scores[:, None], logits.amax(dim=1, keepdim=True)]
        top_counts = [row.logprobs for row in self._rows if row.logprobs is not None]
        if top_counts:
            logprobs = logits.log_softmax(dim=1)
            columns.append(logprobs.gather(1, tokens[:, None]))
            if max(top_counts) > 0:
                top = logprobs.topk(min(max(top_counts), logits.shape[1]))
                columns += [top.values, top.indices]
        return torch.cat([column.double() for column in columns], dim=1)

    def _sample_random(self, scores: Tensor, parameters: _RandomParameters) -> Tensor:
        """Draw a token from each row of scores, after temperature, top-k, top-p, min-p and typical-p."""
        samplings = self._random_samplings
        last_token = scores.shape[1] - 1
        weights = ((scores - scores.amax(dim=1, keepdim=True)) / parameters.temperature.float()).exp()
        if any(sampling.top_k or sampling.top_p < 1 for sampling in samplings):
            descending = weights.sort(dim=1, descending=True).values
            top_k_threshold = descending.gather(1, (parameters.top_k.long() - 1).clamp(max=last_token))
            top_k_weights = descending.where(descending >= top_k_threshold, 0)
            top_p_threshold = descending.gather(1, _index_at_mass(top_k_weights, parameters.top_p))
            weights = weights.where(weights >= torch.maximum(top_k_threshold, top_p_threshold), 0)
        if any(sampling.min_p for sampling in samplings):
            weights = weights.where(weights >= parameters.min_p.float(), 0)  # the most likely token weighs exactly 1
        if any(sampling.typical_p < 1 for sampling in samplings):
            weights = weights.where(_is_typical(weights, parameters.typical_p), 0)
        cumulative = weights.cumsum(dim=1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, parameters.draw * cumulative[:, -1:], right=True)
        # A row of NaN fails in `collect`. Without the clamp, its index would fault the device and end every request.
        return tokens.clamp(max=last_token)[:, 0]


def _upload_tables(rows: list[SamplingRow], device: torch.device) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Copy the rows' random parameters, logit edits and grammar masks to the device, as three tables in one buffer.

    Each line of a table starts with the index of its row, and a table with no lines is None. The first two tables are
    float64, which holds every integer and every draw exactly. The masks are int32, and go last to keep those aligned.
    """
    random_lines = [_random_parameters(index, row) for index, row in enumerate(rows) if row.sampling.temperature]
    edit_lines = [_edit_lines(index, row.edits) for index, row in enumerate(rows) if row.edits]
    mask_lines = [
        np.append(np.int32(index), row.allowed.view(np.int32))
        for index, row in enumerate(rows)
        if row.allowed is not None
    ]
    if not (random_lines or edit_lines or mask_lines):
        return None, None, None

    sections = [
        np.array(random_lines, np.float64).ravel().view(np.int32),
        np.concatenate([np.empty((0, EDIT_COLUMNS)), *edit_lines]).ravel().view(np.int32),
        np.array(mask_lines, np.int32).ravel(),
    ]
    sampling_buffer = torch.from_numpy(np.concatenate(sections))
    if device.type == "cuda":
        sampling_buffer = sampling_buffer.pin_memory()  # a copy from pinned memory does not wait for the forward pass
    sampling_buffer = sampling_buffer.to(device, non_blocking=True)
    random_words, edit_words, mask_words = sampling_buffer.split([len(section) for section in sections])
    return (
        random_words.view(torch.float64).view(len(random_lines), -1) if random_lines else None,
        edit_words.view(torch.float64).view(-1, EDIT_COLUMNS) if edit_lines else None,
        mask_words.view(len(mask_lines), -1) if mask_lines else None,
    )


def _random_parameters(index: int, row: SamplingRow) -> tuple[float, ...]:
    """Return one row's values for `_RandomParameters`.

    A filter that is off gets a value at which rounding cannot make it drop any token.
    """
    sampling = row.sampling
    top_k = min(sampling.top_k or NO_TOP_K, NO_TOP_K)
    top_p = math.inf if sampling.top_p == 1 else sampling.top_p
    typical_p = math.inf if sampling.typical_p == 1 else sampling.typical_p
    return index, row.draw, sampling.temperature, top_k, top_p, sampling.min_p, typical_p


def _edit_lines(index: int, edits: LogitEdits) -> NDArray[np.float64]:
    """Return one row's edits as [edited tokens, EDIT_COLUMNS]."""
    columns = [np.full(len(edits.tokens), index), edits.tokens, edits.bias, edits.penalty, edits.offset]
    return np.stack(columns, axis=1, dtype=np.float64)


def _apply_edits(logits: Tensor, edit_table: Tensor) -> Tensor:
    row_indices, tokens, bias, penalty, offset = edit_table.T
    positions = (row_indices.long(), tokens.long())
    biased = logits[positions] + bias.float()
    penalty = penalty.float()
    penalized = torch.where(biased < 0, biased * penalty, biased / penalty)
    return logits.index_put(positions, penalized + offset.float())


def _apply_masks(scores: Tensor, mask_table: Tensor) -> Tensor:
    """Return the scores with -inf for every token that its row's grammar forbids."""
    row_indices = mask_table[:, 0].long()
    shifts = torch.arange(32, device=mask_table.device, dtype=torch.int32)
    bits = (mask_table[:, 1:, None] >> shifts) & 1  # [masked rows, words, 32]
    allowed = bits.flatten(1)[:, : scores.shape[1]].bool()
    return scores.index_put((row_indices,), torch.where(allowed, scores[row_indices], -math.inf))


def _index_at_mass(weights: Tensor, mass: Tensor) -> Tensor:
    """Return the index at which each row's running sum reaches this share of the row's total."""
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cumulative, mass * cumulative[:, -1:]).clamp(max=weights.shape[1] - 1)


def _is_typical(weights: Tensor, typical_p: Tensor) -> Tensor:
    """Return a mask of the tokens whose surprisal is nearest to the entropy, up to a mass of `typical_p`."""
    probabilities = weights.double() / weights.sum(dim=1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(dim=1, keepdim=True)
    distance: Tensor = (-probabilities.log() - entropy).abs()
    ascending, nearest_first = distance.sort(dim=1)
    last = _index_at_mass(probabilities.gather(1, nearest_first), typical_p)
    return distance <= ascending.gather(1, last)


def _parse_result(row: SamplingRow, values: list[float]) -> SamplingResult:
    """Read one line of the table that `DeviceSampler.compute_results` returns."""
    token, best_score, best_logit, *logprob_columns = values
    if not math.isfinite(best_score):
        return no_token_error(logits_are_finite=math.isfinite(best_logit))
    if row.logprobs is None:
        return SampledToken(int(token))
    logprob, *top_columns = logprob_columns
    count = len(top_columns) // 2
    top_values, top_ids = top_columns[:count], top_columns[count:]
    top_logprobs = [(int(token_id), value) for token_id, value in zip(top_ids, top_values, strict=True)]
    return SampledToken(int(token), logprob, top_logprobs[: row.logprobs])
