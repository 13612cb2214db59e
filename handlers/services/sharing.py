"""Load several models so that they share a device's memory and threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from handlers.services.base import ModelService
from handlers.services.generation import TextGenerationService
from utilities.checkpoint.reader import Checkpoint
from utilities.engine.capacity import Memory
from utilities.engine.step_thread import StepThread
from utilities.errors import DoesNotFitError, naming_model
from utilities.fallback.dtype import loaded_bytes
from utilities.loading.backend_selection import select_device
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings


@dataclass(frozen=True)
class Member:
    """One of a server's models, before it is loaded."""

    service: ModelService
    properties: Mapping[str, Any]

    @cached_property
    def settings(self) -> Settings:
        return Settings.from_properties(self.properties)

    @cached_property
    def weight_bytes(self) -> int:
        """An estimate, from the checkpoint's files."""
        if self.settings.load_format == "dummy":
            return 0
        with naming_model(self.settings.model_name):
            checkpoint = Checkpoint(checkpoint_folder(self.settings))
            return loaded_bytes(checkpoint, self.settings.dtype, self.settings.quantize)

    @property
    def generates(self) -> bool:
        return isinstance(self.service, TextGenerationService)


def load_together(members: Sequence[Member], cleanup: ExitStack) -> None:
    """Initialize every member's service. `cleanup` gets what must be closed, even if a load fails."""
    by_device: defaultdict[torch.device, list[Member]] = defaultdict(list)
    for member in members:
        by_device[select_device(member.settings)].append(member)
    for device, neighbours in by_device.items():
        free = Memory.of(device).free
        try:
            _load_on_one_device(neighbours, cleanup)
        except DoesNotFitError as error:
            sizes = ", ".join(f"{each.settings.model_name} {each.weight_bytes / 1e9:.2f} GB" for each in neighbours)
            raise DoesNotFitError(
                f"The models do not fit together in the {max(free, 0) / 1e9:.2f} GB of free memory, with their KV "
                f"caches. Their weights take about: {sizes}. {error}"
            ) from error


def _load_on_one_device(members: Sequence[Member], cleanup: ExitStack) -> None:
    """Load the models that need no KV cache to speak of, and then the others, which divide what is left by their size.

    The largest of those comes first, so that only the smaller ones' weights have to be estimated.
    """
    steps = StepThread()
    cleanup.callback(steps.stop)
    waiting = sorted(members, key=lambda member: (member.generates, -member.weight_bytes))
    promised = 0
    while waiting:
        member = waiting.pop(0)
        budget = _budget(member, waiting, promised) if member.generates else {}
        member.service.steps = steps
        with naming_model(member.settings.model_name):
            member.service.initialize({**member.properties, **budget})
        cleanup.callback(member.service.close)
        promised += member.service.promised_bytes


def _budget(member: Member, later: Sequence[Member], promised: int) -> dict[str, Any]:
    """Return the options that have a model's KV cache leave room for the other models."""
    to_come = sum(each.weight_bytes for each in later)
    share = (member.weight_bytes + 1) / (member.weight_bytes + to_come + 1 + len(later))  # random weights have no size
    budget = {"reserved_memory": member.settings.reserved_memory + promised + to_come}
    return budget if "kv_cache_share" in member.settings.model_fields_set else {**budget, "kv_cache_share": share}
