"""Translate a config.json that any transformers saved into one that the installed transformers reads correctly.

transformers keeps a key that it does not know, and then runs the model on the default of the key that it does know. A
config from a newer version therefore loads without complaint, as another model. Newer versions read most older
spellings, so nearly all translation goes backwards.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import transformers
from packaging.version import Version
from transformers import CONFIG_MAPPING

from utilities.checkpoint.validators import import_validators
from utilities.errors import LoadError, UnsupportedError

Config = dict[str, Any]

INSTALLED_VERSION = Version(transformers.__version__)
IS_TRANSFORMERS_4 = INSTALLED_VERSION.major == 4
NESTED_MODELS = ("text_config", "encoder", "decoder")

# Each of these gives, by model type, the newer name and then the one that every version reads.
RENAMED_KEYS = {model_type: {"num_local_experts": "num_experts"} for model_type in ("qwen3_moe", "qwen3_vl_moe_text")}
RENAMED_LAYER_TYPES = {
    model_type: {"linear_attention": "mamba", "full_attention": "attention"}
    for model_type in ("granitemoehybrid", "nemotron_h", "zamba", "zamba2")
}
LAYER_TYPE_KEYS = ("layer_types", "layers_block_type", "mtp_layers_block_type")

# Where transformers 4 keeps the base of the layers with a sliding window, if they have a RoPE of their own.
LOCAL_THETA_KEYS = {"gemma3_text": "rope_local_base_freq", "gemma3n_text": "rope_local_base_freq", "olmo3": None}
ORIGINAL_LENGTH = "original_max_position_embeddings"


def translate_config(stored: Config) -> Config:
    """Return the config in the installed version's spelling, or raise if that version has no way to say it."""
    config: Config = _decode_floats(stored)
    if config.get("quantization_config") is None:  # transformers 4 fails on a null one
        config.pop("quantization_config", None)
    for key in NESTED_MODELS:
        if isinstance(config.get(key), dict):
            config[key] = translate_config(config[key])
    _restore_older_names(config)
    _translate_output_scaling(config)
    _translate_per_layer_config(config)
    _translate_rope(config)
    return config


def config_class(model_type: str) -> Any:
    """Import transformers' config class for a model type.

    A family calls it inside `decoder_spec`, so that a class that is too new affects only its own checkpoints.
    """
    if model_type not in CONFIG_MAPPING:
        raise UnsupportedError(f"transformers {INSTALLED_VERSION} has no config class for {model_type!r}")
    import_validators()
    return CONFIG_MAPPING[model_type]


def count_mtp_layers(config: Config) -> int:
    """Return how many layers the checkpoint has for multi-token prediction, under either name for that."""
    count: int = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers") or 0
    return count


def without_keys(config: Config, pattern: re.Pattern[str]) -> Config:
    """Return the config without the keys that match, at any depth."""
    return {
        key: without_keys(value, pattern) if isinstance(value, dict) else value
        for key, value in config.items()
        if not pattern.fullmatch(str(key))
    }


def _is_known_key(model_type: str, key: str) -> bool:
    """Whether the installed transformers has this setting for this model type."""
    return model_type in CONFIG_MAPPING and hasattr(config_class(model_type)(), key)


def needs_newer_transformers(what: str) -> LoadError:
    """Return the error for something in a checkpoint that the installed version would get wrong."""
    return LoadError(
        f"{what}, which transformers {INSTALLED_VERSION} would not run faithfully. Install a newer transformers, or "
        "use an image that has one"
    )


def _decode_floats(value: Any) -> Any:
    """Return a deep copy in which transformers 5's `{"__float__": "Infinity"}` is a float again."""
    if isinstance(value, list):
        return [_decode_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _decode_floats(item) for key, item in value.items()}


def _restore_older_names(config: Config) -> None:
    """Give each renamed key or value its older name, which newer versions also read."""
    model_type = config.get("model_type", "")
    vision_rope = (config.get("vision_config") or {}).get("rope_parameters") or {}
    if vision_rope.get("rope_type") == "axial":
        vision_rope["rope_type"] = "default"
    for newer, older in RENAMED_KEYS.get(model_type, {}).items():
        if newer in config:
            config[older] = config.pop(newer)
    if older_types := RENAMED_LAYER_TYPES.get(model_type):
        for key in LAYER_TYPE_KEYS:
            if config.get(key):
                config[key] = [older_types.get(layer_type, layer_type) for layer_type in config[key]]


