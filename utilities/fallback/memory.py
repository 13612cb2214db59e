"""Move a transformers model's weights out of the checkpoint's files.

transformers leaves weights mapped from those files, and accelerate reads offloaded ones from them at every step. A copy
over such a file would change the replies, or kill the process.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from utilities.fallback.kernel_weight import KernelWeight
from utilities.system.machine import cache_directory

MAX_DEPTH = 5  # from a module to the scales of bitsandbytes' scales, or to a weight that accelerate keeps on the CPU


def copy_out_of_files(model: Any, offload_folder: Path | None) -> None:
    """Give the model its own copy of each weight that is on the CPU or on the disk, one at a time."""
    aliases: defaultdict[object, list[torch.Tensor]] = defaultdict(list)
    for tensor in _tensors_of(model):
        if tensor.device.type == "cpu" and type(tensor.data) is torch.Tensor:  # a subclass may only wrap others
            aliases[tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()].append(tensor)
    for tensors in aliases.values():
        copy = tensors[0].data.clone()
        for tensor in tensors:
            tensor.data = copy

    for store in {id(store): store for store in _offloaded_stores(model)}.values():
        for name in store.index:
            store.state_dict[name] = _in_private_file(store[name], offload_folder or cache_directory())


def _tensors_of(model: Any) -> list[torch.Tensor]:
    """Return every tensor that the modules hold. A quantizer keeps some as attributes, and not as parameters."""
    found: dict[int, Any] = {id(module): module for module in model.modules()}
    newest = list(found.values())
    for _ in range(MAX_DEPTH):
        held = {id(each): each for holder in newest for each in _held_by(holder) if id(each) not in found}
        found |= held
        newest = list(held.values())
    return [each for each in found.values() if isinstance(each, torch.Tensor)]


def _held_by(holder: Any) -> Iterable[Any]:
    if isinstance(holder, dict):
        return holder.values()
    if isinstance(holder, list | tuple):
        return holder
    has_no_mapped_weights = isinstance(holder, type | ModuleType | KernelWeight)
    return () if has_no_mapped_weights else getattr(holder, "__dict__", {}).values()


def _offloaded_stores(model: Any) -> Iterator[Any]:
    """Yield accelerate's store of weights for each offloaded module. Its `state_dict` comes before its `index`."""
    for module in model.modules():
        hook = getattr(module, "_hf_hook", None)
        for each in getattr(hook, "hooks", [hook]):
            if (weights_map := getattr(each, "weights_map", None)) is not None:
                yield weights_map.dataset


def _in_private_file(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """Return a copy that is mapped from a file with no name, which nothing can write to and no crash leaves behind."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
