"""The multimodal model types whose images are served, each with what sets it apart.

They are listed by the wrapper's `model_type`, since one wrapper may hold the text model of several families.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from utilities.checkpoint.reader import Checkpoint
from utilities.kernels.batch import ROPE_AXES
from utilities.kernels.interface import UNLIMITED_WINDOW
from utilities.model.blocks.attention import AttentionBlock
from utilities.model.blocks.base import Block
from utilities.model.images import ImageInputs
from utilities.model.spec import DecoderSpec, unsupported
from utilities.vision.family import TowerInputs, VisionFamily

GEMMA_4_MOST_TOKENS = 1120  # the largest `max_soft_tokens` that its processor takes


def _tile_by_tile(inputs: TowerInputs) -> Iterator[TowerInputs]:
    """Encode each tile alone, so that its activations stay in the processor's cache."""
    for tile in range(inputs["pixel_values"].shape[1]):
        yield {name: tensor[:, tile : tile + 1] for name, tensor in inputs.items()}


def _without_padding(inputs: TowerInputs) -> Iterator[TowerInputs]:
    """Drop the patches with which Gemma 4's processor makes all images equally long."""
    is_real = (inputs["image_position_ids"][0] >= 0).all(dim=-1)
    yield {name: tensor[:, is_real] for name, tensor in inputs.items()}


def _see_whole_images(spec: DecoderSpec, only_in_windows: bool) -> DecoderSpec:
    def look_ahead(block: Block) -> Block:
        if not isinstance(block, AttentionBlock) or (only_in_windows and not block.attention.window):
            return block
        return replace(block, attention=replace(block.attention, lookahead=UNLIMITED_WINDOW))

    return spec.map_blocks(look_ahead)


def _gemma_3(spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
    """An image's tokens see each other, in every layer."""
    images = ImageInputs(longest_span=checkpoint.stored_config.get("mm_tokens_per_image", 256))
    return replace(_see_whole_images(spec, only_in_windows=False), images=images)


def _gemma_4(spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
    """The smaller models look up padding in an image's place. In the larger, its tokens see each other in windows."""
    images = ImageInputs(placeholder=checkpoint.config.get("pad_token_id") or 0)
    if checkpoint.config.get("use_bidirectional_attention") != "vision":
        return replace(spec, images=images)
    images = replace(images, longest_span=GEMMA_4_MOST_TOKENS)
    return replace(_see_whole_images(spec, only_in_windows=True), images=images)


def _with_mrope(usual_sections: list[int], spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
    """RoPE's frequencies take turns at time, height and width."""
    section = checkpoint.config.get("rope_parameters") or checkpoint.config.get("rope_scaling") or {}
    (rope,) = spec.ropes
    axes = torch.zeros(len(rope.frequencies), dtype=torch.int32)
    for axis, count in enumerate(section.get("mrope_section", usual_sections)):
        axes[axis : ROPE_AXES * count : ROPE_AXES] = axis
    with_axes = replace(rope, axes=axes)
    return spec.map_blocks(lambda each: replace(each, rope=with_axes) if isinstance(each, AttentionBlock) else each)


def _qwen3_vl(spec: DecoderSpec, checkpoint: Checkpoint) -> DecoderSpec:
    """Beside M-RoPE it has DeepStack: some of the tower's inner layers add to the decoder's first ones."""
    layers = checkpoint.stored_config.get("vision_config", {}).get("deepstack_visual_indexes", (8, 16, 24))
    if len(layers) >= len(spec.layers):
        raise unsupported("deepstack_visual_indexes", layers, "it adds to the last layer")
    return replace(_with_mrope([24, 20, 20], spec, checkpoint), images=ImageInputs(deepstack_layers=len(layers)))


def _qwen_grid(inputs: TowerInputs, checkpoint: Checkpoint) -> tuple[int, int]:
    merged = checkpoint.stored_config.get("vision_config", {}).get("spatial_merge_size", 2)
    _, height, width = inputs["image_grid_thw"][0].tolist()
    return height // merged, width // merged


VISION_FAMILIES = {
    "gemma3": VisionFamily(_gemma_3, has_siglip=True),
    "gemma4": VisionFamily(_gemma_4, pieces=_without_padding),
    "llava": VisionFamily(),
    "mistral3": VisionFamily(),
    **dict.fromkeys(["idefics3", "smolvlm"], VisionFamily(pieces=_tile_by_tile, has_siglip=True)),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], VisionFamily(_qwen3_vl, grid_of=_qwen_grid)),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], VisionFamily(partial(_with_mrope, [11, 11, 10]), grid_of=_qwen_grid)),
}
