"""Give a multimodal checkpoint's decoder its images: plan the memory for its vision tower, and load that on demand."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.engine.images import ImageCache
from utilities.errors import LoadError
from utilities.fallback.kernel_weight import KernelWeight
from utilities.fallback.matrices import Kernels, move_to_kernels
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.eager import EagerCpuBackend
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.packing import FINE_DTYPE
from utilities.kernels.cpu.selection import select_library
from utilities.kernels.interface import Backend
from utilities.loading.memory import check_weights_fit
from utilities.model.images import ImageInputs
from utilities.model.spec import DecoderSpec
from utilities.settings import Settings
from utilities.vision.family import VisionFamily
from utilities.vision.modules import count_stored_weights, load_image_modules
from utilities.vision.siglip import record_siglip_layers
from utilities.vision.tower import LoadedTower, VisionTower

logger = logging.getLogger(__name__)

KEPT_EMBEDDING_BYTES = 256 << 20  # of the images that no sequence holds
ACTIVATION_BYTES = 512 << 20  # an estimate, for an image of a few million pixels


def with_images(
    spec: DecoderSpec,
    family: VisionFamily,
    checkpoint: Checkpoint,
    settings: Settings,
    count_weights: Callable[[Checkpoint], int] = count_stored_weights,
) -> DecoderSpec:
    """Return the spec of a decoder that also takes the embeddings of images, or this one if they cannot be served."""
    try:
        if not (settings.max_images and (weights := count_weights(checkpoint))):
            return spec
        spec = family.adapt_decoder(spec, checkpoint)
    except LoadError as reason:
        logger.warning("The vision tower is left out: %s", reason)
        return spec
    reserved = _tower_bytes(weights, settings.dtype == "float32") + KEPT_EMBEDDING_BYTES
    return replace(spec, images=replace(spec.images or ImageInputs(), reserved_bytes=reserved))


def open_images(
    spec: DecoderSpec, family: VisionFamily, checkpoint: Checkpoint, settings: Settings, backend: Backend
) -> ImageCache:
    """Return the engine's cache of images, whose tower will run on the same device and kernels as the decoder."""
    assert spec.images is not None
    load = partial(_load_tower, family, checkpoint, settings, backend)
    tower = VisionTower(family, checkpoint, spec.image_width, load)
    return ImageCache(tower, spec.images, KEPT_EMBEDDING_BYTES if settings.enable_prefix_caching else 0)


def _load_tower(family: VisionFamily, checkpoint: Checkpoint, settings: Settings, backend: Backend) -> LoadedTower:
    """Load the tower. option.quantize does not round it, since it is a small part of the weights."""
    size = _tower_bytes(count_stored_weights(checkpoint), backend.dtype == torch.float32)
    check_weights_fit(size, backend.device, f"Images take {size / 1e9:.1f} GB. Lower option.kv_cache_tokens")
    model = load_image_modules(checkpoint)
    if not isinstance(backend, CpuBackend):
        dtype = torch.float32 if backend.device.type == "cpu" else backend.dtype
        for weight in model.parameters():  # `to` would also round the buffers, such as RoPE's frequencies
            weight.data = weight.data.to(backend.device, dtype, copy=True)
        return LoadedTower(model.to(backend.device), backend.device, dtype, attend=None)
    library = select_library()
    kernels = EagerCpuBackend(library, _select_dtype(settings, backend, library), settings.num_threads)
    if family.has_siglip:
        record_siglip_layers(model, kernels)
    move_to_kernels(model, Kernels(kernels))
    for tensor in model.state_dict(keep_vars=True).values():
        if not isinstance(tensor, KernelWeight):
            tensor.data = tensor.data.clone()  # so that it no longer depends on the checkpoint's file
    return LoadedTower(model, backend.device, torch.float32, kernels.attend_to_all)


def _select_dtype(settings: Settings, backend: Backend, library: Library) -> torch.dtype:
    """Return the type for the tower's matrices. An image has so many rows that only the speed of arithmetic counts."""
    has_tiles_for_it = backend.dtype == torch.bfloat16 and "AMX" in library.instruction_set
    return FINE_DTYPE if settings.dtype == "auto" and not has_tiles_for_it else backend.dtype


def _tower_bytes(weights: int, is_fp32: bool) -> int:
    return weights * (4 if is_fp32 else 2) + ACTIVATION_BYTES
