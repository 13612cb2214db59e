"""The architectures that we load from GGUF. Each module is named after the family that the others in it resemble."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from utilities.checkpoint.gguf.architecture import Architecture
from utilities.checkpoint.gguf.architectures import gemma, granite, lfm2, llama, moe, mpt, qwen
from utilities.errors import LoadError

ARCHITECTURES = {
    "gemma2": gemma.GEMMA_2,
    "gemma3": gemma.GEMMA_3,
    "gemma4": gemma.GEMMA_4,
    "glm4moe": moe.GLM,
    "gpt-oss": moe.GPT_OSS,
    "granite": granite.GRANITE,
    "granitehybrid": granite.GRANITE_HYBRID,
    "granitemoe": granite.GRANITE,
    "lfm2": lfm2.LFM2,
    "lfm2moe": lfm2.LFM2,
    "llama": llama.LLAMA,
    "mellum": moe.MELLUM,
    "minimax-m2": moe.MINIMAX,
    "mistral3": llama.MISTRAL_3,
    "mpt": mpt.MPT,
    "nemotron_h": granite.NEMOTRON_H,
    "nemotron_h_moe": granite.NEMOTRON_H,
    "olmo2": llama.OLMO,
    "olmoe": moe.OLMOE,
    "phi3": llama.PHI_3,
    "qwen2": qwen.QWEN_2,
    "qwen3": qwen.QWEN_3,
    "qwen35": qwen.QWEN_3_5,
    "qwen35moe": qwen.QWEN_3_5,
    "qwen3moe": qwen.QWEN_3,
    "qwen3next": qwen.QWEN_3_NEXT,
    "qwen3vl": qwen.QWEN_3,
    "qwen3vlmoe": qwen.QWEN_3,
    "smollm3": llama.SMOLLM_3,
}
# The keys outside an architecture's own by which llama.cpp changes what its weights mean.
TRANSFORM_KEYS = ("prism.",)


def find_architecture(metadata: Mapping[str, Any]) -> Architecture:
    """Return a file's architecture. The errors are sentences that lack the file's name at their start."""
    name = metadata["general.architecture"]
    if metadata.get("general.type") == "adapter":
        raise LoadError("is a LoRA adapter. Serve its base model, with the adapter in peft's format")
    if name == "clip":
        raise LoadError(
            "is a projector for images or sound (mmproj), which we do not read. Serve the language model's GGUF file "
            "for text, or the safetensors checkpoint"
        )
    if name not in ARCHITECTURES:
        raise LoadError(
            f"has the architecture {name!r}, and from GGUF we load only {', '.join(ARCHITECTURES)}. Use the model's "
            "safetensors checkpoint"
        )
    if transform := next((key for key in metadata if key.startswith(TRANSFORM_KEYS)), None):
        raise LoadError(f"sets {transform}, which we do not read. Use a GGUF file whose weights are not rotated")
    return ARCHITECTURES[name]
