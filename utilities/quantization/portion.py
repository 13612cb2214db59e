"""The part of a tensor that one tensor-parallel rank holds, and how it is cut out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

Index: TypeAlias = slice | Tensor | None


@dataclass(frozen=True, eq=False)
class Portion:
    """Some places along each axis. An axis with None stays whole, and a matrix's inputs are always neighbours."""

    indices: tuple[Index, ...] = ()

    @property
    def inputs(self) -> slice | None:
        return self.indices[-1] if self.indices and isinstance(self.indices[-1], slice) else None

    @property
    def outputs(self) -> Portion:
        """The same outputs of a matrix, with all their inputs."""
        return Portion((*self.indices[:-1], None)) if self.indices else self

    def blocks(self, size: int) -> slice:
        """Return the blocks of this many inputs that hold the portion's."""
        return slice(self.inputs.start // size, math.ceil(self.inputs.stop / size)) if self.inputs else slice(0, None)

    def of(self, tensor: Tensor) -> Tensor:
        for dimension, index in enumerate(self.indices):
            if index is not None:
                tensor = tensor.movedim(dimension, 0)[index].movedim(0, dimension)
        return tensor


WHOLE = Portion()
