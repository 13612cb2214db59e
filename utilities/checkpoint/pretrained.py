"""Prepare a checkpoint for transformers' own model classes, and check that they lose nothing of it."""

from __future__ import annotations

import json
import logging
import math
import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers  # its AutoModel classes are named where they are used, since they import its modelling code
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from transformers import CONFIG_MAPPING, AutoConfig

from utilities.checkpoint.config import (
    INSTALLED_VERSION,
    Config,
    has_rope_scaling,
    needs_newer_transformers,
    translate_config,
    without_keys,
)
from utilities.checkpoint.containment import view_of
from utilities.checkpoint.files import ADAPTER_CONFIG, INDEX_FILES, small_files, weight_files
from utilities.checkpoint.leftovers import needed_tensors
from utilities.checkpoint.multimodal import WRAPPERS, unwrapped_name
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError

logger = logging.getLogger(__name__)


class Fault(NamedTuple):
    """Versions of transformers whose code for a model gives other results than the latest version's."""

    versions: str
    setting: str | None = None  # the one that brings the fault out, if it takes one
    applies_to: Callable[[Config], bool] = lambda _: True


def _reaches_its_window(config: Config) -> bool:
    return bool((config.get("sliding_window") or math.inf) < config.get("max_position_embeddings", math.inf))


FAULTS = {
    "bamba": Fault(">=5,<5.10"),  # rotates the whole of each head, and not half of it
    "big_bird": Fault(">=5.6,<5.10"),
    "moshi": Fault("<5.10", "sliding_window", _reaches_its_window),
    "nemotron_h": Fault("<5.10"),
    "olmo3": Fault(">=5,<5.10", "rope_scaling", has_rope_scaling),  # also scales the layers that have a window
    "phimoe": Fault("<5", "sliding_window", _reaches_its_window),
    "roformer": Fault(">=5.6,<5.10"),
    "zamba2": Fault("<5.10"),
}
EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|word_embeddings|wte)\.weight")
HEAD = re.compile(r"(lm_head|embed_out)\.weight")
# Settings that change the results and not the tensors, and that some supported version lacks. Each has the value that
# such a version behaves as if it had.
NEWER_SETTINGS = {
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "time_step_limit": [0.0, math.inf],
    "use_bidirectional_attention": False,
}
# Keys that some version lacks and does not need: they concern training or speed, or repeat what other keys say.
HARMLESS_KEYS = frozenset(
    """
    architectures auto_map bos_token_id decoder_start_token_id eod_token_id eos_token_id full_attn_idxs layer_types
    no_rope_layer_interval num_nextn_predict_layers original_max_position_embeddings output_router_logits pad_token_id
    partial_rotary_factor pretraining_tp qk_head_dim quantization_config rope_scaling torch_dtype use_associative_scan
    use_cache use_mamba_kernels use_mambapy
    """.split()
)
# These choose a kernel, and may name a repository on the Hub, whose code transformers would download and run.
KERNEL_KEYS = re.compile(r"_?(attn|experts)_implementation\w*")


