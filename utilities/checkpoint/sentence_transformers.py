"""Read what sentence-transformers stores beside a model: its modules, its length and its prompts.

Each setting is used, known to be harmless, or a reason to refuse the checkpoint.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from utilities.checkpoint.files import MODULES_FILE, read_config, read_optional_json
from utilities.errors import LoadError

# The older spelling of a pooling config, in the order in which the results are joined.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The keys of each file that we use, or that change no result beyond rounding.
GENERAL_KEYS = """
    __version__ activation_fn default_prompt_name keep_in_fp32_modules model_type prompts requirements
    similarity_fn_name truncate_dim
    """.split()
TRANSFORMER_KEYS = """
    do_lower_case max_seq_length modality_config module_output_name processing_kwargs transformer_task unpad_inputs
    """.split()
FEATURE_KEYS = ["module_input_name", "module_output_name"]
MODULE_KEYS = {
    "Pooling": [*POOLING_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"],
    "Dense": [*FEATURE_KEYS, "in_features", "out_features", "bias", "activation_function", "use_residual"],
    "Normalize": FEATURE_KEYS,
    "LogitScore": ["true_token_id", "false_token_id", "module_input_name"],
}
# The values of the Transformer module's settings that say to do as we do.
SUPPORTED_VALUES = {
    "transformer_task": ("feature-extraction", "sequence-classification", "text-generation", "any-to-any"),
    "module_output_name": ("token_embeddings", "scores", "causal_logits"),
    "method": ("forward",),
    "method_output_name": ("last_hidden_state", "logits"),
    "format": ("auto", "flat", "structured"),
}
PROCESSING_KEYS = ("chat_template", "audio", "image", "video")  # the last three do not concern text
# Under `chat_template`, these are not the template's variables. They change how its text is tokenized.
TOKENIZING_KEYS = ("max_length", "padding", "restore_suffix", "return_tensors", "truncation")
RUNTIME_PACKAGES = {"pytorch": "torch", "torch": "torch", "tokenizers": "tokenizers", "transformers": "transformers"}


@dataclass(frozen=True)
class Module:
    """One of the steps that follow the transformer, such as Pooling, Dense or Normalize."""

    kind: str
    folder: Path

    @property
    def config(self) -> dict[str, Any]:
        config = read_optional_json(self.folder / "config.json")
        _refuse_other_keys(config, MODULE_KEYS.get(self.kind, config), self.folder / "config.json")
        return config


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
    is_language_model: bool
    default_pooling: str  # for a checkpoint that has no modules
    uses_template: bool | None  # whether texts go through the chat template. None if the checkpoint does not say.
    takes_parts: bool | None  # whether that template reads a message's content as a list of parts
    template_variables: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> SentenceTransformersConfig:
        transformer = _read_transformer_settings(folder)
        general_file = folder / "config_sentence_transformers.json"
        general = read_optional_json(general_file)
        if general.get("model_type") not in (None, "SentenceTransformer", "CrossEncoder"):
            raise LoadError(f"{folder} is a {general['model_type']}. We serve dense embeddings and cross-encoders")
        _refuse_other_keys(general, GENERAL_KEYS, general_file)
        _check_requirements(general.get("requirements") or {}, general_file)
        prompts = general.get("prompts") or {}
        if general.get("default_prompt_name") not in (None, "query", "document", *prompts):
            raise LoadError(f"{general_file} has no prompt {general['default_prompt_name']!r}, which is its default")
        model = read_config(folder)
        activations = [
            general.get("activation_fn"),
            (model.get("sentence_transformers") or {}).get("activation_fn"),
            model.get("sbert_ce_default_activation_function"),
        ]
        modules = read_modules(folder)
        first, *others = modules or [Module("Transformer", folder)]
        if (first.kind, first.folder) != ("Transformer", folder):
            raise LoadError(
                f"{folder / MODULES_FILE} should begin with sentence-transformers' Transformer module in the model's "
                f"own folder, got {first.kind} in {first.folder}"
            )
        message = (transformer.get("modality_config") or {}).get("message") or {}
        is_causal_lm = has_architecture(model, "ForCausalLM")
        return cls(
            modules=tuple(others),
            max_length=transformer.get("max_seq_length"),
            lower_case=bool(transformer.get("do_lower_case")),
            prompts={name: text or "" for name, text in prompts.items()},
            default_prompt_name=general.get("default_prompt_name"),
            dimensions=general.get("truncate_dim"),
            score_activation=next(filter(None, activations), None),
            is_language_model=is_causal_lm,
            default_pooling="lasttoken" if is_causal_lm and model.get("is_causal", True) else "mean",
            uses_template=bool(message) if modules else None,
            takes_parts={"flat": False, "structured": True}.get(message.get("format", "auto")),
            template_variables=_template_variables(transformer),
        )


def pooling_modes(config: Mapping[str, Any]) -> list[str]:
    """Return the ways of pooling whose results a Pooling module joins."""
    modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def has_architecture(config: Mapping[str, Any], suffix: str) -> bool:
    return any(str(name).endswith(suffix) for name in config.get("architectures") or ())


def read_modules(folder: Path) -> list[Module]:
    file = folder / MODULES_FILE
    if not file.is_file():
        return []
    try:
        entries = json.loads(file.read_bytes())
        return [Module(_module_kind(entry["type"]), folder / entry["path"]) for entry in entries]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LoadError(f"{file} should be a JSON list of modules, each with a type and a path: {error}") from error


def _module_kind(class_path: str) -> str:
    """Return the name of one of sentence-transformers' classes. Another's keeps its path, as it may do anything."""
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def _read_transformer_settings(folder: Path) -> dict[str, Any]:
    """Return the Transformer module's settings, or raise if they ask for something that we would not do."""
    file = folder / "sentence_bert_config.json"
    if not file.is_file():  # early versions named it for the architecture
        file = min(folder.glob("sentence_*_config.json"), default=file)
    settings = read_optional_json(file)
    _refuse_other_keys(settings, TRANSFORMER_KEYS, file)
    _refuse_other_keys(settings.get("processing_kwargs") or {}, PROCESSING_KEYS, file)
    modalities = settings.get("modality_config") or {"text": {}}
    text = modalities.get("message", modalities.get("text"))
    if text is None:
        raise LoadError(f"{file} says that the model takes no text")
    _refuse_other_keys(text, SUPPORTED_VALUES, file)
    for key, value in (settings | text).items():
        if key in SUPPORTED_VALUES and value not in SUPPORTED_VALUES[key]:
            raise _unsupported(key, value, file)
    for key, value in _template_variables(settings).items():
        if key in TOKENIZING_KEYS:
            raise _unsupported(key, value, file)
    return settings


def _template_variables(transformer: Mapping[str, Any]) -> dict[str, Any]:
    return (transformer.get("processing_kwargs") or {}).get("chat_template") or {}


def _check_requirements(requirements: Mapping[str, Any], file: Path) -> None:
    """Raise if the checkpoint says that it needs another version of a library that runs it here."""
    for name in requirements.keys() & RUNTIME_PACKAGES:
        requirement = requirements[name]
        versions = str(requirement.get("specifier", "") if isinstance(requirement, dict) else requirement)
        installed = metadata.version(RUNTIME_PACKAGES[name])
        try:
            is_met = SpecifierSet(versions).contains(installed, prereleases=True)
        except InvalidSpecifier:
            raise _unsupported("requirements", requirements, file) from None
        if not is_met:
            raise LoadError(f"{file} requires {RUNTIME_PACKAGES[name]}{versions}, and {installed} is installed")


def _refuse_other_keys(settings: Mapping[str, Any], known: Collection[str], file: Path) -> None:
    for key, value in settings.items():
        if value and key not in known:
            raise _unsupported(key, value, file)


def _unsupported(key: str, value: Any, file: Path) -> LoadError:
    return LoadError(f"{file} sets {key} to {value!r}, which is not supported")
