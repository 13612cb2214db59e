"""Position encodings: ALiBi slopes and RoPE frequencies."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from utilities.kernels.interface import Rope
from utilities.model.spec import unsupported

# The scalings whose frequencies do not depend on a sequence's length. `dynamic` is one of them, because it starts to
# scale only past max_position_embeddings, where we stop.
STATIC_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


def alibi_slopes(heads: int, bias_max: float) -> torch.Tensor:
    """Return each head's ALiBi slope.

    The slopes are a geometric series as long as the next power of two. A model with fewer heads than that takes the
    series' even terms first, and then its odd ones.
    """
    padded = 1 << (heads - 1).bit_length()
    slopes = torch.exp2(-bias_max * torch.arange(1, padded + 1, dtype=torch.float32) / padded)
    return slopes if padded == heads else torch.cat([slopes[1::2], slopes[::2]])[:heads]


def rope_from_config(config: Any, head_dim: int, allow_partial: bool = False) -> Rope:
    """Return the RoPE that a transformers config describes.

    transformers 4 keeps its settings in `rope_scaling` and `rope_theta`, and 5 in `rope_parameters`. `allow_partial`
    is for the families whose RoPE may leave the end of each head alone.
    """
    parameters = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    rope_type = parameters.get("rope_type", parameters.get("type", "default"))
    if rope_type not in STATIC_ROPE_TYPES:
        raise unsupported("rope_type", rope_type, f"it has {', '.join(STATIC_ROPE_TYPES)}")
    rotated_share = parameters.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)) or 1
    if rotated_share != 1 and not allow_partial:
        raise unsupported("partial_rotary_factor", rotated_share)
    if rope_type == "default":
        return plain_rope(parameters.get("rope_theta") or config.rope_theta, int(head_dim * rotated_share))
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, None)
    # Linearly scaled checkpoints differ on whether max_position_embeddings is before or after the scaling.
    return Rope(frequencies, float(scale), stretch=parameters["factor"] if rope_type == "linear" else 1)


def plain_rope(theta: float, columns: int) -> Rope:
    """Return unscaled RoPE over the first `columns` of each head."""
    return Rope(1 / theta ** (torch.arange(0, columns, 2, dtype=torch.float32) / columns))
