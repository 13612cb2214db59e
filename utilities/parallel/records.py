"""Batch a dataset's records without padding, and give each its own part of the model's output."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.auto import modeling_auto

WINDOW = 1024  # records that are sorted into batches together
IGNORED_LABEL = -100
# Their loss is a cross-entropy over tokens, so one record's can be had from a batch's logits.
LANGUAGE_MODELS = frozenset(
    name
    for kind in ("CAUSAL_LM", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM")
    for name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values()
)


class RecordBatch(NamedTuple):
    numbers: list[int]  # of its records in the dataset
    inputs: dict[str, Tensor]


class Batcher:
    """Only records of one shape share a batch. With no padding, any model gives each the result that it gets alone."""

    def __init__(self, model: Any, tokenizer: Any, batch_tokens: int) -> None:
        self._tokenizer, self._batch_tokens = tokenizer, batch_tokens
        self._accepted = set(inspect.signature(model.forward).parameters)
        self._splits_loss = type(model).__name__ in LANGUAGE_MODELS and not getattr(
            model.config, "output_router_logits", False
        )
        self._decoder_start = model.config.decoder_start_token_id if model.config.is_encoder_decoder else None

    def batches(self, records: Iterable[Any]) -> Iterator[RecordBatch]:
        """In the order of their first records, so that results can leave as early as possible."""
        numbered = enumerate(records)
        while window := list(islice(numbered, WINDOW)):
            alike: defaultdict[Any, list[tuple[int, dict[str, Tensor]]]] = defaultdict(list)
            for number, record in window:
                inputs = self._inputs(number, record)
                alike[tuple((name, each.shape, each.dtype) for name, each in sorted(inputs.items()))].append(
                    (number, inputs)
                )
            yield from sorted(
                (batch for group in alike.values() for batch in self._cut(group)), key=lambda each: each.numbers
            )

    def _cut(self, group: list[tuple[int, dict[str, Tensor]]]) -> Iterator[RecordBatch]:
        example = group[0][1]
        tokens = sum(example[name].numel() for name in ("input_ids", "decoder_input_ids") if name in example)
        size = 1 if "labels" in example and not self._splits_loss else max(self._batch_tokens // tokens, 1)
        for first in range(0, len(group), size):
            numbers, inputs = zip(*group[first : first + size], strict=True)
            yield RecordBatch(list(numbers), {name: torch.cat([each[name] for each in inputs]) for name in example})

    def _inputs(self, number: int, record: Any) -> dict[str, Tensor]:
        """As a batch of one. A dataset's other columns are left out."""
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, Mapping) or not ("input_ids" in record or isinstance(record.get("text"), str)):
            raise ValueError(f"Record {number} should be a text, or a dict with input_ids or text, got {record!r:.80}")
        if "input_ids" not in record:
            if self._tokenizer is None:
                raise ValueError(f"Record {number} is a text, but the model has no tokenizer. Pass tokenizer=")
            record = {**record, **self._tokenizer(record["text"])}
        inputs = {
            name: torch.as_tensor(value)
            for name, value in record.items()
            if name in self._accepted and value is not None
        }
        if not inputs["input_ids"].numel() or inputs["input_ids"].shape[:-1] not in ((), (1,)):
            raise ValueError(f"Record {number} should be one sequence of at least 1 token")
        if inputs["input_ids"].ndim == 1:
            inputs = {name: each[None] for name, each in inputs.items()}
        if self._decoder_start is not None and not {"labels", "decoder_input_ids"} & inputs.keys():
            inputs["decoder_input_ids"] = torch.tensor([[self._decoder_start]])
        return inputs


def split_output(output: Any, inputs: Mapping[str, Tensor]) -> Iterator[Any]:
    """Copies, since a view would carry the whole batch with it wherever it is sent."""
    size = len(inputs["input_ids"])
    if size == 1:
        yield output
        return

    def part(value: Any, row: int) -> Any:
        if isinstance(value, tuple | list):
            return tuple(part(each, row) for each in value)
        return value[row : row + 1].clone() if isinstance(value, Tensor) and value.shape[:1] == (size,) else value

    losses = _losses(output, inputs["labels"]) if "labels" in inputs else None
    for row in range(size):
        own = {name: part(value, row) for name, value in output.items()}
        yield type(output)(**own if losses is None else own | {"loss": losses[row].clone()})


def _losses(output: Any, labels: Tensor) -> Tensor:
    """Some models predict each label and some the next. The batch's own loss shows which this one does."""

    def totals(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(logits, targets.long(), strict=True)
        sums = [functional.cross_entropy(each.float(), target, reduction="sum") for each, target in pairs]
        return torch.stack(sums), (targets != IGNORED_LABEL).sum(dim=1)

    ways = [totals(output.logits[:, :-1], labels[:, 1:]), totals(output.logits, labels)]
    misses = torch.stack([(sums.sum() / counts.sum() - output.loss).abs() for sums, counts in ways])
    sums, counts = ways[int(misses.nan_to_num(torch.inf).argmin())]
    return sums / counts
