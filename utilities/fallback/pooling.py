"""Run transformers' own model to embed or score texts, in padded batches of texts that are about equally long."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from packaging.version import Version
from torch import Tensor
from torch.nn import functional

from utilities.checkpoint.reader import Checkpoint
from utilities.engine.pooling import PoolingResult, TableSizes
from utilities.engine.runners.pooling import Pooler, PoolingRunner
from utilities.engine.sequence import ScheduledSequence, Sequence
from utilities.errors import LoadError, as_step_error
from utilities.fallback.matrices import Kernels
from utilities.fallback.model import load_pretrained, stated_positions
from utilities.settings import Settings
from utilities.types import Text

PASS_COST_IN_TOKENS = 48  # the fixed cost of a forward pass, which is weighed against that of padding
READS_IS_CAUSAL = Version(transformers.__version__) >= Version("5.2")
UNCHECKED = 1 << 30  # the size of a table that the config does not describe


class PaddedModel:
    """transformers' model, as a function from some texts to their vectors or logits.

    With `pool` it embeds. With `answer_ids` it is a language model, and its one logit is that of the first of those
    tokens less that of any second. With neither it is a classifier.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: Settings,
        device: torch.device,
        kernels: Kernels | None,
        pool: Pooler | None,
        answer_ids: tuple[int, ...],
    ) -> None:
        self.device = device
        self._pool = pool
        self._answer_ids = answer_ids
        if settings.dtype == "auto" and device.type == "cpu":  # most processors only emulate 16-bit arithmetic
            settings = settings.model_copy(update={"dtype": "float32"})
        module = load_pretrained(self._model_class(checkpoint), checkpoint, settings, device, kernels)
        if answer_ids:
            _keep_rows(module.get_output_embeddings(), answer_ids)
        if module.config.is_encoder_decoder and pool and hasattr(module, "decoder"):
            module = module.get_encoder()
        self.module = module
        self._config = config = module.config.get_text_config()
        is_built_in = type(module).__module__.startswith("transformers.")
        if is_built_in and not READS_IS_CAUSAL and getattr(config, "is_causal", True) is False:
            raise LoadError("config.json sets is_causal to false, which transformers ignores before 5.2. Upgrade it")
        config.use_cache = False
        self._stated_pad_id: int | None = getattr(config, "pad_token_id", None)
        place = f"the {kernels.backend.description}" if kernels else device
        self.description = f"transformers' {type(module).__name__} on {place}"
        takes_types = "token_type_ids" in inspect.signature(module.forward).parameters
        types = getattr(config, "type_vocab_size", None) or UNCHECKED
        self.sizes = TableSizes(getattr(config, "vocab_size", UNCHECKED), types if takes_types else 0)

    @property
    def positions(self) -> int | None:
        """The length of the longest text, if the config states one."""
        positions = stated_positions(self._config)
        # RoBERTa and its relatives count positions from after their padding token's id.
        table: Any = getattr(getattr(self.module.base_model, "embeddings", None), "position_embeddings", None)
        if positions and getattr(table, "padding_idx", None) is not None:
            positions -= table.padding_idx + 1
        return positions

    @torch.inference_mode()
    def run(self, texts: list[Text]) -> Tensor:
        """Return [texts, dimensions]. The texts have token types only if the model is to be given them."""
        lengths = [len(text.token_ids) for text in texts]
        token_ids = np.full((len(texts), max(lengths)), self._choose_pad_id(texts))
        type_ids, attended = np.zeros((2, *token_ids.shape), np.int64)
        for row, (text, length) in enumerate(zip(texts, lengths, strict=True)):
            token_ids[row, :length] = text.token_ids
            type_ids[row, : len(text.type_ids)] = text.type_ids
            attended[row, :length] = 1
        inputs = {"input_ids": token_ids, "attention_mask": attended}
        if any(text.type_ids for text in texts):
            inputs["token_type_ids"] = type_ids
        output = self.module(**{name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()})
        if self._pool:
            rows = zip(output.last_hidden_state, lengths, texts, strict=True)
            return torch.stack([self._pool(states[:length], text.unpooled) for states, length, text in rows])
        logits: Tensor = output.logits.float()
        if not self._answer_ids:
            return logits
        answers = logits[range(len(texts)), [length - 1 for length in lengths]]
        return answers[:, :1] - answers[:, 1:].sum(1, keepdim=True)

    def _model_class(self, checkpoint: Checkpoint) -> Any:
        if checkpoint.config.get("architectures") == ["T5EncoderModel"]:  # AutoModel would want a decoder too
            return transformers.T5EncoderModel
        if self._pool:
            return transformers.AutoModel
        if not self._answer_ids:
            return transformers.AutoModelForSequenceClassification
        is_multimodal = checkpoint.is_multimodal
        return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM

    def _choose_pad_id(self, texts: list[Text]) -> int:
        """Return the config's padding token, or else make it one that no text ends in.

        A decoder's classifier reads the last token that is not that one.
        """
        if self._stated_pad_id is not None:
            return self._stated_pad_id
        self._config.pad_token_id = pad_id = min(set(range(len(texts) + 1)) - {text.token_ids[-1] for text in texts})
        return pad_id


class PaddedRunner(PoolingRunner):
    """Runs steps of whole texts. A text that the model's code cannot take fails alone."""

    def __init__(self, model: PaddedModel) -> None:
        self.model = model

    def launch(self, step: list[ScheduledSequence], previous: object = None) -> list[PoolingResult]:
        results: dict[Sequence, PoolingResult] = {}
        for group in _group_by_length([scheduled.sequence for scheduled in step]):
            texts = [Text(sequence.tokens, sequence.token_types, sequence.unpooled) for sequence in group]
            results.update(zip(group, self._run(texts), strict=True))
        return [results[scheduled.sequence] for scheduled in step]

    def release(self, sequence: Sequence) -> None:
        """Do nothing: no text outlasts its step."""

    def _run(self, texts: list[Text]) -> list[PoolingResult]:
        try:
            return list(self.model.run(texts).cpu().numpy())
        except Exception as error:
            if len(texts) > 1:
                return [result for text in texts for result in self._run([text])]
            self.model.run([Text([0])])  # if this fails too, the model is at fault, and the engine must hear of it
            return [as_step_error(error)]


def _group_by_length(sequences: list[Sequence]) -> Iterator[list[Sequence]]:
    """Yield the sequences in groups that are each padded to their longest, starting a new one when that saves work."""
    group: list[Sequence] = []
    for sequence in sorted(sequences, key=lambda sequence: sequence.length):
        if group and (sequence.length - group[-1].length) * len(group) > PASS_COST_IN_TOKENS:
            yield group
            group = []
        group.append(sequence)
    yield group


def _keep_rows(head: torch.nn.Linear, token_ids: tuple[int, ...]) -> None:
    """Make a language model's head compute only these tokens' logits. A table that it was tied to stays whole."""
    rows = torch.tensor(token_ids, device=head.weight.device)
    head.weight = torch.nn.Parameter(functional.embedding(rows, head.weight))
    if head.bias is not None:
        head.bias = torch.nn.Parameter(head.bias[rows])
