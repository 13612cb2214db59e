"""Batch a dataset's records without padding, and split a batch's output back into one for each record."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from transformers.models.auto import modeling_auto

ModelInputs: TypeAlias = dict[str, Tensor]  # the keyword arguments of a model's forward

WINDOW = 1024  # the number of consecutive records that are grouped into batches together
# In an encoder-decoder model, `attention_mask` says nothing about the padding of these.
DECODER_INPUTS = ("labels", "decoder_input_ids", "decoder_attention_mask")


class MapBatch(NamedTuple):
    """The inputs of one forward pass, and which records they came from."""

    indices: list[int]  # of the records in the dataset
    inputs: ModelInputs
    label_shift: int | None = None  # how many positions ahead of its logits a label is


class MapBatcher:
    """Groups records of the same shape into batches.

    No padding is needed, so any model gives a record the result that it would get alone.
    """

    def __init__(self, model: Any, tokenizer: Any, batch_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._batch_tokens = batch_tokens
        self._input_names = _forward_parameter_names(model)
        self._label_shift = _label_shift(model)
        # Router logits have no batch dimension, so they could not be split by record.
        self._never_batch = getattr(model.config, "output_router_logits", False)
        self._decoder_start = model.config.decoder_start_token_id if model.config.is_encoder_decoder else None

    def batches(self, records: Iterable[Any]) -> Iterator[MapBatch]:
        """Yield batches in the order of their first records, so that results can be returned as early as possible."""
        indexed_records = enumerate(records)
        while window := list(islice(indexed_records, WINDOW)):
            by_shape: defaultdict[Any, dict[int, ModelInputs]] = defaultdict(dict)
            for index, record in window:
                inputs = self._to_inputs(index, record)
                shapes = tuple((name, tensor.shape, tensor.dtype) for name, tensor in sorted(inputs.items()))
                by_shape[shapes][index] = inputs
            batches = [batch for group in by_shape.values() for batch in self._split_group(group)]
            yield from sorted(batches, key=lambda batch: batch.indices[0])

    def _split_group(self, group: Mapping[int, ModelInputs]) -> Iterator[MapBatch]:
        """Split records of one shape, keyed by index, into batches that fit the token budget."""
        all_indices = list(group)
        example = group[all_indices[0]]
        batch_size = self._batch_size(example)
        for start in range(0, len(all_indices), batch_size):
            indices = all_indices[start : start + batch_size]
            inputs = {name: torch.cat([group[index][name] for index in indices]) for name in example}
            yield MapBatch(indices, inputs, self._label_shift)

    def _batch_size(self, example: ModelInputs) -> int:
        cannot_split_loss = "labels" in example and self._label_shift is None
        if self._never_batch or cannot_split_loss:
            return 1
        tokens = sum(example[name].numel() for name in ("input_ids", "decoder_input_ids") if name in example)
        return max(self._batch_tokens // tokens, 1)

    def _to_inputs(self, index: int, record: Any) -> ModelInputs:
        """Convert a record to a batch of one. Columns that the model does not take are left out."""
        columns = self._tokenize(index, record)
        inputs = {
            name: _to_tensor(value)
            for name, value in columns.items()
            if name in self._input_names and value is not None
        }
        input_ids = inputs["input_ids"]
        is_one_sequence = input_ids.shape[:-1] in ((), (1,))
        if input_ids.numel() == 0 or not is_one_sequence:
            raise ValueError(f"Record {index} should be one sequence of at least 1 token")
        if input_ids.ndim == 1:
            inputs = {name: tensor.unsqueeze(0) for name, tensor in inputs.items()}

        is_encoder_decoder = self._decoder_start is not None
        if "attention_mask" in inputs:
            inputs = _strip_padding(inputs, keep_whole=DECODER_INPUTS if is_encoder_decoder else ())
        if is_encoder_decoder and "labels" not in inputs and "decoder_input_ids" not in inputs:
            inputs["decoder_input_ids"] = torch.tensor([[self._decoder_start]])
        return inputs

    def _tokenize(self, index: int, record: Any) -> Mapping[str, Any]:
        """Return the record's columns, with `input_ids` made from its text if it has none."""
        if isinstance(record, str):
            record = {"text": record}
        if isinstance(record, Mapping) and "input_ids" in record:
            return record
        if not (isinstance(record, Mapping) and isinstance(record.get("text"), str)):
            raise ValueError(f"Record {index} should be a text, or a dict with input_ids or text, got {record!r:.80}")
        if self._tokenizer is None:
            raise ValueError(f"Record {index} is a text, but the model has no tokenizer. Pass tokenizer=")
        return {**record, **self._tokenizer(record["text"])}


def _forward_parameter_names(model: Any) -> set[str]:
    """Return the parameters of `forward` in the model's class and its bases, since a subclass may take **kwargs."""
    forwards = [vars(cls)["forward"] for cls in type(model).__mro__ if "forward" in vars(cls)]
    return {name for forward in forwards for name in inspect.signature(forward).parameters}


def _label_shift(model: Any) -> int | None:
    """Return how many positions ahead of its logits the model's loss takes each label.

    The result is None unless the loss is known to be a cross-entropy over tokens. Only then can each record's loss be
    computed from a batch's logits.
    """

    def has_head(task: str) -> bool:
        return type(model).__name__ in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()

    if has_head("MASKED_LM") or has_head("SEQ_TO_SEQ_CAUSAL_LM"):
        return 0
    # XLNet and the decoder halves of BART-like models count as causal, but do not shift their labels.
    shifts_labels = not hasattr(model.config, "decoder_layers") and model.config.model_type != "xlnet"
    return 1 if has_head("CAUSAL_LM") and shifts_labels else None


def _to_tensor(value: Any) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor if tensor.is_floating_point() else tensor.long()


def _strip_padding(inputs: ModelInputs, keep_whole: Collection[str]) -> ModelInputs:
    """Remove the masked positions at both ends from every input that has one value for each token."""
    mask = inputs["attention_mask"]
    if mask.shape != inputs["input_ids"].shape or not mask.any():
        return inputs
    unmasked = mask[0].nonzero()
    span = slice(int(unmasked[0]), int(unmasked[-1]) + 1)
    per_token = [name for name, tensor in inputs.items() if tensor.shape == mask.shape and name not in keep_whole]
    return inputs | {name: inputs[name][:, span] for name in per_token}


def split_output(output: Any, inputs: Mapping[str, Tensor], label_shift: int | None) -> Iterator[Any]:
    """Yield each record's own output, with its own loss, as if the model had run on it alone.

    The tensors are copies, since pickling a view would send the whole batch along with it.
    """
    batch_size = len(inputs["input_ids"])
    if batch_size == 1:
        yield output
        return

    def select_row(value: Any, row: int) -> Any:
        if isinstance(value, tuple | list):
            return tuple(select_row(item, row) for item in value)
        if isinstance(value, Tensor) and value.shape[:1] == (batch_size,):
            return value[row : row + 1].clone()
        return value

    losses = _losses_by_record(output.logits, inputs["labels"], label_shift or 0) if "labels" in inputs else None
    output_class = type(output)
    for row in range(batch_size):
        fields = {name: select_row(value, row) for name, value in output.items()}
        if losses is not None:
            fields["loss"] = losses[row]
        yield output_class(**fields)


def _losses_by_record(logits: Tensor, labels: Tensor, shift: int) -> Sequence[Tensor]:
    positions = logits.shape[1] - shift
    return [
        functional.cross_entropy(record_logits.float(), record_labels)
        for record_logits, record_labels in zip(logits[:, :positions], labels[:, shift:], strict=True)
    ]
