"""Read a LoRA adapter that PEFT saved. Its tensors say which modules it changes, and its config by how much."""

from __future__ import annotations

import logging
import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from utilities.checkpoint.files import ADAPTER_CONFIG, ADAPTER_FILES, read_json
from utilities.checkpoint.multimodal import unwrapped_name
from utilities.checkpoint.reader import read_tensors
from utilities.errors import LoadError

logger = logging.getLogger(__name__)

# The config keys that we act on, that matter only to training, or whose effect the tensors already show.
KNOWN_KEYS = frozenset(
    """
    alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config ensure_weight_tying eva_config
    exclude_modules fan_in_fan_out inference_mode init_lora_weights layers_pattern layers_to_transform loftq_config
    lora_alpha lora_bias lora_dropout lora_ga_config megatron_config megatron_core modules_to_save peft_type
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules target_parameters task_type
    use_dora use_rslora
    """.split()
)
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
LORA_TENSOR = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?"
)
WRAPPER = re.compile(r"\.(base_layer|modules_to_save(\.default)?)\.")
# What transformers puts before the names of the model without its head. Some checkpoints were saved without it.
BASE_PREFIXES = ("transformer.", "model.", "gpt_neox.")
EXPERT_TENSORS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which peft wraps them, innermost first
EXPERTS = re.compile(r"(.*\.experts)(\.base_layer)?")
SERVED_PARAMETERS = re.compile(rf"(.*\.)?({'|'.join(EXPERT_TENSORS)}|(gate|router)\.weight)")
HEADS = ("lm_head", "embed_out")


@dataclass(frozen=True)
class LoraDelta:
    """An adapter's change to one module, in fp32. `up @ down` is added to a weight of [outputs, inputs]."""

    down: Tensor  # lora_A
    up: Tensor  # lora_B, scaled by alpha and the rank
    bias: Tensor | None  # lora_B's, scaled likewise
    magnitude: Tensor | None  # DoRA's
    of_embedding: bool

    @property
    def rank(self) -> int:
        return len(self.down)


