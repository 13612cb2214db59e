"""How a GGUF architecture is declared, and the config.json and the index of tensors that follow from that."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from utilities.checkpoint.gguf.model import Config, Entry, Model, TensorName
from utilities.errors import LoadError

Indices = np.ndarray[Any, Any]
Split = Callable[[Model, int], Mapping[str, Indices]]  # the rows of each module that a layer's fused one holds
Undo = Callable[[Model, Entry], Entry]  # the keys that make reading a tensor undo one of the converter's changes

# Keys that repeat what other keys, or the tensors, say. The last stands for either of two keys of config.json, of which
# transformers reads only one. llama.cpp ignores it in these architectures, and derives the factor from YaRN's.
HARMLESS_KEYS = {"vocab_size", "attention.value_length", "attention.value_length_swa", "rope.scaling.finetuned"}
HARMLESS_KEYS |= {"rope.scaling.yarn_attn_factor"}
# Keys for images, whose encoder is in another file. A token of text has the same position in every section of RoPE.
IMAGE_KEYS = ("vision.", "mm.", "n_deepstack_layers", "rope.dimension_sections")


@dataclass(frozen=True)
class Architecture:
    """What llama.cpp's converter does to one kind of model, backwards."""

    config: Callable[[Model], Config]
    # transformers' name for each module, or for one tensor with its suffix. One that starts with a dot is in a layer.
    # Modules that have the same name are stacked, in this order.
    names: Mapping[str, str]
    splits: Mapping[str, Split] = field(default_factory=dict)  # by the module that some files have in place of several
    changes: Mapping[str, Undo] = field(default_factory=dict)  # by a pattern of modules
    layers: str = "model.layers"
    # Given a module of the layer for multi-token prediction, that layer's name, unless it just follows the others.
    draft_layer: Callable[[str], str] | None = None
    overflows_fp16: bool = False

    def describe(self, model: Model) -> tuple[Config, Config]:
        """Return the model's config.json, and the index of its tensors."""
        self._split_fused_tensors(model)
        return self._whole_config(model), self._index(model)

    def _split_fused_tensors(self, model: Model) -> None:
        for name in [name for name in model.tensors if name.module in self.splits]:
            if name.layer is not None and (parts := self.splits[name.module](model, name.layer)):
                fused = model.tensors.pop(name)
                if _is_own(name) and fused["shape"][0] != (count := sum(map(len, parts.values()))):
                    raise LoadError(f"has {fused['shape'][0]} rows in {name}, and its metadata calls for {count}")
                for module, rows in parts.items():
                    model.tensors[name._replace(module=module)] = fused | ({"rows": rows} if _is_own(name) else {})

    def _whole_config(self, model: Model) -> Config:
        config = {
            "vocab_size": model.shape("token_embd.weight")[0],
            "tie_word_embeddings": TensorName.parse("output.weight") not in model.tensors,
            "torch_dtype": self._dtype(model),
            "quantization_config": {"quant_method": "gguf"},
            **self.config(model),
        }
        if model.draft_layers:
            config["num_nextn_predict_layers"] = model.draft_layers
        if model.setting("attention.causal", True) is False:
            config["is_causal"] = False
        model.ignore(*IMAGE_KEYS)
        if unread := sorted(model.unread() - HARMLESS_KEYS):
            key = f"{model.architecture}.{unread[0]}"
            raise LoadError(f"sets {key}, which we do not read. Use its safetensors checkpoint")
        return config

    def _dtype(self, model: Model) -> str:
        """Return the type for what is not quantized. A GPU also computes in it."""
        types = {entry["type"] for entry in model.tensors.values()}
        if "BF16" in types or self.overflows_fp16:
            return "bfloat16"
        return "float32" if types == {"F32"} else "float16"

    def _index(self, model: Model) -> Config:
        """List the tensors by transformers' names. The parts of a stack keep their own, and so does an unknown one."""
        places = {module: place for place, module in enumerate(self.names)}
        sources = defaultdict(list)
        for name in sorted(model.tensors, key=lambda name: places.get(name.module, 0)):
            sources[self._name_of(model, name)].append(name)
        entries: dict[str, Entry] = {}
        stacks = {}
        for new_name, names in sources.items():
            entries |= {new_name if len(names) == 1 else str(name): self._entry_of(model, name) for name in names}
            if len(names) > 1 and _is_own(names[0]):
                stacks[new_name] = list(map(str, names))
        files = {name: entry.pop("file") for name, entry in entries.items()}
        return {"weight_map": files, "tensors": entries, "stacks": stacks}

    def _name_of(self, model: Model, name: TensorName) -> str:
        if name.module + name.suffix in self.names:
            new_name = self.names[name.module + name.suffix]
        elif name.module in self.names:
            new_name = self.names[name.module] + name.suffix
        else:
            return str(name)
        if name.layer is None or not new_name.startswith("."):
            return new_name
        if self.draft_layer and model.draft_layers and name.layer == model.layers:
            return self.draft_layer(name.module) + new_name
        return f"{self.layers}.{name.layer}{new_name}"

    def _entry_of(self, model: Model, name: TensorName) -> Entry:
        entry = dict(model.tensors[name])
        for pattern, undo in self.changes.items():
            if _is_own(name) and re.fullmatch(pattern, name.module):
                entry |= undo(model, entry)
        return entry | {key: _runs(entry[key]) for key in ("rows", "columns") if key in entry}


def _is_own(name: TensorName) -> bool:
    """Whether a tensor is a module's own, and not a scale, which is for the module as the file has it."""
    return not name.suffix.endswith("scale")


def _runs(indices: Indices) -> list[list[int]]:
    """Return the start and the stop of each run of consecutive indices."""
    return [[int(run[0]), int(run[-1]) + 1] for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)]


def consecutive(**sizes: int) -> dict[str, Indices]:
    """Return the rows of modules that are stacked in this order."""
    ends = np.cumsum(list(sizes.values()))
    return dict(zip(sizes, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))


def flattened(model: Model, entry: Entry) -> Entry:
    """The converter makes a column of some vectors, and a matrix of others."""
    return {"shape": [math.prod(entry["shape"])]}


def squeezed_taps(model: Model, entry: Entry) -> Entry:
    """The converter drops the middle dimension of a convolution's weight, [channels, 1, taps]."""
    channels, *taps = entry["shape"]
    return {"shape": [channels, 1, *taps]} if taps else {}


def one_added(model: Model, entry: Entry) -> Entry:
    """The converter adds 1 to the norms of a model that does so as it runs."""
    return {"added": 1}


def negated_exponential(model: Model, entry: Entry) -> Entry:
    """The converter turns a recurrent layer's `A_log` into -exp(A_log)."""
    return {"is_negated_exp": True}
