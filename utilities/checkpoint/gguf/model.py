"""A GGUF model's settings and tensors, as an architecture reads them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import ReaderTensor

from utilities.errors import LoadError

Config = dict[str, Any]
Entry = dict[str, Any]  # a tensor in the index, as tensors.py describes it

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+?)(\.(?:weight|bias|scale|input_scale))?$", re.DOTALL)


class TensorName(NamedTuple):
    layer: int | None
    module: str
    suffix: str  # such as `.weight`. A few tensors have none

    @classmethod
    def parse(cls, name: str) -> TensorName:
        layer, module, suffix = TENSOR_NAME.findall(name)[0]
        return cls(int(layer) if layer else None, module, suffix)

    def __str__(self) -> str:
        return ("" if self.layer is None else f"blk.{self.layer}.") + self.module + self.suffix


class Model:
    """One model, which notes each setting that is read. Its errors are sentences that lack the file's name."""

    def __init__(self, metadata: Mapping[str, Any], files: Mapping[str, Sequence[ReaderTensor]]) -> None:
        self.architecture = metadata["general.architecture"]
        prefix = f"{self.architecture}."
        self._settings = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
        self._read: set[str] = set()
        self.rope_divisors: dict[str, list[float]] = {}  # the tensors that transformers has in its config
        self.tensors: dict[TensorName, Entry] = {}
        for file, tensors in files.items():
            for tensor in tensors:
                if tensor.name in ROPE_TENSORS:
                    self.rope_divisors[tensor.name] = tensor.data.tolist()
                else:
                    self.tensors[TensorName.parse(tensor.name)] = _entry(file, tensor)

        self.draft_layers: int = self.setting("nextn_predict_layers", 0)  # they follow the others
        self.layers: int = self.setting("block_count") - self.draft_layers
        self.hidden_size: int = self.setting("embedding_length")
        self.context: int = self.setting("context_length")
        self.heads: int = self.setting("attention.head_count")
        self.kv_heads: int = max(self.by_layer("attention.head_count_kv", self.heads))  # 0 where there is no attention
        self.head_dim: int = self.setting("attention.key_length", self.hidden_size // self.heads)

    def setting(self, key: str, *default: Any) -> Any:
        """Return a setting that all layers share. GGUF has a number in fp32, so 1e-05 has to be rounded back."""
        value = self.stored(key, *default)
        if isinstance(value, list):
            if len(set(value)) > 1:
                raise LoadError(f"varies {self.architecture}.{key} by layer, which we do not implement")
            value = value[0]
        return float(f"{value:.7g}") if isinstance(value, float) else value

    def by_layer(self, key: str, *default: Any) -> list[Any]:
        """Return a setting's value in each layer."""
        value = self.stored(key, *default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def stored(self, key: str, *default: Any) -> Any:
        """Return a setting as the file has it."""
        self._read.add(key)
        return self._settings.get(key, *default) if default else self._settings[key]

    def expect(self, key: str, value: Any) -> None:
        """Refuse a setting, if it is there, unless it has the one value that transformers' model implements."""
        if (stated := self.setting(key, value)) != value:
            raise LoadError(f"sets {self.architecture}.{key} to {stated!r}, and we implement only {value!r}")

    def ignore(self, *prefixes: str) -> None:
        """Count as read the settings that start so."""
        self._read |= {key for key in self._settings if key.startswith(prefixes)}

    def unread(self) -> set[str]:
        """Return the settings that are neither read nor off."""
        return {key for key, value in self._settings.items() if value} - self._read

    def layers_with(self, name: str) -> list[bool]:
        """Return whether each layer has a tensor, such as `attn_q.bias`."""
        return [TensorName.parse(f"blk.{layer}.{name}") in self.tensors for layer in range(self.layers)]

    def has(self, name: str) -> bool:
        """Whether any layer has this tensor."""
        return any(self.layers_with(name))

    def shape(self, name: str) -> list[int]:
        """Return a tensor's shape, in torch's order."""
        if not (entry := self.tensors.get(TensorName.parse(name))):
            raise KeyError(name)
        return list(entry["shape"])


def _entry(file: str, tensor: ReaderTensor) -> Entry:
    return {
        "file": file,
        "type": tensor.tensor_type.name,
        "shape": tensor.shape[::-1].tolist(),
        "offset": int(tensor.data_offset),
        "bytes": int(tensor.n_bytes),
    }
