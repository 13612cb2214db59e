"""Answer a step's questions on the device, all rows at once.

The questions travel as the batch's cargo, and the host decides from them which stages to run, so the only wait for the
device is the copy of the answers.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utilities.engine.sampling.state import SampledToken, SamplingResult, SamplingRow, no_token_error
from utilities.types import Sampling

NO_TOP_K = 1 << 30


class DeviceSampler:
    def __init__(self, questions: list[SamplingRow]) -> None:
        self._questions = questions
        drawn = {row: each for row, each in enumerate(questions) if each.sampling.temperature}
        edits = {row: each.edits for row, each in enumerate(questions) if each.edits}
        self._settings = [each.sampling for each in drawn.values()]
        # The cargo is two tables of float64, which holds every integer and draw exactly, then the grammars' masks.
        draw_table = np.array([(row, each.draw, *_filters(each.sampling)) for row, each in drawn.items()], np.float64)
        edit_tables = [
            np.stack(
                [np.full(len(each.tokens), row), each.tokens, each.bias, each.penalty, each.offset], 1, dtype=float
            )
            for row, each in edits.items()
        ]
        self._draw_values = draw_table.size
        tables = np.concatenate([table.ravel() for table in (draw_table, *edit_tables)]).view(np.int32)
        masks = [
            np.append(np.int32(row), each.allowed.view(np.int32))
            for row, each in enumerate(questions)
            if each.allowed is not None
        ]
        self._table_words, self._masks = len(tables), len(masks)
        self._sampling_buffer = np.concatenate([tables, *masks])

    def sample(self, logits: Tensor) -> list[SamplingResult]:
        if not self._questions:
            return []
        answers = self.answers(logits).tolist()  # the step's one synchronisation
        return [_outcome(question, answer) for question, answer in zip(self._questions, answers, strict=True)]

    def answers(self, logits: Tensor) -> Tensor:
        """[rows, ...]: the token, its best score, the model's best logit, then any log-probabilities."""
        logits = scores = logits.float()
        buffer = _upload(self._sampling_buffer, logits.device)
        tables = buffer[: self._table_words].view(torch.float64) if self._table_words else logits.new_empty(0)
        draw_table, edit_table = tables[: self._draw_values], tables[self._draw_values :]
        if len(edit_table):
            scores = _edited(logits, *edit_table.view(-1, 5).T)
        if self._masks:
            scores = _masked(scores, buffer[self._table_words :].view(self._masks, -1))
        best, tokens = scores.max(dim=1)
        if self._settings:
            rows, *columns = draw_table.view(len(self._settings), -1).T
            tokens[rows.long()] = self._draw(scores[rows.long()], *(column[:, None] for column in columns))

        answers = [tokens[:, None], best[:, None], logits.amax(dim=1, keepdim=True)]
        if wanted := [each.logprobs for each in self._questions if each.logprobs is not None]:
            log_probabilities = logits.log_softmax(dim=1)
            answers.append(log_probabilities.gather(1, tokens[:, None]))
            if max(wanted):
                answers += log_probabilities.topk(min(max(wanted), logits.shape[1]))
        return torch.cat([answer.double() for answer in answers], dim=1)

    def _draw(
        self,
        scores: Tensor,
        draw: Tensor,
        temperature: Tensor,
        top_k: Tensor,
        top_p: Tensor,
        min_p: Tensor,
        typical_p: Tensor,
    ) -> Tensor:
        """`scores` is [rows, vocabulary], and the rest are [rows, 1]."""
        last = scores.shape[1] - 1
        weights = ((scores - scores.amax(dim=1, keepdim=True)) / temperature.float()).exp()
        if any(each.top_k or each.top_p < 1 for each in self._settings):
            descending = weights.sort(dim=1, descending=True).values
            floor = descending.gather(1, (top_k.long() - 1).clamp(max=last))
            nucleus_end = _reach(descending * (descending >= floor), top_p)
            weights = weights * (weights >= torch.maximum(floor, descending.gather(1, nucleus_end)))
        if any(each.min_p for each in self._settings):
            weights = weights * (weights >= min_p.float())  # the likeliest token weighs exactly 1
        if any(each.typical_p < 1 for each in self._settings):
            weights = weights * _is_typical(weights, typical_p)
        cumulative = weights.cumsum(dim=1, dtype=torch.float64)
        # Clamped for a row of NaN, which fails later. An index out of range would end every request on the device.
        return torch.searchsorted(cumulative, draw * cumulative[:, -1:], right=True).clamp(max=last)[:, 0]


def _upload(words: NDArray[np.int32], device: torch.device) -> Tensor:
    """Copy an array to the device. From pinned memory, the copy does not wait for the forward pass to end."""
    tensor = torch.from_numpy(words)
    if device.type == "cuda" and len(words):
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def _filters(sampling: Sampling) -> tuple[float, ...]:
    """A filter that is off gets a value at which rounding cannot make it drop anything."""
    top_p, typical_p = (math.inf if mass == 1 else mass for mass in (sampling.top_p, sampling.typical_p))
    return sampling.temperature, min(sampling.top_k or NO_TOP_K, NO_TOP_K), top_p, sampling.min_p, typical_p


def _edited(logits: Tensor, rows: Tensor, tokens: Tensor, bias: Tensor, penalty: Tensor, offset: Tensor) -> Tensor:
    where, penalty = (rows.long(), tokens.long()), penalty.float()
    touched = logits[where] + bias.float()
    return logits.index_put(where, torch.where(touched < 0, touched * penalty, touched / penalty) + offset.float())


def _masked(scores: Tensor, masks: Tensor) -> Tensor:
    """`masks` is [masked rows, the row then its words]."""
    rows, bits = masks[:, 0].long(), masks[:, 1:, None] >> torch.arange(32, device=masks.device, dtype=torch.int32)
    allowed = (bits & 1).flatten(1)[:, : scores.shape[1]].bool()
    return scores.index_put((rows,), torch.where(allowed, scores[rows], -math.inf))


def _reach(weights: Tensor, mass: Tensor) -> Tensor:
    """The index at which each row's running sum reaches this share of its total."""
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cumulative, mass * cumulative[:, -1:]).clamp(max=weights.shape[1] - 1)


def _is_typical(weights: Tensor, mass: Tensor) -> Tensor:
    probabilities = weights.double() / weights.sum(dim=1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(dim=1, keepdim=True)
    oddness: Tensor = (-probabilities.log() - entropy).abs()
    ascending, order = oddness.sort(dim=1)
    return oddness <= ascending.gather(1, _reach(probabilities.gather(1, order), mass))


def _outcome(question: SamplingRow, answer: list[float]) -> SamplingResult:
    token, best_score, best_logit, *log_probabilities = answer
    if not math.isfinite(best_score):
        return no_token_error(math.isfinite(best_logit))
    if question.logprobs is None:
        return SampledToken(int(token))
    own, *ranked = log_probabilities
    values, ids = ranked[: len(ranked) // 2], map(int, ranked[len(ranked) // 2 :])
    return SampledToken(int(token), own, list(zip(ids, values, strict=True))[: question.logprobs])
