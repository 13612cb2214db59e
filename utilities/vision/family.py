"""What a multimodal model type says about its images. The rest follows from transformers' class for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from utilities.checkpoint.reader import Checkpoint
from utilities.model.spec import DecoderSpec

TowerInputs: TypeAlias = Mapping[str, Tensor]


@dataclass(frozen=True)
class VisionFamily:
    """The defaults are for a model that reads an image's embeddings just as it reads those of text."""

    # Returns the spec with whatever else the decoder does for images, or raises `unsupported`.
    adapt_decoder: Callable[[DecoderSpec, Checkpoint], DecoderSpec] = lambda spec, _: spec
    # Cuts one image's inputs into those of the tower's calls, whose results are joined.
    pieces: Callable[[TowerInputs], Iterable[TowerInputs]] = lambda inputs: [inputs]
    has_siglip: bool = False  # whether its tower is SigLIP's, and only the last layer's result is read
    # For M-RoPE: returns how many tokens high and wide an image is.
    grid_of: Callable[[TowerInputs, Checkpoint], tuple[int, int]] | None = None
