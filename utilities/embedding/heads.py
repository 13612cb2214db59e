"""Load the head that turns a text's pooled vector into logits, for a model whose trunk is ours.

A head is small, so it runs in torch and in fp32, whatever the trunk's back end and format. It sees one text at a time.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import FLOAT_TYPES
from utilities.embedding.pooling import Step
from utilities.embedding.scores import Scoring
from utilities.errors import UnsupportedError
from utilities.kernels.tensor_ops import ACTIVATIONS, apply_soft_cap
from utilities.model.heads.hidden_states import Classifier, HiddenStates
from utilities.model.spec import DecoderSpec, find_activation


class ScoringHead(NamedTuple):
    pooling: str
    steps: list[Step]
    padding_id: int | None = None  # a text's last tokens are dropped while they are this one


def load_head(checkpoint: Checkpoint, spec: DecoderSpec, scoring: Scoring, device: torch.device) -> ScoringHead:
    """Return the checkpoint's head, or raise `UnsupportedError` if it is not the one that its family describes."""
    assert isinstance(spec.head, HiddenStates)
    if scoring.answer_ids:
        return _load_answers(checkpoint, spec, list(scoring.answer_ids), device)
    classifier = spec.head.classifier
    steps = _load_classifier(checkpoint, classifier, spec, len(scoring.labels), device)
    if classifier.pooling != "lasttoken":
        return ScoringHead(classifier.pooling, steps)
    # transformers reads the last token that is not padding. We drop those after it, which a causal model cannot see.
    if spec.is_bidirectional:
        raise UnsupportedError("it classifies by its last token, and looks in both directions")
    return ScoringHead(classifier.pooling, steps, checkpoint.config.get("pad_token_id"))


def _load_classifier(
    checkpoint: Checkpoint, classifier: Classifier, spec: DecoderSpec, labels: int, device: torch.device
) -> list[Step]:
    def read(module: str, *shape: int) -> dict[str, Tensor]:
        return {name: tensor.to(device, torch.float32, copy=True) for name, tensor in _read(checkpoint, module, shape)}

    hidden = spec.hidden_size
    steps: list[Step] = []
    if classifier.dense:
        steps.append(partial(functional.linear, **read(classifier.dense, hidden, hidden)))
        name = classifier.activation
        steps.append(torch.tanh if name == "tanh" else ACTIVATIONS[find_activation(name, "its head's activation")])
    if classifier.norm:
        norm = read(classifier.norm, hidden)
        steps.append(partial(functional.layer_norm, normalized_shape=[hidden], eps=spec.norm_eps, **norm))
    return [*steps, partial(functional.linear, **read(classifier.output, labels, hidden))]


def _load_answers(checkpoint: Checkpoint, spec: DecoderSpec, token_ids: list[int], device: torch.device) -> ScoringHead:
    """Return the head that gives the first token's logit, less that of any second. The other rows are not kept."""
    is_tied = checkpoint.config.get("tie_word_embeddings", True) and not spec.head_bias
    is_stored = any(name.startswith(f"{spec.names.head}.") for name in checkpoint.tensor_names)
    module = spec.names.embedding if is_tied and not is_stored else spec.names.head
    table = _read(checkpoint, module, (spec.vocab_size, spec.hidden_size))
    project: Step = partial(
        functional.linear, **{name: rows[token_ids].to(device, torch.float32) for name, rows in table}
    )
    scale, soft_cap = spec.logit_scale, spec.logit_soft_cap

    def compare(vector: Tensor) -> Tensor:
        logits = project(vector) * scale
        logits = apply_soft_cap(logits, soft_cap) if soft_cap else logits
        return logits[:1] - logits[1:].sum()

    return ScoringHead("lasttoken", [compare])


def _read(checkpoint: Checkpoint, module: str, shape: tuple[int, ...]) -> list[tuple[str, Tensor]]:
    """Return a module's `weight`, and its `bias` if it has one."""
    prefix = f"{module}."
    stored = {name.removeprefix(prefix) for name in checkpoint.tensor_names if name.startswith(prefix)}
    if stored - {"bias"} == {"weight"}:
        tensors = [(name, checkpoint.read(prefix + name)) for name in stored]
        shapes = {"weight": shape, "bias": shape[:1]}
        if all(tensor.shape == shapes[name] and tensor.dtype in FLOAT_TYPES for name, tensor in tensors):
            return tensors
    raise UnsupportedError(f"its head has no {module} of shape {list(shape)} in floating point")