class PeftAdapter:
    """An adapter's folder, read and checked: its `deltas` by module, and the tensors that it replaces whole.

    `expert_deltas` has a delta for each expert, by the name of a tensor that holds all of a layer's experts.
    """

    def __init__(self, folder: Path) -> None:
        if not (folder / ADAPTER_CONFIG).is_file():
            raise LoadError(f"{folder} has no {ADAPTER_CONFIG}")
        self.folder = folder
        self.config = read_json(folder / ADAPTER_CONFIG)
        _refuse_variants(self.config)
        file = next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)
        if file is None:
            raise LoadError(f"{folder} has no {' and no '.join(ADAPTER_FILES)}")
        self.file = file
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        self.replacements: dict[str, Tensor] = {}  # whole tensors, by name
        for key, tensor in read_tensors(file).items():
            name = key.removeprefix("base_model.model.")
            if not tensor.isfinite().all():
                raise LoadError(f"{name} has values that are not finite")
            if match := LORA_TENSOR.fullmatch(name):
                module, part, bias_suffix = match.groups(default="")
                parts[module][part + bias_suffix] = tensor.to(torch.float32, copy=True)
            elif ".original_module." not in name:
                self.replacements[WRAPPER.sub(".", name)] = tensor
        if not parts:
            raise LoadError(f"{file} holds no LoRA tensors")
        self.deltas: dict[str, LoraDelta] = {}
        self.expert_deltas: dict[str, list[LoraDelta]] = {}
        for module, tensors in parts.items():
            if experts := EXPERTS.fullmatch(module):
                name = self._expert_tensor(experts[1], is_inner=bool(experts[2]))
                self.expert_deltas[name] = self._build_expert_deltas(name, tensors)
            else:
                self.deltas[module] = self._build_delta(module, tensors)
        self._refuse_ambiguous_experts()

    def _refuse_ambiguous_experts(self) -> None:
        """Raise if an older peft may have swapped the experts' inputs and outputs, and no shape can show it.

        It swapped those of all a model's tensors or of none, so one that is not square settles it for the rest.
        """
        are_square = [len(delta.up) == delta.down.shape[1] for delta, *_ in self.expert_deltas.values()]
        if are_square and all(are_square) and Version(str(self.config.get("peft_version") or 0)).release < (0, 19):
            raise LoadError(
                f"{min(self.expert_deltas)} is square, and before 0.19 peft swapped the inputs and outputs of some "
                "models' experts. Merge the adapter with that peft"
            )

    def _is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.config.get("target_parameters") or ())

    def _expert_tensor(self, experts: str, is_inner: bool) -> str:
        """Return the tensor that some LoRA weights are for. peft names them only by how deep they are wrapped."""
        targets = list(filter(self._is_target_parameter, (f"{experts}.{name}" for name in EXPERT_TENSORS)))
        if len(targets) <= is_inner:
            raise LoadError(f"{ADAPTER_CONFIG}: target_parameters should name the tensors of {experts} that it adapts")
        return targets[0 if is_inner else -1]

    def _build_expert_deltas(self, name: str, tensors: Mapping[str, Tensor]) -> list[LoraDelta]:
        """Cut up a lora_A of [experts * rank, inputs] and a lora_B of [outputs, rank * experts]."""
        down, up = tensors.get("A"), tensors.get("B")
        rank = int(self._module_setting(name, "r", "rank_pattern"))
        if down is None or up is None or down.ndim != 2 or up.shape[1:] != (len(down),) or rank < 1 or len(down) % rank:
            raise LoadError(f"{name} should have a lora_A and a lora_B of rank {rank} for each expert")
        downs, ups = down.split(rank), up.unflatten(1, (rank, -1)).unbind(2)
        return [self._build_delta(name, {"A": a, "B": b}) for a, b in zip(downs, ups, strict=True)]

    def _build_delta(self, module: str, tensors: Mapping[str, Tensor]) -> LoraDelta:
        of_embedding = "embedding_A" in tensors
        down, up = (tensors.get(f"embedding_{part}" if of_embedding else part) for part in "AB")
        target = f"{module}.weight" if self._is_target_parameter(f"{module}.weight") else module
        rank = self._module_setting(target, "r", "rank_pattern")
        alpha = self._module_setting(target, "lora_alpha", "alpha_pattern")
        if down is None or up is None or (down.shape[:-1], up.shape[1:]) != ((rank,), (rank,)):
            raise LoadError(f"{module} should have a lora_A and a lora_B of rank {rank:g}, as {ADAPTER_CONFIG} says")
        if bool(self.config.get("use_dora")) != ("magnitude_vector" in tensors):
            raise LoadError(f"{module} should have a lora_magnitude_vector if, and only if, use_dora is set")
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        bias = tensors["B.bias"] * scale if "B.bias" in tensors else None
        return LoraDelta(down, up * scale, bias, tensors.get("magnitude_vector"), of_embedding)

    def _module_setting(self, module: str, key: str, patterns: str) -> float:
        """Return the config's `key` for one module, which the first match in `patterns` overrides."""
        try:
            overrides = (self.config.get(patterns) or {}).items()
            matches = (value for pattern, value in overrides if re.match(rf"(.*\.)?({pattern})$", module))
            return float(next(matches, self.config.get(key, 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise LoadError(f"{ADAPTER_CONFIG}: {key} or {patterns} is not valid: {error}") from None


def find_stored_name(name: str, stored: Collection[str]) -> str | None:
    """Return the checkpoint's name for the tensor that PEFT calls `name`, or None if it has no such tensor."""
    module, _, part = name.rpartition(".")
    spellings = [name]
    if module in HEADS:
        spellings += [f"{head}.{part}" for head in HEADS]
    for prefix in BASE_PREFIXES:
        if name.startswith(prefix) and not any(other.startswith(prefix) for other in stored):
            spellings.append(name.removeprefix(prefix))
    if name.startswith("model."):  # transformers loads some checkpoints' `backbone` under that name
        spellings.append(f"backbone.{name.removeprefix('model.')}")
    for spelling in spellings:
        if spelling in stored:
            return spelling
    # A multimodal model's tensors have one layout in memory, where PEFT sees them, and may be stored in another.
    unwrapped = unwrapped_name(name)
    return next((other for other in stored if unwrapped_name(other) == unwrapped), None)


def _refuse_variants(config: Mapping[str, Any]) -> None:
    """Raise for an adapter that is not plain LoRA, rather than serve it wrongly."""
    if config.get("peft_type") != "LORA":
        raise LoadError(f"{ADAPTER_CONFIG}: peft_type should be 'LORA', got {config.get('peft_type')!r}")
    if (init := config.get("init_lora_weights", True)) not in INITS_THAT_KEEP_THE_BASE:
        raise LoadError(
            f"init_lora_weights={init!r} assumes an altered base. Convert the adapter to plain LoRA with peft"
        )
    for target in config.get("target_parameters") or ():
        if not SERVED_PARAMETERS.fullmatch(str(target)):
            raise LoadError(f"target_parameters has {target}, of no expert or router. Merge the adapter with peft")
    # peft gains keys in most releases. A variant is switched on by a flag, a list or a section, and not by a number.
    for key, value in config.items():
        if value and key not in KNOWN_KEYS:
            if isinstance(value, bool | list | dict):
                raise LoadError(f"{ADAPTER_CONFIG} sets {key}, which is not plain LoRA. Merge the adapter with peft")
            logger.warning("%s sets %s, which is not known here and has no effect.", ADAPTER_CONFIG, key)
