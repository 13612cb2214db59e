"""One tensor-parallel rank's part of a decoder: a shard of each block, and some of the vocabulary.

A shard is a smaller decoder with the same names and layout, so the rest of the code loads it like any other.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from utilities.model.modules import Axis, Split
from utilities.model.parameters import all_modules
from utilities.model.spec import DecoderSpec
from utilities.model.weights import Weights
from utilities.quantization.formats import QuantizedTensor, Weight
from utilities.quantization.portion import Portion


class Shard:
    """Knows the spec of one rank's decoder, and which part of each tensor belongs to that rank."""

    def __init__(self, whole: DecoderSpec, rank: int, ranks: int) -> None:
        self.whole = whole
        self.rank = rank
        self.ranks = ranks
        self._split = Split(rank, ranks)
        self.vocabulary = self._split.of(whole.vocab_size)
        self.spec = replace(
            whole.map_blocks(lambda block: block.shard(self._split)),
            # The ranks' embeddings are summed, so only one of them may add the positions.
            names=whole.names if rank == 0 else replace(whole.names, positions=None),
            vocab_size=len(self.vocabulary) + 1,  # one more row, of zeros, stands for the other ranks' tokens
            mtp=None,
        )

    def select(self, tensor: Tensor, axes: tuple[Axis | None, ...]) -> Tensor:
        """Return this rank's part of a tensor. A dimension whose axis is None, or is not split, stays whole."""
        return self.portion(axes).of(tensor)

    def portion(self, axes: tuple[Axis | None, ...]) -> Portion:
        return Portion(tuple(map(self.indices, axes)))

    def indices(self, axis: Axis | None) -> slice | Tensor | None:
        """Return this rank's places along an axis, or None if it has them all."""
        held = axis.held_by(self._split) if axis and axis.held_by else None
        return slice(held.start, held.stop) if isinstance(held, range) else held


class ShardedWeights(Weights):
    """One rank's part of each tensor. A checkpoint's files are memory-mapped, so only that is read and repacked."""

    def __init__(self, whole: Weights, shard: Shard) -> None:
        self.dtype = whole.dtype
        self.converter = whole.converter
        self._whole = whole
        self._shard = shard
        modules = all_modules(shard.whole)
        self._axes = {name: axes for module in modules for name, axes in module.tensor_axes.items()}
        vocabularies = [module for module in modules if module.is_table and module.outputs.held_by]
        self._with_zero_row = {name for module in vocabularies for name in module.tensor_axes}
        # Where a module's inputs are split, the ranks' outputs are summed, so only one of them may add the bias.
        self._summed_biases = {module.bias for module in modules if module.inputs and module.inputs.held_by}

    def read(self, name: str) -> Weight:
        tensor = self._whole.read_portion(name, self._shard.portion(self._axes[name]))
        if isinstance(tensor, QuantizedTensor):
            return tensor.map(_add_zero_row) if name in self._with_zero_row else tensor
        if name in self._with_zero_row:
            return _add_zero_row(tensor)
        if name in self._summed_biases and self._shard.rank > 0:
            return torch.zeros_like(tensor)
        return tensor

    def fingerprint(self) -> str | None:
        """Add which part of each tensor this rank has. That depends on the family's code, which may be a user's."""
        whole = self._whole.fingerprint()
        held = {name: [self._shard.indices(axis) for axis in axes] for name, axes in self._axes.items()}
        parts = {name: [each.tolist() if isinstance(each, Tensor) else each for each in held[name]] for name in held}
        return whole and f"rank {self._shard.rank} of {self._shard.ranks}, {parts}: {whole}"


def _add_zero_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, torch.zeros_like(tensor[:1])])
