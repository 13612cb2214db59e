"""Position encodings: ALiBi slopes and RoPE frequencies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from utilities.checkpoint.config import config_class, rope_type_of
from utilities.kernels.interface import Rope
from utilities.model.spec import unsupported

# `dynamic` needs nothing of its own, because it starts to scale only past max_position_embeddings, where we stop.
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def alibi_slopes(heads: int, bias_max: float) -> torch.Tensor:
    """Return each head's ALiBi slope.

    The slopes are a geometric series as long as the next power of two. A model with fewer heads than that takes
    indices 1, 3, 5 and so on, and then 0, 2, 4, as MPT's and BLOOM's own code does.
    """
    padded = 1 << (heads - 1).bit_length()
    slopes = torch.exp2(-bias_max * torch.arange(1, padded + 1, dtype=torch.float32) / padded)
    return slopes if padded == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]


def rope_parameters(config: Any) -> Mapping[str, Any]:
    """Return a config's RoPE section, which transformers 4 calls `rope_scaling` and 5 `rope_parameters`."""
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def rope_from_config(config: Any, head_dim: int, allow_partial: bool = False) -> Rope:
    """Return the RoPE that a transformers config describes.

    `allow_partial` is for the families whose RoPE may leave the end of each head alone.
    """
    parameters = rope_parameters(config)
    rope_type = rope_type_of(parameters)
    if rope_type not in ROPE_TYPES:
        raise unsupported("rope_type", rope_type, f"it has {', '.join(ROPE_TYPES)}")
    rotated_share = parameters.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)) or 1
    if rotated_share != 1 and not allow_partial:
        raise unsupported("partial_rotary_factor", rotated_share)
    if rope_type == "default":
        return plain_rope(parameters.get("rope_theta") or config.rope_theta, int(head_dim * rotated_share))
    compute = ROPE_INIT_FUNCTIONS[rope_type]
    frequencies, scale = compute(config, None)
    if rope_type == "longrope":
        limit = (
            getattr(config, "original_max_position_embeddings", None) or parameters["original_max_position_embeddings"]
        )
        long_frequencies, _ = compute(config, None, seq_len=limit + 1)
        return Rope(frequencies, float(scale), long_frequencies=long_frequencies, long_after=limit)
    return Rope(frequencies, float(scale), stretch=rope_stretch(config))


def scaled_rope(theta: float, scaling: Mapping[str, Any] | None, columns: int, max_positions: int) -> Rope:
    """Return RoPE over the first `columns` of each head, for a family that does not keep it as Llama's config does.

    `scaling` is a `rope_scaling` section in transformers' terms.
    """
    config = config_class("llama")(
        head_dim=columns,
        max_position_embeddings=max_positions,
        rope_theta=float(theta),
        rope_scaling=dict(scaling) if scaling else None,
    )
    return rope_from_config(config, columns)


def rope_of_layer_type(config: Any, layer_type: str, head_dim: int) -> Rope:
    """Return the RoPE of one kind of layer, in a model that scales only that of `full_attention`, or has two.

    transformers 5 has a section for each kind. 4 has one for the scaling, and in some models a base for the others.
    """
    parameters = rope_parameters(config)
    if section := parameters.get(layer_type):
        theta, scaling = section["rope_theta"], section
    else:
        theta, scaling = parameters.get("rope_theta") or config.rope_theta, parameters
        if layer_type == "sliding_attention":
            theta, scaling = getattr(config, "rope_local_base_freq", theta), None
    return scaled_rope(theta, scaling, head_dim, config.max_position_embeddings)


def rope_stretch(config: Any) -> float:
    """Return how many times its max_position_embeddings a config's RoPE scaling reaches.

    Checkpoints differ on whether max_position_embeddings is before or after the scaling. Qwen's model cards, for one,
    tell users to add a YaRN section and leave it as it was.
    """
    parameters = rope_parameters(config)
    if rope_type_of(parameters) == "linear":
        return float(parameters["factor"])
    if rope_type_of(parameters) == "yarn":
        max_positions = config.max_position_embeddings
        original = parameters.get("original_max_position_embeddings") or max_positions
        return max(float(original * (parameters.get("factor") or 1) / max_positions), 1.0)
    return 1.0


def plain_rope(theta: float, columns: int) -> Rope:
    """Return unscaled RoPE over the first `columns` of each head."""
    return Rope(1 / theta ** (torch.arange(0, columns, 2, dtype=torch.float32) / columns))
