"""Write a checkpoint with a LoRA adapter folded into it. It works on tensors, so any model will do."""

from __future__ import annotations

import importlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.models.auto.configuration_auto import model_type_to_module_name

from utilities.checkpoint.files import TOKENIZER_FILES, read_json, small_files
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.lora.peft import HEADS, Delta, PeftAdapter, stored_name

SHARD_BYTES = 1 << 30  # about as much as is in memory at once


def write_merged(adapter: PeftAdapter, base: Checkpoint, folder: Path) -> None:
    if "quantization_config" in base.config or not (base.folder / "config.json").is_file():
        raise LoadError(
            f"{base.folder} should be a transformers checkpoint that is not quantized. Name one with --base or "
            "option.base_model"
        )
    merge = _Merge(adapter, base)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_shards(merge.tensors()), start=1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    for source in _small_files(adapter.folder, base.folder):
        shutil.copyfile(source, folder / source.name)
    for name, content in {
        "config.json": merge.config,
        "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def _small_files(adapter: Path, base: Path) -> list[Path]:
    """A fine-tune's own tokenizer may have new tokens or a new template, so none of the base's may be mixed into it."""
    files = {file.name: file for file in small_files(base, with_code=True)}
    if (adapter / "tokenizer_config.json").is_file():
        own = small_files(adapter, patterns=TOKENIZER_FILES)
        has_vocabulary = any(file.name in ("tokenizer.json", "tokenizer.model", "vocab.json") for file in own)
        has_template = "chat_template" in read_json(adapter / "tokenizer_config.json") or any(
            adapter.glob("chat_template.*")
        )
        for file in small_files(base, patterns=TOKENIZER_FILES):
            if has_template if file.stem == "chat_template" else has_vocabulary:
                del files[file.name]
    return list((files | {file.name: file for file in small_files(adapter)}).values())


class _Merge:
    def __init__(self, adapter: PeftAdapter, base: Checkpoint) -> None:
        self._base, self.config = base, dict(base.config)
        self._sources = {
            name: name for name in base.tensor_names
        }  # each tensor to write, and the one that it starts as
        self._transposed = _stores_layers_transposed(base.config)
        self._untie_if_needed(adapter)
        self._deltas = {self._named(f"{module}.weight"): delta for module, delta in adapter.deltas.items()}
        self._replacements = {self._named(name): tensor for name, tensor in adapter.replacements.items()}
        self._biases = {
            self._named(f"{module}.bias"): delta.bias
            for module, delta in adapter.deltas.items()
            if delta.bias is not None
        }

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        vocab_size = self._base.config.get("vocab_size")
        for name, source in self._sources.items():
            stored = self._base.read(source)
            tensor = self._replacements.get(name, stored)
            if tensor.shape != stored.shape:
                if len(stored) != vocab_size or tensor.shape[1:] != stored.shape[1:]:
                    raise LoadError(
                        f"The adapter's {name} is {list(tensor.shape)}, but the base's is {list(stored.shape)}"
                    )
                self.config["vocab_size"] = len(tensor)
            if name in self._deltas:
                tensor = self._changed(name, tensor.float(), self._deltas[name])
            if name in self._biases:
                tensor = tensor.float() + self._biases[name]
            yield name, tensor.to(stored.dtype, copy=True, memory_format=torch.contiguous_format)

    def _changed(self, name: str, weight: Tensor, delta: Delta) -> Tensor:
        transposed = delta.of_embedding or (self._transposed and name.removesuffix(".weight") not in HEADS)
        weight, change = weight.t() if transposed else weight, delta.up @ delta.down
        if change.shape != weight.shape:
            raise LoadError(f"The adapter changes {name} by {list(change.shape)}, but it is {list(weight.shape)}")
        weight = weight + change
        if delta.magnitude is not None:
            weight *= delta.magnitude[:, None] / weight.norm(dim=1, keepdim=True)
        return weight.T if transposed else weight

    def _untie_if_needed(self, adapter: PeftAdapter) -> None:
        """In peft, a change to the embedding does not reach a head that is tied to it, nor the other way round."""
        changed = [*(f"{module}.weight" for module in adapter.deltas), *adapter.replacements]
        embeddings = [name for name in self._sources if name.endswith(".weight") and self._is_embedding(name)]
        if not any(
            stored_name(name, self._sources) in embeddings or name.rpartition(".")[0] in HEADS for name in changed
        ):
            return
        if self.config.get("is_encoder_decoder"):
            raise LoadError("The adapter changes an encoder-decoder model's shared tables. Merge it with peft")
        self.config["tie_word_embeddings"] = False
        if embeddings and stored_name("lm_head.weight", self._sources) is None:
            self._sources["lm_head.weight"] = embeddings[0]

    def _is_embedding(self, name: str) -> bool:
        named_so = (
            any(part in name for part in ("embed", "wte", "shared")) and name.removesuffix(".weight") not in HEADS
        )
        return named_so and len(self._base.read(name)) == self.config.get("vocab_size")

    def _named(self, name: str) -> str:
        stored = stored_name(name, self._sources)
        if stored is None:
            raise LoadError(f"The adapter's {name} matches no tensor of {self._base.folder}. Is that its base?")
        return stored


def _stores_layers_transposed(config: dict[str, Any]) -> bool:
    """Like peft, go by the model's kind of layer, and not by the adapter's fan_in_fan_out."""
    family = model_type_to_module_name(str(config.get("model_type")))
    try:
        return hasattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), "Conv1D")
    except ImportError:
        return False


def _shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if shard and sum(each.nbytes for each in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = tensor
    yield shard