def _translate_output_scaling(config: Config) -> None:
    """Say whether a model of T5's kind scales its decoder's output.

    Older versions scale it if the head is tied. Newer ones save every such model as tied, and have a key for the
    scaling, except in mT5, which never scales.
    """
    model_type = config.get("model_type", "")
    if "scale_decoder_outputs" in config and not _is_known_key(model_type, "scale_decoder_outputs"):
        config["tie_word_embeddings"] = config.pop("scale_decoder_outputs")
    elif model_type == "mt5" and IS_TRANSFORMERS_4:
        config["tie_word_embeddings"] = False


def _translate_per_layer_config(config: Config) -> None:
    """Turn the overrides for single layers into Gemma 4's older keys, which cover all its full-attention layers."""
    model_type, overrides = config.get("model_type", ""), config.get("per_layer_config")
    if not overrides or model_type not in CONFIG_MAPPING or _is_known_key(model_type, "per_layer_config"):
        return
    older_keys = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    full_layers = {index for index, kind in enumerate(config.get("layer_types") or ()) if kind == "full_attention"}
    first, *others = overrides.values()
    is_uniform = set(map(int, overrides)) == full_layers and all(other == first for other in others)
    if not (is_uniform and first.keys() <= older_keys.keys() and _is_known_key(model_type, "global_head_dim")):
        raise needs_newer_transformers("config.json sets per_layer_config")
    del config["per_layer_config"]
    config["global_head_dim"] = config.get("head_dim")  # an override is not saved if it changes nothing
    config |= {older_keys[key]: value for key, value in first.items()}


def _translate_rope(config: Config) -> None:
    """Put the RoPE settings where the installed version reads them.

    transformers 4 has separate keys, such as `rope_theta` and `rope_scaling`. Version 5 has `rope_parameters`, which
    in some models hold a section for each type of layer.
    """
    has_parameters = isinstance(config.get("rope_parameters"), dict)
    if has_parameters:
        _merge_added_rope_scaling(config)
    if not IS_TRANSFORMERS_4:
        _split_rope_into_sections(config)
        _join_rope_sections(config)
    elif has_parameters:
        _write_separate_rope_keys(config)
    elif config.get("rope_scaling"):
        _complete_rope_scaling(config)


def _complete_rope_scaling(config: Config) -> None:
    """Respell the parts of a `rope_scaling` section that only some models read under transformers 4."""
    model_type, scaling = config.get("model_type", ""), config["rope_scaling"]
    # Model cards write `type`, and most models want `rope_type`. Those with a check of their own allow no extra key.
    wants_rope_type = model_type in CONFIG_MAPPING and not hasattr(config_class(model_type), "_rope_scaling_validation")
    if wants_rope_type and "type" in scaling:
        scaling.setdefault("rope_type", scaling["type"])
    if rope_type_of(scaling) == "longrope" and ORIGINAL_LENGTH in scaling:
        config["rope_scaling"] = _translate_longrope(config, scaling)


def _merge_added_rope_scaling(config: Config) -> None:
    """Move a `rope_scaling` that stands beside `rope_parameters` into them.

    Model cards tell users to add one. transformers 5 would let it replace `rope_parameters` whole, and lose the base.
    """
    scaling = config.pop("rope_scaling", None)
    if not scaling:
        return
    parameters = config["rope_parameters"]
    section = parameters.get("full_attention") or parameters
    section.pop("type", None)
    section |= {"rope_type": scaling.get("type", "default"), **scaling}


def _split_rope_into_sections(config: Config) -> None:
    """Give each type of layer its section, if this version's model has them and the config does not.

    transformers would do so itself, but it loses OLMo 3's base, and a scaling that is named by `type`.
    """
    model_type = config.get("model_type", "")
    if model_type not in LOCAL_THETA_KEYS or not _has_sections(_default_rope_parameters(model_type)):
        return
    if _has_sections(config.get("rope_parameters") or {}):
        return
    stated = config.pop("rope_parameters", None) or config.pop("rope_scaling", None) or {}
    full = {key: value for key, value in stated.items() if key != "type"} | {"rope_type": rope_type_of(stated)}
    if theta := config.pop("rope_theta", None):
        full.setdefault("rope_theta", theta)
    local: Config = {"rope_type": "default"}
    theta_key = LOCAL_THETA_KEYS[model_type]
    local_theta = config.pop(theta_key, None) if theta_key else full.get("rope_theta")
    if local_theta:
        local["rope_theta"] = local_theta
    config["rope_parameters"] = {"full_attention": full, "sliding_attention": local}


