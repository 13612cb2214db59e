"""Pass a live transformers model to other processes through a file that they all map, and so share."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from transformers import PreTrainedModel


def save_model(model: Any, file: Path) -> None:
    structure = copy.deepcopy(model, memo={id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    # transformers 5 leaves hooks on a model that has run. They work only in this process, and it adds them again.
    for module in structure.modules():
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "output_capturing_hook":
                del module._forward_hooks[key]
    torch.save(structure, file, pickle_module=cloudpickle)


def map_model(file: Path) -> Any:
    """Only for a file that our parent wrote, since it holds code."""
    model = torch.load(file, map_location="cpu", mmap=True, weights_only=False)
    # transformers reports hidden states only for the classes whose constructor has run in this process.
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            with contextlib.suppress(Exception), torch.device("meta"):  # a user's class may want more arguments
                type(module)(copy.deepcopy(module.config))
    return model.eval()