def transformers_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Return the config object with which the installed transformers runs the model that the checkpoint describes."""
    if checkpoint.is_gguf:
        raise LoadError(
            "This needs transformers' own model, which is not built from GGUF. Use a safetensors checkpoint"
        )
    config = translate_config(checkpoint.stored_config)
    if not trust_remote_code:
        config = without_keys(config, KERNEL_KEYS)
    text = config["text_config"] if checkpoint.is_multimodal else config
    if checkpoint.is_multimodal:  # the two must agree, since versions differ in which one they read
        text["model_type"] = checkpoint.config["model_type"]
        is_tied = checkpoint.config.get("tie_word_embeddings")
        if is_tied is not None:
            config["tie_word_embeddings"] = text["tie_word_embeddings"] = is_tied
    if _has_its_own_head(checkpoint):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = False

    is_built_in = config.get("model_type") in CONFIG_MAPPING
    if not is_built_in or (trust_remote_code and "auto_map" in config):
        loaded = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
        return type(loaded).from_dict(config, name_or_path=str(checkpoint.folder))
    _refuse_faulty_version(checkpoint.config)
    _refuse_ignored_settings(checkpoint)
    _refuse_ignored_quantization(checkpoint)
    with tempfile.TemporaryDirectory() as folder:  # AutoConfig reads only files, and does more than pick a class
        Path(folder, "config.json").write_text(json.dumps(config))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def folder_for_transformers(checkpoint: Checkpoint, trust_remote_code: bool) -> AbstractContextManager[Path]:
    """Return a view of the files from which transformers may build the model. It never includes an adapter."""
    folder = checkpoint.folder
    if trust_remote_code:  # which may read any of them
        return view_of(folder, set(folder.iterdir()) - {folder / ADAPTER_CONFIG})
    weights = weight_files(folder)
    indexes = [name for name in INDEX_FILES if weights[0].suffix in Path(name).suffixes]
    return view_of(folder, weights + small_files(folder, patterns=["config.json", "generation_config.json", *indexes]))


def generating_class(checkpoint: Checkpoint, config: Any) -> Any:
    """Return the transformers auto class that generates text with this checkpoint."""
    if checkpoint.is_multimodal:
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    has_a_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "auto_map" in checkpoint.config
    if "vision_config" in checkpoint.config and not has_a_text_class:
        raise LoadError(
            f"config.json has model_type {config.model_type!r}, whose text model cannot be served without the rest. "
            f"Use a text model, or one of these multimodal types: {', '.join(WRAPPERS)}"
        )
    return transformers.AutoModelForCausalLM


def check_loaded_model(checkpoint: Checkpoint, model: Any, loading_info: Mapping[str, Collection[str]]) -> None:
    """Raise if transformers filled a tensor with noise, or dropped one that is not known to be harmless."""
    model_name = type(model).__name__
    # BERT's pooler is absent from many checkpoints, and nothing that we use depends on it.
    missing = sorted(name for name in loading_info["missing_keys"] if not name.startswith("pooler."))
    dropped = list(loading_info["unexpected_keys"])
    if model.can_generate():
        missing = list(filter(checkpoint.is_served, missing))
        dropped = list(filter(checkpoint.is_served, dropped))
    if missing:
        raise LoadError(f"{checkpoint.folder} lacks {len(missing)} tensors of {model_name}, such as {missing[0]}")

    if not model.can_generate() or "text_config" in checkpoint.config:
        # The model is then only some of the checkpoint's parts: it may lack a head, a decoder or a vision tower.
        parts = {_part_of(name, model) for name in model.state_dict()}
        dropped = [name for name in dropped if _part_of(name, model) in parts]
    if needed := needed_tensors(checkpoint, dropped):
        problem = f"{checkpoint.folder} has {len(needed)} tensors that {model_name} lacks, such as {needed[0]}"
        if _is_from_newer_transformers(checkpoint):
            raise needs_newer_transformers(problem)
        raise LoadError(f"{problem}. It would run as another model without them")
    _report_unknown_keys(checkpoint)


def version_advice(checkpoint: Checkpoint) -> str:
    """Return a sentence to add to a failure of transformers if a newer version saved the checkpoint, or else ""."""
    if not _is_from_newer_transformers(checkpoint):
        return ""
    saved_by = checkpoint.stored_config["transformers_version"]
    return f". transformers {saved_by} saved it and this is {INSTALLED_VERSION}, so try a newer one"


def _part_of(tensor_name: str, model: Any) -> str:
    """Return the top module that a tensor is in, such as `layers` or `lm_head`, whichever class saved it."""
    wrappers = (model.base_model_prefix, "model", "language_model", "text_model")
    return next((module for module in tensor_name.split(".") if module not in wrappers), "")


def _has_its_own_head(checkpoint: Checkpoint) -> bool:
    """Whether the head is stored, and differs from the embedding. transformers 4 would tie the two regardless."""
    if checkpoint.config.get("is_encoder_decoder"):  # there, tying also decides whether the output is scaled
        return False
    stored = {unwrapped_name(name): name for name in filter(checkpoint.is_served, checkpoint.tensor_names)}
    head = next((stored[name] for name in stored if HEAD.fullmatch(name)), None)
    embedding = next((stored[name] for name in stored if EMBEDDING.fullmatch(name)), None)
    if head is None or embedding is None:
        return False
    return not torch.equal(checkpoint.read(head), checkpoint.read(embedding))


def _is_from_newer_transformers(checkpoint: Checkpoint) -> bool:
    try:
        return Version(str(checkpoint.stored_config.get("transformers_version"))) > INSTALLED_VERSION
    except InvalidVersion:
        return False


def _unknown_settings(checkpoint: Checkpoint) -> Config:
    """Return the text model's settings that a newer transformers saved and the installed one lacks."""
    config = checkpoint.config.get("text_config") or checkpoint.config
    if not _is_from_newer_transformers(checkpoint) or config.get("model_type") not in CONFIG_MAPPING:
        return {}
    defaults = CONFIG_MAPPING[config["model_type"]]()
    return {key: value for key, value in config.items() if value is not None and not hasattr(defaults, key)}


def _refuse_faulty_version(config: Config) -> None:
    """Raise if the installed version's code for this model is known to give wrong results."""
    model_type = config.get("model_type", "")
    fault = FAULTS.get(model_type)
    if (
        fault
        and SpecifierSet(fault.versions).contains(INSTALLED_VERSION, prereleases=True)
        and fault.applies_to(config)
    ):
        subject = f"sets {fault.setting} for" if fault.setting else "has"
        raise needs_newer_transformers(f"config.json {subject} model_type {model_type!r}")


def _refuse_ignored_settings(checkpoint: Checkpoint) -> None:
    """Raise if the config sets something that changes the results, and that the installed version would ignore."""
    unknown = _unknown_settings(checkpoint)
    for key, assumed in NEWER_SETTINGS.items():
        if unknown.get(key, assumed) != assumed:
            raise needs_newer_transformers(f"config.json sets {key} to {unknown[key]!r}")
    if "sliding_attention" in unknown.get("layer_types", ()):
        raise needs_newer_transformers("config.json gives layers a sliding window in layer_types")


def _refuse_ignored_quantization(checkpoint: Checkpoint) -> None:
    """Raise for a method that transformers lacks. It would take the quantized numbers for the weights themselves."""
    if checkpoint.quantization_config is None:
        return
    from transformers.quantizers import AutoHfQuantizer  # here, because it takes seconds to import

    if not AutoHfQuantizer.supports_quant_method(checkpoint.quantization_config):
        method = checkpoint.quantization_config.get("quant_method")
        raise LoadError(
            f"{checkpoint.folder} is quantized with {method!r}, which transformers {INSTALLED_VERSION} does not read. "
            "Use a checkpoint that is not quantized, or one of those in docs/quantization.md"
        )


def _report_unknown_keys(checkpoint: Checkpoint) -> None:
    """Name the other keys that have no effect. Trainers and publishers add keys that no version reads."""
    if ignored := sorted(_unknown_settings(checkpoint).keys() - NEWER_SETTINGS.keys() - HARMLESS_KEYS):
        logger.warning(
            "transformers %s does not know these keys of config.json, which a newer version saved: %s. If they change "
            "the model, install that version.",
            INSTALLED_VERSION,
            ", ".join(ignored),
        )
