"""Tell what a checkpoint is for. This file imports no torch, since a host asks it which service a checkpoint needs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from utilities.checkpoint.files import read_config
from utilities.checkpoint.sentence_transformers import has_architecture, read_modules
from utilities.errors import LoadError
from utilities.settings import Task

CLASSIFIER = "ForSequenceClassification"
# By the ending of the name of the checkpoint's class.
UNSERVED_TASKS = {
    "ForAudioClassification": "audio classification",
    "ForCTC": "speech recognition",
    "ForImageClassification": "image classification",
    "ForMaskedLM": "filling masks",
    "ForMultipleChoice": "multiple choice",
    "ForObjectDetection": "object detection",
    "ForQuestionAnswering": "question answering",
    "ForTokenClassification": "token classification",
    "RewardModel": "rewards from a head in its own code",
}


def choose_task(folder: Path, configured: Task | None) -> Task:
    """Return the task that the option names, or else the checkpoint's own. A classifier with one output reranks."""
    if configured not in (None, "text-embedding"):
        return configured
    config = read_config(folder)
    kinds = [module.kind for module in read_modules(folder)]
    if any(kind.endswith("Pooling") for kind in kinds):
        return "text-embedding"
    is_classifier = has_architecture(config, CLASSIFIER)
    if "LogitScore" in kinds or (is_classifier and len(label_names(config)) == 1):
        return "text-ranking"  # even if the option says text-embedding, which is LMI's task for both
    if configured:
        return configured
    if is_classifier:
        return "text-classification"
    for ending, task in UNSERVED_TASKS.items():
        if has_architecture(config, ending):
            raise LoadError(
                f"{folder} is a model for {task}, which is not served. Models that generate, embed, rerank or classify "
                "whole texts are. To embed texts with its trunk, set option.task=text-embedding"
            )
    return "text-generation"


def label_names(config: Mapping[str, Any]) -> list[str]:
    """Return the name of each of a classifier's outputs, with transformers' defaults for those that have none."""
    names = config.get("id2label") or {}
    count = config.get("num_labels") or len(names) or 2
    if not isinstance(names, dict) or not isinstance(count, int):
        raise LoadError("config.json should have an object as id2label, and a number as num_labels")
    by_index = {str(index): str(name) for index, name in names.items()}
    return [by_index.get(str(index), f"LABEL_{index}") for index in range(count)]
