"""Tell which of the tensors that a model has no place for are harmless. Any other is a reason to refuse it."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from utilities.checkpoint.config import count_mtp_layers
from utilities.checkpoint.multimodal import VISION_PREFIX
from utilities.checkpoint.reader import Checkpoint

# What older checkpoints store beside their weights, and a model computes from its config or has no need of.
BUFFERS = tuple(
    f".{name}"
    for name in """
    _extra_state _float_tensor causal_mask cos_cached embed_positions embed_positions.weights inv_freq masked_bias
    position_embeddings._weight position_ids rope.freqs sin_cached token_type_ids version weight_format weight_shape
    original_inv_freq word_embeddings._weight
    """.split()
)
# The scales and offsets by which other engines round a layer's inputs or the KV cache. We keep both in more bits.
OF_ACTIVATIONS = re.compile(
    r".*\.((input|input_global|output|activation|[qkv]|kv|prob)_(scale|scale_ub|zero_point)|[kv]_proj\.[kv]_bias)"
)
# The parts that read images or sound, and the heads that guess several tokens ahead.
OTHER_PARTS = re.compile(
    r"(model\.)?(vision|visual|audio|embed_vision|embed_audio|image_newline|multi_modal|mm_|mtp|medusa_head)"
)
# The heads that a model may have been saved with, to classify, to fill in masks or to generate.
TASK_HEADS = re.compile(
    r"((\w+\.)?(pooler|lm_head)|classifier|pre_classifier|score|qa_outputs|cls|head|decoder|vocab_\w+)\."
)
OF_KEYS_OR_VALUES = re.compile(r"\.self_attn\.[kv]_(proj|norm)\.")
LAYER = re.compile(r"\blayers\.(\d+)\.")


def needed_tensors(checkpoint: Checkpoint, unused: Iterable[str]) -> list[str]:
    """Return those of the unused tensors that are not known to be harmless, in order."""
    return sorted(name for name in unused if not _is_harmless(checkpoint, name))


def _is_harmless(checkpoint: Checkpoint, name: str) -> bool:
    if f".{name}".endswith(BUFFERS) or OF_ACTIVATIONS.fullmatch(name) or OTHER_PARTS.match(name):
        return True
    checks = (_is_in_prediction_layer, is_for_a_shared_cache, _is_mask_or_zeros)
    return any(check(checkpoint, name) for check in checks)


def _is_mask_or_zeros(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a tensor is an attention mask, which goes by the name of a bias, or a quantizer's stand-in for none."""
    if not name.endswith((".bias", ".weight_zero_point")):
        return False
    names = checkpoint.tensor_names
    # transformers may have added its model's prefix to the name, or taken it off.
    alike = (other for other in names if name.endswith(f".{other}") or other.endswith(f".{name}"))
    stored = name if name in names else next(alike, None)
    if stored is None:
        return False
    tensor = checkpoint.read(stored)
    is_mask = tensor.ndim > 1 and (tensor.dtype == torch.bool or tensor.equal(tensor.bool().tril().to(tensor)))
    return not tensor.any() or (name.endswith(".bias") and is_mask)


def is_for_a_shared_cache(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a tensor is for the keys or values of a layer that reads another's, which Gemma 4 stores regardless."""
    config, layer = checkpoint.config, layer_of_keys_or_values(name)
    if layer is None or not config.get("num_kv_shared_layers"):
        return False
    return bool(layer >= config["num_hidden_layers"] - config["num_kv_shared_layers"])


def layer_of_keys_or_values(name: str) -> int | None:
    """Return the text model's layer whose keys or values this tensor computes, or None if it is for anything else."""
    layer = LAYER.search(name)
    return int(layer[1]) if layer and OF_KEYS_OR_VALUES.search(name) and not VISION_PREFIX.match(name) else None


def _is_in_prediction_layer(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a tensor is in a layer for multi-token prediction, which DeepSeek and GLM store after the real ones."""
    config = checkpoint.config.get("text_config") or checkpoint.config
    layer, layers = LAYER.search(name), config.get("num_hidden_layers")
    return bool(layer and layers and layers <= int(layer[1]) < layers + count_mtp_layers(config))
