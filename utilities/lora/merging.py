"""Write a checkpoint with a LoRA adapter folded into it. It works on tensors, so any model will do."""

from __future__ import annotations

import copy
import importlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.configuration_auto import model_type_to_module_name

from utilities.checkpoint.files import CHAT_TEMPLATE_FILES, TOKENIZER_FILES, read_json, small_files
from utilities.checkpoint.leftovers import is_for_a_shared_cache
from utilities.checkpoint.multimodal import unwrapped_name
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.writer import write_json, write_shards
from utilities.errors import LoadError
from utilities.lora.peft import HEADS, LoraDelta, PeftAdapter, find_stored_name


def write_merged(adapter: PeftAdapter, base: Checkpoint, folder: Path) -> None:
    """Write the merged model into `folder`, as an ordinary sharded transformers checkpoint."""
    if base.quantization_config is not None or not (base.folder / "config.json").is_file():
        raise LoadError(
            f"{base.folder} should be a transformers checkpoint that is not quantized. Name one with --base or "
            "option.base_model"
        )
    if adapter.expert_deltas:
        remedy = "Merge it with peft" if adapter.replacements else "Serve it unmerged, or merge it with peft"
        raise LoadError(f"The adapter changes {min(adapter.expert_deltas)}. {remedy}")
    merge = _Merge(adapter, base)
    write_shards(merge.tensors(), folder)
    for path, source in _small_files(adapter.folder, base.folder).items():
        (folder / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, folder / path)
    write_json(merge.config, folder / "config.json")


def _small_files(adapter: Path, base: Path) -> dict[Path, Path]:
    """Return the config, tokenizer and code files by their path in the merged model. The adapter's win over the base's.

    A fine-tune may have new tokens or a new chat template, so none of the base's files may be mixed into either.
    """
    files = {file.relative_to(base): file for file in small_files(base, with_code=True)}
    if (adapter / "tokenizer_config.json").is_file():
        has_vocabulary = any((adapter / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
        config = read_json(adapter / "tokenizer_config.json")
        has_template = "chat_template" in config or any(adapter.glob("chat_template.*"))
        base_templates = small_files(base, patterns=CHAT_TEMPLATE_FILES)
        for file in small_files(base, patterns=TOKENIZER_FILES):
            is_replaced = has_template if file in base_templates else has_vocabulary
            if is_replaced:
                del files[file.relative_to(base)]
    return files | {file.relative_to(adapter): file for file in small_files(adapter)}


class _Merge:
    """Computes the merged tensors one at a time. `config` is final once all of them have been read."""

    def __init__(self, adapter: PeftAdapter, base: Checkpoint) -> None:
        self.config = copy.deepcopy(base.stored_config)
        self._text_config = self.config["text_config"] if base.is_multimodal else self.config
        self._base = base
        # Each tensor to write, with the base's tensor that it starts from. They differ only for a head that is untied.
        self._sources = {name: name for name in base.tensor_names}
        self._transposed = _stores_layers_transposed(self._text_config)
        self._untie_if_needed(adapter)
        self._deltas = {
            self._stored_name(f"{module}.weight"): delta
            for module, delta in adapter.deltas.items()
            if not is_for_a_shared_cache(base, f"{module}.weight")
        }
        self._replacements = {self._stored_name(name): tensor for name, tensor in adapter.replacements.items()}
        self._biases = {
            self._stored_name(f"{module}.bias"): delta.bias
            for module, delta in adapter.deltas.items()
            if delta.bias is not None
        }

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each merged tensor with its name, in the type that the base stores it in."""
        vocab_size = self._text_config.get("vocab_size")
        for name, source in self._sources.items():
            stored = self._base.read(source)
            tensor = self._replacements.get(name, stored)
            if tensor.shape != stored.shape:
                resizes_vocabulary = len(stored) == vocab_size and tensor.shape[1:] == stored.shape[1:]
                if not resizes_vocabulary:
                    raise LoadError(
                        f"The adapter's {name} is {list(tensor.shape)}, but the base's is {list(stored.shape)}"
                    )
                self._text_config["vocab_size"] = len(tensor)
            if name in self._deltas:
                tensor = self._apply_delta(name, tensor.float(), self._deltas[name])
            if name in self._biases:
                tensor = tensor.float() + self._biases[name]
            yield name, tensor.to(stored.dtype, copy=True, memory_format=torch.contiguous_format)

    def _apply_delta(self, name: str, weight: Tensor, delta: LoraDelta) -> Tensor:
        transposed = delta.of_embedding or (self._transposed and not _is_head(name))
        if transposed:
            weight = weight.t()
        change = delta.up @ delta.down
        if change.shape != weight.shape:
            raise LoadError(f"The adapter changes {name} by {list(change.shape)}, but it is {list(weight.shape)}")
        weight = weight + change
        if delta.magnitude is not None:  # DoRA
            weight *= delta.magnitude[:, None] / weight.norm(dim=1, keepdim=True)
        return weight.T if transposed else weight

    def _untie_if_needed(self, adapter: PeftAdapter) -> None:
        """Give the head a tensor of its own if the adapter changes it or the embedding.

        In peft, a change to one of them does not reach the other, even when the two are tied.
        """
        changed = [*(f"{module}.weight" for module in adapter.deltas), *adapter.replacements]
        embeddings = [name for name in self._sources if self._is_embedding(name)]
        if not any(_is_head(name) or find_stored_name(name, self._sources) in embeddings for name in changed):
            return
        if self.config.get("is_encoder_decoder"):
            raise LoadError("The adapter changes an encoder-decoder model's shared tables. Merge it with peft")
        self.config["tie_word_embeddings"] = self._text_config["tie_word_embeddings"] = False
        if embeddings and find_stored_name("lm_head.weight", self._sources) is None:
            self._sources["lm_head.weight"] = embeddings[0]

    def _is_embedding(self, name: str) -> bool:
        if _is_head(name) or not name.endswith(".weight"):
            return False
        if self._base.is_multimodal:  # its text config may leave the vocabulary's size unsaid
            return unwrapped_name(name) == "model.embed_tokens.weight"
        is_named_like_one = any(word in name for word in ("embed", "wte", "shared"))
        return is_named_like_one and len(self._base.read(name)) == self.config.get("vocab_size")

    def _stored_name(self, name: str) -> str:
        stored = find_stored_name(name, self._sources)
        if stored is None:
            raise LoadError(f"The adapter's {name} matches no tensor of {self._base.folder}. Is that its base?")
        return stored


def _is_head(tensor_name: str) -> bool:
    return unwrapped_name(tensor_name).rpartition(".")[0] in HEADS


def _stores_layers_transposed(config: dict[str, Any]) -> bool:
    """Whether the model's layers are GPT-2's Conv1D. Like peft, we trust that over the adapter's fan_in_fan_out."""
    family = model_type_to_module_name(str(config.get("model_type")))
    try:
        return hasattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), "Conv1D")
    except ImportError:
        return False
