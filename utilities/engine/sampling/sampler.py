"""Sample a step's rows all at once, where its logits are, and fetch the results without waiting for any later step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from utilities.engine.sampling.types import UNEDITED, SampledToken, SamplingResult, SamplingRow, no_token_error
from utilities.kernels.sampling import EDIT_STAGES, NO_EDITS, NO_MASK, Result, SampleKernel, SamplingBatch, Status


class Sampler:
    """One step's sampling, which starts when this is made. The logits may be overwritten from then on."""

    def __init__(self, kernel: SampleKernel, logits: Tensor, rows: Sequence[SamplingRow]) -> None:
        self._rows = rows
        table = kernel(logits, pack_rows(rows)) if rows else torch.empty(0, len(Result))
        self.tokens = table[:, Result.TOKEN]  # on the device, for the next step
        self._table = _start_copy_to_host(table)

        # Few requests want more than their token, so torch does the rest.
        self._top: dict[int, tuple[Tensor, Tensor]] = {}  # the best logits and their ids, by the row's index
        self._distributions: dict[int, Tensor] = {}
        if wanting := [index for index, row in enumerate(rows) if row.logprobs]:
            self._find_top_logits(logits, wanting)
        for index, row in enumerate(rows):
            if row.wants_distribution:
                self._distributions[index] = _start_copy_to_host(logits[index].float().log_softmax(0))
        self._copied = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def collect(self) -> list[SamplingResult]:
        """Wait for the device, and return one result for each row."""
        if self._copied:
            self._copied.synchronize()
        table = self._table.numpy()
        tokens = table[:, Result.TOKEN].astype(np.int32).tolist()
        logprobs = (table[:, Result.LOGIT].astype(np.float64) - table[:, Result.LOG_TOTAL]).tolist()
        results: list[SamplingResult] = [
            SampledToken(token, None if row.logprobs is None else logprob)
            for row, token, logprob in zip(self._rows, tokens, logprobs, strict=True)
        ]
        for index, (top_logits, top_ids) in self._top.items():
            values = (top_logits.double() - float(table[index, Result.LOG_TOTAL])).tolist()
            results[index] = SampledToken(
                tokens[index], logprobs[index], list(zip(top_ids.tolist(), values, strict=True))
            )
        for index, distribution in self._distributions.items():
            results[index] = SampledToken(tokens[index], distribution=distribution.numpy())
        for index in np.flatnonzero(table[:, Result.STATUS]).tolist():
            results[index] = no_token_error(logits_are_finite=table[index, Result.STATUS] == Status.NONE_ALLOWED)
        return results

    def _find_top_logits(self, logits: Tensor, wanting: list[int]) -> None:
        counts = [min(self._rows[index].logprobs or 0, logits.shape[1]) for index in wanting]
        if not logits.is_cuda:  # row by row, because which of two equal logits is taken depends on the count
            self._top = {index: logits[index].topk(count) for index, count in zip(wanting, counts, strict=True)}
            return
        values, ids = map(_start_copy_to_host, logits.topk(max(counts)))
        self._top = {
            index: (values[index, :count], ids[index, :count]) for index, count in zip(wanting, counts, strict=True)
        }


def pack_rows(rows: Sequence[SamplingRow]) -> SamplingBatch:
    filters, draws, _, row_edits, row_masks, _ = zip(*rows, strict=True)
    edits, edit_bounds = NO_EDITS, np.zeros(len(rows) * EDIT_STAGES + 1, np.int32)
    if any(stages is not UNEDITED for stages in row_edits):
        stages = list(chain.from_iterable(row_edits))
        edits = np.frombuffer(b"".join(stages), np.float32).reshape(-1, 3)
        edit_bounds[1:] = np.fromiter(map(len, stages), np.int32).cumsum()
    masked_rows = [index for index, mask in enumerate(row_masks) if mask is not None]
    mask_numbers = np.full(len(rows), NO_MASK, np.int32)
    mask_numbers[masked_rows] = range(len(masked_rows))
    return SamplingBatch(
        filters=np.fromiter(chain.from_iterable(filters), np.float32).reshape(len(rows), -1),
        draws=np.array(draws, np.float64),
        edits=edits,
        edit_bounds=edit_bounds,
        masks=np.stack([row_masks[index] for index in masked_rows]) if masked_rows else np.empty((0, 0), np.uint8),
        mask_numbers=mask_numbers,
    )


def _start_copy_to_host(tensor: Tensor) -> Tensor:
    """Start copying a tensor to the CPU. From a GPU, the copy has its values only once the device has got that far."""
    return tensor.to("cpu", non_blocking=True)
