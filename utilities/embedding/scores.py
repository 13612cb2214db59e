"""What a classifier's or a reranker's outputs are, and how its logits become scores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.sentence_transformers import SentenceTransformersConfig, has_architecture
from utilities.checkpoint.tasks import CLASSIFIER, label_names
from utilities.embedding.pooling import load_activation
from utilities.errors import LoadError
from utilities.settings import Task

ScoreFunction = Callable[[Tensor], Tensor]
# By the names that transformers' pipeline has for them.
SCORE_FUNCTIONS: dict[str, ScoreFunction] = {
    "none": lambda logits: logits,
    "sigmoid": torch.sigmoid,
    "softmax": partial(torch.softmax, dim=-1),
}
ANSWERS = ("yes", "no")


@dataclass(frozen=True)
class Scoring:
    """The outputs of a sequence classifier, or of a language model that is asked whether a document fits a query."""

    labels: list[str]
    # The language model's tokens for yes and, if it has one, for no. Its one logit is the first's less the second's.
    answer_ids: tuple[int, ...]
    to_classify: ScoreFunction  # as in transformers' pipeline
    to_rerank: ScoreFunction  # as in sentence-transformers

    @classmethod
    def read(cls, checkpoint: Checkpoint, config: SentenceTransformersConfig, tokenizer: Any, task: Task) -> Scoring:
        stored = checkpoint.stored_config
        is_classifier = has_architecture(stored, CLASSIFIER) or not (config.modules or config.is_language_model)
        if [module.kind for module in config.modules] not in ([], [] if is_classifier else ["LogitScore"]):
            raise LoadError(f"{checkpoint.folder} cannot score texts with the modules that its modules.json lists")
        labels = label_names(stored) if is_classifier else [ANSWERS[0]]
        if task == "text-ranking" and len(labels) != 1:
            raise LoadError(f"{checkpoint.folder} cannot rerank: it has {len(labels)} labels, and a reranker has 1")
        if task == "text-classification" and not is_classifier:
            raise LoadError(f"{checkpoint.folder} cannot classify: it is a language model, with no head for that")
        return cls(
            labels=labels,
            answer_ids=() if is_classifier else _find_answer_ids(checkpoint, config, tokenizer),
            to_classify=SCORE_FUNCTIONS[_usual_function(stored.get("problem_type"), len(labels))],
            to_rerank=load_activation(config.score_activation or "torch.nn.Sigmoid"),
        )


@torch.inference_mode()
def to_scores(logits: NDArray[np.float32], function: ScoreFunction) -> NDArray[np.float32]:
    """Apply a function to each text's logits alone, since torch rounds otherwise at other places in an array."""
    return np.stack([function(row).numpy() for row in torch.from_numpy(logits)])


def _usual_function(problem_type: str | None, label_count: int) -> str:
    if problem_type == "regression":
        return "none"
    return "sigmoid" if problem_type == "multi_label_classification" or label_count == 1 else "softmax"


def _find_answer_ids(checkpoint: Checkpoint, config: SentenceTransformersConfig, tokenizer: Any) -> tuple[int, ...]:
    """Return the tokens that sentence-transformers' LogitScore module names, or else those of "yes" and "no"."""
    token_ids: tuple[Any, ...]
    if config.modules:
        named = config.modules[0].config
        true_id, false_id = named.get("true_token_id"), named.get("false_token_id")
        token_ids = (true_id,) if false_id is None else (true_id, false_id)
        problem = f"{config.modules[0].folder}/config.json should name tokens of the model"
    else:
        token_ids = tuple(map(tokenizer.backend_tokenizer.token_to_id, ANSWERS))
        problem = f'{checkpoint.folder} is a language model, which scores by its tokens "yes" and "no", but lacks them'
    if not all(isinstance(token_id, int) and 0 <= token_id < len(tokenizer) for token_id in token_ids):
        raise LoadError(problem)
    return token_ids
