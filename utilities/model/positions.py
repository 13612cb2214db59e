"""ALiBi slopes and RoPE frequencies."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from utilities.kernels.interface import Rope
from utilities.model.spec import unsupported

# `dynamic` starts to scale only past max_position_embeddings, where we stop.
FIXED_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def alibi_slopes(heads: int, bias_max: float) -> torch.Tensor:
    """A geometric series for the next power of two. Fewer heads take its even terms first, then the odd ones."""
    padded = 1 << (heads - 1).bit_length()
    slopes = torch.exp2(-bias_max * torch.arange(1, padded + 1, dtype=torch.float32) / padded)
    return slopes if padded == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]


def rope_of(config: Any, head_dim: int, partial: bool = False) -> Rope:
    """From a transformers config. Version 4 keeps these in `rope_scaling` and `rope_theta`, 5 in `rope_parameters`.

    `partial` is for the families whose RoPE may leave the end of a head alone.
    """
    parameters = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    if rope_type not in FIXED_ROPE_TYPES:
        raise unsupported("rope_type", rope_type, f"it has {', '.join(FIXED_ROPE_TYPES)}")
    share = parameters.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)) or 1
    if share != 1 and not partial:
        raise unsupported("partial_rotary_factor", share)
    if rope_type != "default":
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, None)
        # Linearly scaled checkpoints differ on whether max_position_embeddings is before or after the scaling.
        return Rope(frequencies, float(scale), stretch=parameters["factor"] if rope_type == "linear" else 1)
    return plain_rope(parameters.get("rope_theta") or config.rope_theta, int(head_dim * share))


def plain_rope(theta: float, columns: int) -> Rope:
    return Rope(1 / theta ** (torch.arange(0, columns, 2, dtype=torch.float32) / columns))
