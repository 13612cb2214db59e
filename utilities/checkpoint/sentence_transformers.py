"""Read what sentence-transformers stores beside a model: its modules, its length and its prompts.

It imports no torch, since a host asks it what kind of service a checkpoint needs.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utilities.checkpoint.files import MODULES_FILE, read_config, read_optional_json
from utilities.errors import LoadError
from utilities.settings import Task

# The older spelling of a pooling config, in the order in which the results are joined.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The settings of the Transformer module that we do not read, with the values at which they change nothing.
NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_output_name": ("token_embeddings", "scores"),
    "unpad_inputs": (True, False),
}


@dataclass(frozen=True)
class Module:
    """One of the steps that follow the transformer, such as Pooling, Dense or Normalize."""

    kind: str
    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        return read_optional_json(self.folder / "config.json")


@dataclass(frozen=True)
class SentenceTransformersConfig:
    """A checkpoint's settings. One that sentence-transformers did not save gets that library's defaults."""

    modules: tuple[Module, ...]
    max_length: int | None
    lower_case: bool
    prompts: Mapping[str, str]
    default_prompt_name: str | None
    dimensions: int | None
    score_activation: str | None  # of a cross-encoder, as the path of a class of torch's

    @classmethod
    def read(cls, folder: Path) -> SentenceTransformersConfig:
        transformer = read_optional_json(folder / "sentence_bert_config.json")
        general = read_optional_json(folder / "config_sentence_transformers.json")
        _refuse_unknown_settings(transformer)
        if general.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise LoadError(f"{folder} is a {general['model_type']}. We serve dense embeddings and cross-encoders")
        model = read_config(folder)
        activations = [
            general.get("activation_fn"),
            (model.get("sentence_transformers") or {}).get("activation_fn"),
            model.get("sbert_ce_default_activation_function"),
        ]
        first, *others = _read_modules(folder) or [Module("Transformer", folder)]
        if (first.kind, first.folder) != ("Transformer", folder):
            raise LoadError(f"{folder / MODULES_FILE} should begin with a Transformer module in the model's own folder")
        return cls(
            modules=tuple(others),
            max_length=transformer.get("max_seq_length"),
            lower_case=bool(transformer.get("do_lower_case")),
            prompts={name: text or "" for name, text in (general.get("prompts") or {}).items()},
            default_prompt_name=general.get("default_prompt_name"),
            dimensions=general.get("truncate_dim"),
            score_activation=next(filter(None, activations), None),
        )


def detect_task(folder: Path) -> Task:
    """Return what a checkpoint is for. A classifier with one output is a cross-encoder."""
    config = read_config(folder)
    is_classifier = any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())
    if any(module.kind == "Pooling" for module in _read_modules(folder)):
        return "text-embedding"
    if is_classifier and config.get("num_labels", len(config.get("id2label") or ())) == 1:
        return "text-ranking"
    return "text-generation"


def pooling_modes(config: Mapping[str, Any]) -> list[str]:
    """Return the ways of pooling whose results a Pooling module joins."""
    modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _read_modules(folder: Path) -> list[Module]:
    file = folder / MODULES_FILE
    if not file.is_file():
        return []
    try:
        entries = json.loads(file.read_bytes())
        return [Module(entry["type"].rpartition(".")[2], folder / entry["path"]) for entry in entries]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"{file} should be a JSON list of modules, each with a type and a path: {error}") from error


def _refuse_unknown_settings(transformer: Mapping[str, Any]) -> None:
    """Raise if the Transformer module is set to do something that we would not, such as apply a chat template."""
    for key, value in transformer.items():
        is_plain_text = (
            key == "modality_config" and isinstance(value, dict) and "text" in value and "message" not in value
        )
        is_read = key in ("max_seq_length", "do_lower_case")
        if value and not (is_read or is_plain_text or value in NEUTRAL_SETTINGS.get(key, ())):
            raise LoadError(f"sentence_bert_config.json sets {key} to {value!r}, which is not supported")
