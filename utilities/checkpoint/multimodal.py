"""Find the text model inside a multimodal checkpoint, and tell its tensors from those that read images."""

from __future__ import annotations

import re
from typing import Any

# The wrappers that pass a prompt without images straight to their text model, each with that model's default type.
# Others do not: PaliGemma, for one, attends to the whole prompt in both directions.
WRAPPERS = {
    "aya_vision": "cohere2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "lfm2_vl": "lfm2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}
WRAPPER_WIDE_KEYS = ("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config", "eos_token_id")
TEXT_PREFIX = re.compile(r"(model\.)?(language_model|text_model)\.(model\.)?")
IMAGE_PARTS = ("vision_tower", "vision_model", "visual", "multi_modal_projector", "connector", "embed_vision")
VISION_PREFIX = re.compile(rf"(model\.)?(?P<part>{'|'.join(IMAGE_PARTS)}|audio_tower|embed_audio)\.(vision_model\.)?")


def is_wrapper(config: dict[str, Any]) -> bool:
    """Whether the config is that of a multimodal model whose text model can be served alone."""
    return str(config.get("model_type")) in WRAPPERS and isinstance(config.get("text_config"), dict)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a wrapper's text config, with the settings that the wrapper states for it, or any other config as is."""
    if not is_wrapper(config):
        return config
    text = {"model_type": WRAPPERS[config["model_type"]], **config["text_config"]}
    text |= {key: config[key] for key in WRAPPER_WIDE_KEYS if config.get(key) is not None}
    # transformers 4 reads this from the text config, and 5 from the wrapper. Saying yes when either does is safe,
    # because a head that is stored, and differs from the embedding, is used regardless.
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def is_text_tensor(name: str) -> bool:
    """Whether this tensor of a wrapper belongs to its text model."""
    return name.startswith("lm_head.") or TEXT_PREFIX.match(name) is not None


def is_image_tensor(name: str) -> bool:
    """Whether this tensor of a wrapper belongs to its vision tower or its projector."""
    return name.removeprefix("model.").partition(".")[0] in IMAGE_PARTS


def unwrapped_name(name: str) -> str:
    """Return one name for a wrapper's tensor, whichever of transformers' layouts `name` is in.

    For a tensor of the text model, it is the name that it would have in a checkpoint of that model alone.
    """
    if vision := VISION_PREFIX.match(name):
        return f"{vision['part']}.{name[vision.end() :]}"
    prefix = TEXT_PREFIX.match(name)
    if prefix is None:
        return name
    inner = name[prefix.end() :]
    return inner if inner.startswith("lm_head.") else f"model.{inner}"
