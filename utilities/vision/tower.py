"""Compute an image's embeddings with transformers' vision tower and projector, on our kernels."""

from __future__ import annotations

import inspect
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, RequestError
from utilities.types import PromptImage
from utilities.vision.family import TowerInputs, VisionFamily

logger = logging.getLogger(__name__)

# Takes queries, keys and values of [tokens, heads, head_dim], and the scale. Every token sees every other.
AttentionKernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class LoadedTower(NamedTuple):
    """transformers' model, with only the parts that read images, and how to run it."""

    model: Any
    device: torch.device
    dtype: torch.dtype  # of its inputs
    attend: AttentionKernel | None  # in the place of torch's


class VisionTower:
    """Implements `ImageEncoder`. It loads at the first image, since transformers' code takes seconds to import."""

    def __init__(
        self, family: VisionFamily, checkpoint: Checkpoint, row_width: int, load: Callable[[], LoadedTower]
    ) -> None:
        self._family = family
        self._checkpoint = checkpoint
        self._row_width = row_width
        self._load = load

    def grid_of(self, image: PromptImage) -> tuple[int, int] | None:
        return self._family.grid_of(image.inputs, self._checkpoint) if self._family.grid_of else None

    @torch.no_grad()
    def encode(self, image: PromptImage, cancelled: threading.Event) -> Tensor:
        if cancelled.is_set():
            raise CancelledError
        tower = self._tower
        wanted = inspect.signature(tower.model.get_image_features).parameters
        inputs = {name: image.inputs[name] for name in image.inputs if name in wanted}
        # On a stream of its own, a GPU's steps need not wait behind the whole tower.
        stream = torch.cuda.stream(self._stream) if tower.device.type == "cuda" else nullcontext()
        with stream, _Interceptor(tower.attend, cancelled):
            rows = torch.cat([self._encode_piece(piece) for piece in self._family.pieces(inputs)])
        if rows.shape != (len(image.positions), self._row_width):  # the kernels would read beyond them
            raise RequestError(
                f"The prompt has {len(image.positions)} tokens of width {self._row_width} for an image, but the vision "
                f"tower computes {list(rows.shape)}. The checkpoint's processor and config.json disagree",
                500,
            )
        if not rows.isfinite().all():
            raise RequestError("An image's embeddings are not finite. Set option.dtype to bf16 or fp32", 500)
        return rows

    @cached_property
    def _tower(self) -> LoadedTower:
        started = time.monotonic()
        try:
            tower = self._load()
        except LoadError as error:
            logger.error("The vision tower cannot be loaded: %s", error)
            raise RequestError(f"This checkpoint's vision tower cannot be loaded: {error}", 500) from error
        logger.info("Loaded the vision tower in %.1f s", time.monotonic() - started)
        return tower

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        torch.cuda.synchronize(self._tower.device)  # the weights were written on the default stream
        return torch.cuda.Stream(self._tower.device)

    def _encode_piece(self, inputs: TowerInputs) -> Tensor:
        model, device, dtype, _ = self._tower
        on_device = {
            name: each.to(device, dtype if each.is_floating_point() else None) for name, each in inputs.items()
        }
        return _as_rows(model.get_image_features(**on_device)).to("cpu", torch.float32)


def _as_rows(features: Any) -> Tensor:
    """Return one image's embeddings beside any of DeepStack, from what any version's `get_image_features` returns."""
    if hasattr(features, "pooler_output"):
        parts = [features.pooler_output, *(features.get("deepstack_features") or ())]
    elif isinstance(features, tuple) and len(features) == 2:
        parts = [features[0], *features[1]]
    else:
        parts = [features]
    tensors = [part if isinstance(part, Tensor) else part[0] for part in parts]  # some are lists, by image
    return torch.cat([tensor.flatten(0, -2) for tensor in tensors], dim=1)


class _Interceptor(TorchFunctionMode):
    """Sees this thread's calls to torch. It gives attention to our kernel, and ends a tower that is cancelled."""

    def __init__(self, attend: AttentionKernel | None, cancelled: threading.Event) -> None:
        super().__init__()
        self._attend = attend
        self._cancelled = cancelled

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._cancelled.is_set():
            raise CancelledError
        if func is functional.scaled_dot_product_attention:
            func = self._attention
        return func(*args, **kwargs or {})

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Take the place of torch's function, whose tensors are [batch, heads, tokens, head_dim]."""
        is_plain = query.shape == key.shape == value.shape and len(query) == 1 and not options.get("is_causal")
        if not (self._attend and is_plain and hides_nothing(attn_mask)):
            return functional.scaled_dot_product_attention(query, key, value, attn_mask, **options)
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        return self._attend(query, key, value, options.get("scale") or query.shape[-1] ** -0.5).transpose(0, 1)[None]


def hides_nothing(mask: Tensor | None) -> bool:
    """Whether an attention mask, of booleans or of biases, lets every token see every other."""
    return mask is None or bool(mask.all() if mask.dtype == torch.bool else not mask.any())