def _join_rope_sections(config: Config) -> None:
    """Give all layers one RoPE, if the config has one for each type of layer and this version's model does not."""
    sections = config.get("rope_parameters") or {}
    if not _has_sections(sections):
        return
    default = _default_rope_parameters(config.get("model_type", ""))
    if not default or _has_sections(default):
        return
    first, *others = sections.values()
    if any(other != first for other in others):
        raise needs_newer_transformers("config.json sets rope_parameters for each type of layer")
    config["rope_parameters"] = first


def _default_rope_parameters(model_type: str) -> Config:
    if model_type not in CONFIG_MAPPING:
        return {}
    return getattr(config_class(model_type)(), "rope_parameters", None) or {}


def has_rope_scaling(config: Config) -> bool:
    """Whether a translated config scales its one RoPE, in either spelling."""
    return rope_type_of(config.get("rope_parameters") or config.get("rope_scaling") or {}) != "default"


def _has_sections(rope_parameters: Config) -> bool:
    return any(isinstance(section, dict) for section in rope_parameters.values())


def _write_separate_rope_keys(config: Config) -> None:
    """Replace transformers 5's `rope_parameters` with the separate keys of transformers 4."""
    model_type = config.get("model_type", "")
    is_built_in = model_type in CONFIG_MAPPING
    # A checkpoint's own code may read either spelling.
    parameters = config.pop("rope_parameters") if is_built_in else config["rope_parameters"]
    if _has_sections(parameters):
        if not is_built_in:
            return
        parameters = _translate_local_rope(config, parameters)

    scaling = dict(parameters)
    is_neox = model_type.startswith("gpt_neox")
    if "rope_theta" in scaling:
        config["rotary_emb_base" if is_neox else "rope_theta"] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        config["rotary_pct" if is_neox else "partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
    rope_type = rope_type_of(scaling)
    if rope_type == "longrope":
        scaling = _translate_longrope(config, scaling)
    config["rope_scaling"] = None if rope_type == "default" else scaling


def _translate_local_rope(config: Config, sections: Config) -> Config:
    """Set the RoPE of the layers with a sliding window, and return the section for the other layers.

    transformers 4 never scales the former, and has a key for their base only in some models.
    """
    model_type = config["model_type"]
    full: Config = sections.get("full_attention") or {}
    local: Config = sections.get("sliding_attention") or {}
    theta_key = LOCAL_THETA_KEYS.get(model_type)
    has_its_base = theta_key is not None or local.get("rope_theta") == full.get("rope_theta")
    if model_type not in LOCAL_THETA_KEYS or rope_type_of(local) != "default" or not has_its_base:
        raise needs_newer_transformers("config.json sets rope_parameters for each type of layer")
    if theta_key and "rope_theta" in local:
        config[theta_key] = local["rope_theta"]
    return full


def _translate_longrope(config: Config, scaling: Config) -> Config:
    """Return LongRoPE's section for transformers 4, which takes the original length and the factor from outside it."""
    max_positions = config["max_position_embeddings"]
    original = config.setdefault(ORIGINAL_LENGTH, scaling.get(ORIGINAL_LENGTH, max_positions))
    factor = scaling.get("factor")
    if factor and not scaling.get("attention_factor") and not math.isclose(factor, max_positions / original):
        raise needs_newer_transformers("config.json gives LongRoPE a factor other than the ratio of its two lengths")
    if config.get("model_type") != "phi3":
        return scaling
    if scaling.get("attention_factor"):
        raise needs_newer_transformers("config.json gives LongRoPE an attention_factor")
    # Phi-3's config accepts these three keys and no others.
    return {"type": "longrope", "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}


def rope_type_of(section: Mapping[str, Any]) -> str:
    """Return the kind of scaling in a RoPE section, which older configs name by `type`."""
    return str(section.get("rope_type", section.get("type", "default")))
