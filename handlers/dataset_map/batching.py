"""Batch a dataset's records without padding, and give each its own part of the model's output."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.auto import modeling_auto

WINDOW = 1024  # records that are sorted into batches together
PADDED_SEPARATELY = ("labels", "decoder_input_ids", "decoder_attention_mask")  # in an encoder-decoder model


class RecordBatch(NamedTuple):
    numbers: list[int]  # of its records in the dataset
    inputs: dict[str, Tensor]
    label_shift: int | None = None  # how far ahead each position's label is


class Batcher:
    """Only records of one shape share a batch. With no padding, any model gives each the result that it gets alone."""

    def __init__(self, model: Any, tokenizer: Any, batch_tokens: int) -> None:
        self._tokenizer, self._batch_tokens = tokenizer, batch_tokens
        # A subclass's forward may only pass its keywords on.
        forwards = [vars(each)["forward"] for each in type(model).__mro__ if "forward" in vars(each)]
        self._accepted = {name for forward in forwards for name in inspect.signature(forward).parameters}
        self._label_shift = _label_shift(model)
        self._never_batched = getattr(model.config, "output_router_logits", False)  # they have no axis of records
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
        alone = self._never_batched or ("labels" in example and self._label_shift is None)
        size = 1 if alone else max(self._batch_tokens // tokens, 1)
        for first in range(0, len(group), size):
            numbers, inputs = zip(*group[first : first + size], strict=True)
            yield RecordBatch(
                list(numbers), {name: torch.cat([each[name] for each in inputs]) for name in example}, self._label_shift
            )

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
            name: _tensor(value) for name, value in record.items() if name in self._accepted and value is not None
        }
        if not inputs["input_ids"].numel() or inputs["input_ids"].shape[:-1] not in ((), (1,)):
            raise ValueError(f"Record {number} should be one sequence of at least 1 token")
        if inputs["input_ids"].ndim == 1:
            inputs = {name: each[None] for name, each in inputs.items()}
        if "attention_mask" in inputs:
            inputs = _unpadded(inputs, but=() if self._decoder_start is None else PADDED_SEPARATELY)
        if self._decoder_start is not None and not {"labels", "decoder_input_ids"} & inputs.keys():
            inputs["decoder_input_ids"] = torch.tensor([[self._decoder_start]])
        return inputs


def _tensor(value: Any) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor if tensor.is_floating_point() else tensor.long()


def _unpadded(inputs: dict[str, Tensor], but: Collection[str]) -> dict[str, Tensor]:
    """Without the masked positions at either end."""
    mask = inputs["attention_mask"]
    if mask.shape != inputs["input_ids"].shape or not mask.any():
        return inputs
    kept = mask[0].nonzero()
    span = slice(int(kept[0]), int(kept[-1]) + 1)
    return {
        name: each[:, span] if each.shape == mask.shape and name not in but else each for name, each in inputs.items()
    }


def _label_shift(model: Any) -> int | None:
    """None unless its loss is known to be a cross-entropy over tokens, which a batch's logits give for each record."""

    def is_for(kind: str) -> bool:
        return type(model).__name__ in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values()

    if is_for("MASKED_LM") or is_for("SEQ_TO_SEQ_CAUSAL_LM"):
        return 0
    shifts_itself = not hasattr(model.config, "decoder_layers") and model.config.model_type != "xlnet"
    return 1 if is_for("CAUSAL_LM") and shifts_itself else None


def split_output(output: Any, inputs: Mapping[str, Tensor], label_shift: int | None) -> Iterator[Any]:
    """Copies, since a view would carry the whole batch with it wherever it is sent."""
    size = len(inputs["input_ids"])
    if size == 1:
        yield output
        return

    def part(value: Any, row: int) -> Any:
        if isinstance(value, tuple | list):
            return tuple(part(each, row) for each in value)
        return value[row : row + 1].clone() if isinstance(value, Tensor) and value.shape[:1] == (size,) else value

    losses = _losses(output.logits, inputs["labels"], label_shift or 0) if "labels" in inputs else None
    for row in range(size):
        own = {name: part(value, row) for name, value in output.items()}
        yield type(output)(**own if losses is None else own | {"loss": losses[row]})


def _losses(logits: Tensor, labels: Tensor, shift: int) -> list[Tensor]:
    pairs = zip(logits[:, : logits.shape[1] - shift], labels[:, shift:], strict=True)
    return [functional.cross_entropy(own.float(), targets) for own, targets in pairs]
