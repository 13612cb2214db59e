"""Tiny multimodal checkpoints, prompts with random images for them, and transformers' logits for those."""

import hashlib
from typing import NamedTuple

import pytest
import torch
from transformers import CONFIG_MAPPING

from tests.support.checkpoints import (
    GEMMA_4_LARGE,
    LLAMA_DESCENDANTS,
    NEWER_FAMILIES,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN_VISION,
    llama_config,
)
from tests.support.driving import random_prompt
from tests.support.hybrids import HYBRIDS
from tests.support.runners import LogitRecorder
from tests.support.saving import load_model, save_model, wrapped
from utilities.types import PromptImage, Request, Stopping

IMAGE, IMAGE_START = 306, 305  # tokens that no text here has
WIDE = {"hidden_size": 64, "intermediate_size": 80}  # so that the towers' matrices go to our kernels
VIT = WIDE | {"num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 24, "patch_size": 2}
QWEN = QWEN_VISION | WIDE | {"depth": 3, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
QWEN_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
GEMMA_4_VIT = WIDE | {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
GEMMA_4_VIT |= {"position_embedding_size": 16, "patch_size": 2, "pooling_kernel_size": 2}
HYBRID_ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
# As in the real ones, its window is wider than an image. Versions of transformers differ on a narrower one.
GEMMA_3 = LLAMA_DESCENDANTS["gemma3"] | {"sliding_window": 40}
SLOW_ROPE = {"num_hidden_layers": 3, "rope_theta": 50.0}  # so that every axis turns enough to matter

# By name: the wrapper's type, the text model's config, the tower's, and the wrapper's own keys.
CHECKPOINTS = {
    "idefics3": ("idefics3", llama_config(), VIT, {"image_token_id": IMAGE, "scale_factor": 3}),
    "smolvlm": ("smolvlm", llama_config(), VIT, {"image_token_id": IMAGE, "scale_factor": 3}),
    "llava": ("llava", llama_config(), VIT | {"patch_size": 4}, {"image_token_index": IMAGE}),
    "mistral3": ("mistral3", llama_config(model_type="mistral"), VIT | {"head_dim": 16}, {"image_token_index": IMAGE}),
    "gemma3": (
        "gemma3",
        GEMMA_3,
        VIT | {"vision_use_head": False},
        {"image_token_index": IMAGE, "mm_tokens_per_image": 36},
    ),
    "gemma4 e2b": ("gemma4", NEWER_FAMILIES["gemma4 e2b"], GEMMA_4_VIT, {"image_token_id": IMAGE}),
    "gemma4 31b": ("gemma4", GEMMA_4_LARGE, GEMMA_4_VIT, {"image_token_id": IMAGE}),
    "qwen3_vl": ("qwen3_vl", QWEN3_VL | SLOW_ROPE, QWEN, QWEN_TOKENS),
    "qwen3_vl_moe": ("qwen3_vl_moe", QWEN3_VL_MOE | SLOW_ROPE, QWEN, QWEN_TOKENS),
    "qwen3_5": ("qwen3_5", HYBRIDS["qwen3_5"] | {"rope_parameters": HYBRID_ROPE}, QWEN, QWEN_TOKENS),
    "qwen3_5_moe": ("qwen3_5_moe", HYBRIDS["qwen3_5_moe"] | {"rope_parameters": HYBRID_ROPE}, QWEN, QWEN_TOKENS),
}


class Image(NamedTuple):
    """What a processor makes of one image."""

    tokens: list[int]
    inputs: dict[str, torch.Tensor]


def save_checkpoint(folder, name):
    model_type, text, vision, changes = CHECKPOINTS[name]
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {model_type}")
    vision = (
        {"model_type": CONFIG_MAPPING[model_type]().vision_config.model_type} | vision
        if "image_size" in vision
        else vision
    )
    return save_model(folder, wrapped(model_type, text | {"pad_token_id": 3}, vision, **changes))


def random_image(name, seed=0):
    """Return an image of 32 to 36 tokens. Where the model takes any shape, it is 5 tokens high and 7 wide."""

    def pixels(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    model_type = CHECKPOINTS[name][0]
    if model_type in ("idefics3", "smolvlm"):
        return Image(2 * [IMAGE_START, *16 * [IMAGE]], {"pixel_values": pixels(1, 2, 3, 24, 24)})
    if model_type in ("llava", "gemma3"):
        return Image([IMAGE_START, *36 * [IMAGE]], {"pixel_values": pixels(1, 3, 24, 24)})
    if model_type == "mistral3":
        inputs = {"pixel_values": pixels(1, 3, 20, 24), "image_sizes": torch.tensor([[20, 24]])}
        return Image(5 * [*6 * [IMAGE], IMAGE_START], inputs)
    if model_type == "gemma4":
        places = torch.cartesian_prod(torch.arange(10), torch.arange(14)).flip(1)
        padded = torch.cat([places, torch.full((20, 2), -1)])
        inputs = {"pixel_values": pixels(1, 160, 12), "image_position_ids": padded[None]}
        return Image([IMAGE_START, *35 * [IMAGE]], inputs)
    inputs = {"pixel_values": pixels(140, 24), "image_grid_thw": torch.tensor([[1, 10, 14]])}
    return Image([IMAGE_START, *35 * [IMAGE]], inputs)


def request_with(*parts, new_tokens=4, **fields):
    """Return a request whose prompt is these parts, each an `Image` or a number of random tokens."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += [token % 300 for token in random_prompt(part, seed=len(tokens))]
            continue
        positions = tuple(len(tokens) + index for index, token in enumerate(part.tokens) if token == IMAGE)
        digest = hashlib.sha256(part.inputs["pixel_values"].numpy()).digest()
        images.append(PromptImage(digest, positions, part.inputs))
        tokens += part.tokens
    return Request(tuple(tokens), Stopping(new_tokens), images=tuple(images), **fields)


def run(engine, requests):
    """Run the requests together. Return each one's events, and the logits of its first sequence."""
    sequences = []
    for request in requests:
        waiting = set(engine.scheduler.waiting)
        engine.add(request)
        sequences += set(engine.scheduler.waiting) - waiting
    runner, events = engine.runner, []
    recorder = engine.runner = LogitRecorder(runner)
    try:
        while not engine.idle:
            events += engine.step()
    finally:
        engine.runner = runner
    return [
        Outcome([event for event in events if event.request is request], list(recorder.logits[sequence].values()))
        for request, sequence in zip(requests, sequences, strict=True)
    ]


class Outcome(NamedTuple):
    events: list
    rows: list[torch.Tensor]

    @property
    def tokens(self):
        return [event.token.id for event in self.events]

    @property
    def logits(self):
        return torch.stack(self.rows[: len(self.events)])


def transformers_inputs(model, request, generated=()):
    """Return the arguments with which transformers' model reads the request's prompt, and then these tokens."""
    input_ids = torch.tensor([[*request.prompt, *generated]])
    names = request.images[0].inputs if request.images else ()
    inputs = {name: torch.cat([image.inputs[name] for image in request.images]) for name in names}
    if request.images and model.config.model_type.startswith(("gemma", "qwen")):
        name = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[name] = (input_ids == IMAGE).long()
    return {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **inputs}


def in_transformers(folder):
    """Return a function that gives transformers' logits for each of a request's generated tokens."""
    model = load_model(folder)

    @torch.no_grad()
    def logits(request, generated):
        inputs = transformers_inputs(model, request, generated[:-1])
        return model(**inputs, use_cache=False).logits[0, -len(generated) :]

    return logits
