"""Write tensors as a sharded safetensors checkpoint, with little of it in memory at once."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# About as much as is in memory at once. It is small so that every core has a file to hash when a package starts.
SHARD_BYTES = 1 << 28


def write_shards(tensors: Iterator[tuple[str, Tensor]], folder: Path) -> None:
    """Write the tensors, and the index of which file has each."""
    from safetensors.torch import save_file  # here, because the DJL launcher writes JSON and has no use for torch

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_group_into_shards(tensors), start=1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    write_json({"metadata": {}, "weight_map": weight_map}, folder / "model.safetensors.index.json")


def write_json(content: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _group_into_shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
