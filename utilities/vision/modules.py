"""Build transformers' model of a multimodal checkpoint with only the parts that read images."""

from __future__ import annotations

import re
from importlib import import_module
from typing import Any

import torch
import transformers  # its AutoModel classes are named where they are used, since they import its modelling code
from torch import nn

from utilities.checkpoint.config import IS_TRANSFORMERS_4, config_class, translate_config, without_keys
from utilities.checkpoint.leftovers import BUFFERS
from utilities.checkpoint.multimodal import is_image_tensor, unwrapped_name
from utilities.checkpoint.pretrained import KERNEL_KEYS
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tensors import FLOAT_TYPES
from utilities.errors import LoadError, one_line

# These give the weights' types. While it builds a model, transformers makes its type the default of every thread.
TYPE_KEYS = re.compile(r"dtype|torch_dtype|quantization_config")


def load_image_modules(checkpoint: Checkpoint) -> Any:
    """Return the model without its text and audio parts, so that only its `get_image_features` can be called.

    Its weights are the checkpoint's own tensors, which are still mapped from the files.
    """
    model = _build_without_weights(checkpoint)
    initialization = import_module(f"transformers.{'modeling_utils' if IS_TRANSFORMERS_4 else 'initialization'}")
    for name, part in list(model.named_children()):
        if isinstance(part, transformers.PreTrainedModel):  # a tower computes buffers that no checkpoint has
            with initialization.no_init_weights():
                setattr(model, name, type(part)(part.config))
    model.load_state_dict(_read_tensors(checkpoint, model), assign=True)
    # A convolution then writes patch by patch. Otherwise the residual stream stays transposed in every layer.
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return model.eval().requires_grad_(False)


def count_stored_weights(checkpoint: Checkpoint) -> int:
    """Return how many weights of a tower and a projector the checkpoint's files have."""
    return sum(checkpoint.read(name).numel() for name in filter(is_image_tensor, checkpoint.tensor_names))


def count_configured_weights(checkpoint: Checkpoint) -> int:
    """Return how many its config calls for. This needs no other file, but takes seconds to import the model."""
    if not checkpoint.stored_config.get("vision_config"):
        return 0
    return sum(weight.numel() for weight in _build_without_weights(checkpoint).parameters())


def _build_without_weights(checkpoint: Checkpoint) -> Any:
    """Return the model's parts that read images, on the meta device."""
    stored = without_keys(without_keys(translate_config(checkpoint.stored_config), KERNEL_KEYS), TYPE_KEYS)
    try:
        config = config_class(stored["model_type"]).from_dict(stored)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, attn_implementation="sdpa", trust_remote_code=False)
    except Exception as error:  # each model checks its config in its own way
        raise LoadError(f"transformers cannot build it from config.json: {one_line(error)}") from error
    for name, _ in list(model.named_children()):
        if not is_image_tensor(f"{name}."):
            delattr(model, name)
    return model


def _read_tensors(checkpoint: Checkpoint, model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the model's tensors under its own names, or raise unless the checkpoint has just those."""
    unread = {unwrapped_name(name): name for name in filter(is_image_tensor, checkpoint.tensor_names)}
    tensors = {}
    for name, expected in model.state_dict().items():
        stored = unread.pop(unwrapped_name(name), None)
        if stored is None:
            raise LoadError(f"it has no tensor {name}, which its config.json calls for")
        tensor = tensors[name] = checkpoint.read(stored)
        if tensor.shape != expected.shape or tensor.dtype not in FLOAT_TYPES:
            found, wanted = f"{list(tensor.shape)} in {tensor.dtype}", f"{list(expected.shape)} in fp32, fp16 or bf16"
            raise LoadError(f"{stored} is {found}, but should be {wanted}")
    if unused := sorted(name for name in unread.values() if not name.endswith(BUFFERS)):
        raise LoadError(f"config.json does not account for {len(unused)} tensors, such as {unused[0]}")
    return tensors
