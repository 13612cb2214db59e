"""Find where an adapter's changes to a mixture of experts go.

transformers 5 holds all of a layer's experts in two tensors, under names of its own. So peft's deltas are matched to a
checkpoint's modules by the layer's index, and not by name.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from utilities.checkpoint.leftovers import LAYER
from utilities.errors import LoadError
from utilities.lora.peft import LoraDelta
from utilities.model.modules import ExpertsParameter, Module
from utilities.model.parameters import layer_parameters
from utilities.model.spec import DecoderSpec


class Mixtures:
    """A model's mixtures of experts."""

    def __init__(self, spec: DecoderSpec) -> None:
        self._by_layer = {
            index: parameter
            for index, tables in enumerate(layer_parameters(spec))
            for table in tables
            for parameter in table.values()
            if isinstance(parameter, ExpertsParameter)
        }

    def find_router(self, target: str) -> str | None:
        """Return the name of the router's weight, if that is the module that peft calls `target`."""
        mixture = self._find(target)
        return mixture.router.weight if mixture and target.endswith((".gate", ".router")) else None

    def split(self, target: str, deltas: list[LoraDelta]) -> Iterator[tuple[Module, LoraDelta]]:
        """Yield each module that the deltas to one tensor of experts change, with its part of them."""
        mixture = self._find(target)
        if mixture is None or len(mixture.experts) != len(deltas):
            raise LoadError(f"{target} is for {len(deltas)} experts, which this model does not have there")
        for (up, down), delta in zip(mixture.experts, deltas, strict=True):
            modules = down.modules if target.endswith(".down_proj") else up.modules  # any gate comes first
            for module, rows in zip(modules, delta.up.tensor_split(len(modules)), strict=True):
                yield module, replace(delta, up=rows)

    def _find(self, target: str) -> ExpertsParameter | None:
        layer = LAYER.search(target)
        return self._by_layer.get(int(layer[1])) if layer else None
