"""The terms in which a block or a head lists its parameters: a checkpoint's modules, and the axes of their tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from utilities.quantization.formats import Projection, WeightFormat
from utilities.quantization.rounding import make_alike


class Split(NamedTuple):
    """One of the parts that something is cut into, such as a tensor-parallel rank's."""

    part: int
    parts: int

    def of(self, count: int) -> range:
        """Cut `range(count)` into parts that differ in length by one at most, and return this one."""
        return range(count * self.part // self.parts, count * (self.part + 1) // self.parts)


@dataclass(frozen=True)
class Axis:
    """One dimension of a tensor."""

    size: int
    held_by: Callable[[Split], range | Tensor] | None = None  # a rank's indices, unless every rank holds them all

    @classmethod
    def split_evenly(cls, size: int) -> Axis:
        return cls(size, lambda split: split.of(size))


class Role(Enum):
    """What a matrix is for, where that decides how finely it is quantized or which type holds its results."""

    TABLE = auto()  # of embeddings, or the language-model head
    KEYS = auto()  # alone, or fused with the queries and the values
    VALUES = auto()
    MLP_DOWN = auto()  # an expert's too
    EXPERT_UP = auto()  # and its gate
    ROUTER = auto()


@dataclass(frozen=True)
class NormSpec:
    """A kind of norm: LayerNorm, or RMSNorm."""

    eps: float
    rms: bool
    bias: bool


@dataclass(frozen=True)
class Quantization:
    """Which of a model's matrices are quantized, whether by the checkpoint's maker or at load."""

    name: str  # for logs and reports, such as `int4` or `AWQ`
    formats: Mapping[str, WeightFormat]  # by the tensor's name. The others stay in floating point
    stored: frozenset[str] = frozenset()  # the tensors that the checkpoint has quantized
    inexact: frozenset[str] = frozenset()  # those of them that a load has to round again


@dataclass(frozen=True)
class Module:
    """A linear layer, an embedding table, a norm or a lone tensor, as a checkpoint stores it."""

    weight: str  # the tensor's name
    bias: str | None
    outputs: Axis
    inputs: Axis | None = None  # None unless it is a matrix
    role: Role | None = None
    input_norm: str | None = None  # the weight of the norm whose output it reads, if it reads one
    transposed: bool = False  # the weight is stored as [inputs, outputs]
    expert: Split | None = None  # its place along the first dimension, if the tensor holds all the experts
    more_axes: tuple[Axis, ...] = ()  # a lone tensor's, after its first

    @property
    def name(self) -> str:
        """What tells it from any other module, even from an expert in the same tensor."""
        return f"{self.weight}[{self.expert.part}]" if self.expert else self.weight

    @property
    def is_table(self) -> bool:
        return self.role is Role.TABLE

    @property
    def tensor_axes(self) -> dict[str, tuple[Axis, ...]]:
        """The axes of each of its tensors, by the tensor's name."""
        axes = (self.outputs, *self.more_axes) if self.inputs is None else (self.outputs, self.inputs)
        axes = axes[::-1] if self.transposed else axes
        stack = (Axis(self.expert.parts),) if self.expert else ()
        tensors: dict[str, tuple[Axis, ...]] = {self.weight: (*stack, *axes)}
        if self.bias:
            tensors[self.bias] = (*stack, self.outputs)
        return tensors


@dataclass(frozen=True)
class TensorParameter:
    """A tensor that an operation takes as it is stored, in fp32."""

    module: Module

    @property
    def modules(self) -> Sequence[Module]:
        return [self.module]


@dataclass(frozen=True)
class NormParameter(TensorParameter):
    spec: NormSpec


@dataclass(frozen=True)
class ScalarParameter(TensorParameter):
    """A tensor of one number, which is loaded as a float."""


@dataclass(frozen=True)
class ArrangedParameter(TensorParameter):
    """A tensor that an operation takes in another form than it is stored in."""

    arrange: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class UnweightedNorm:
    """A norm that has no tensors."""

    size: int
    spec: NormSpec
    modules: Sequence[Module] = ()


@dataclass(frozen=True, eq=False)
class MatrixParameter:
    """One matrix of the decoder. It may fuse several modules that read the same input."""

    parts: Sequence[Module]  # their outputs are stacked in this order
    gate: Module | None = None
    holds_gate: bool = False  # the first half of the decoder's rows is the gate
    row_order: Tensor | None = None  # where each of the decoder's rows is in that stack, if the two differ
    lora_slot: int | None = None  # where an adapter keeps its change to this matrix, if one can change it

    @property
    def modules(self) -> Sequence[Module]:
        return [self.gate, *self.parts] if self.gate else self.parts

    def fuse(self, read: Callable[[Module], Projection]) -> tuple[Projection, Projection | None]:
        """Arrange the modules that `read` returns as the decoder's matrix and its gate."""
        modules = make_alike([read(module) for module in self.modules])
        gate, parts = (modules[0], modules[1:]) if self.gate else (None, modules)
        matrix = Projection.stack(parts)
        if self.row_order is not None:
            matrix = matrix.select_outputs(self.row_order)
        if self.holds_gate:
            half = len(matrix.weight) // 2
            return matrix.select_outputs(slice(half, None)), matrix.select_outputs(slice(half))
        return matrix, gate


@dataclass(frozen=True)
class ExpertsParameter:
    """A mixture of experts: its router, and each expert's up projection, with any gate, and its down projection."""

    router: Module
    experts: Sequence[tuple[MatrixParameter, MatrixParameter]]
    is_stacked: bool  # each tensor holds all the experts
    lora_slot: int | None = None  # the first of its `matrices`'

    @property
    def matrices(self) -> Sequence[MatrixParameter]:
        return [MatrixParameter([self.router]), *(matrix for expert in self.experts for matrix in expert)]

    @property
    def modules(self) -> Sequence[Module]:
        return [module for matrix in self.matrices for module in matrix.modules]


Parameter: TypeAlias = TensorParameter | UnweightedNorm | MatrixParameter | ExpertsParameter
ParameterTable: TypeAlias = dict[str, Parameter]
Loaded: TypeAlias = Mapping[str, Any]  # a table's parameters in the back end's memory, under the same keys


@dataclass(frozen=True)
class Scope:
    """What a block or a head needs to know about the model around it, to list its parameters."""

    hidden: Axis
    vocabulary: Axis
    norm_spec: NormSpec
    quantization: Quantization | None
    transposed: bool = False
    layer: int | None = None  # takes the place of `{}` in a name
    input_norm: str | None = None  # the weight of the norm on its input

    def linear(self, name: str, outputs: Axis, inputs: Axis, has_bias: bool, role: Role | None = None) -> Module:
        name = name.format(self.layer)
        weight, bias = f"{name}.weight", f"{name}.bias" if has_bias else None
        # Every quantization method stores a matrix by output, however the original was stored.
        transposed = self.transposed and not (self.quantization and weight in self.quantization.stored)
        return Module(weight, bias, outputs, inputs, role, self.norm_on(inputs), transposed)

    def norm(self, name: str, axis: Axis | None = None, kind: NormSpec | None = None) -> NormParameter:
        """Return a norm. By default it is of the hidden states, and of the model's usual kind."""
        name, kind = name.format(self.layer), kind or self.norm_spec
        return NormParameter(Module(f"{name}.weight", f"{name}.bias" if kind.bias else None, axis or self.hidden), kind)

    def tensor(self, name: str, axis: Axis, *more_axes: Axis) -> TensorParameter:
        """Return a tensor that is neither a matrix nor a norm. `name` is its whole name."""
        return TensorParameter(Module(name.format(self.layer), None, axis, more_axes=more_axes))

    def have_one_format(self, modules: Sequence[Module]) -> bool:
        """Whether these modules are all quantized alike, or not at all, so that one matrix can fuse them."""
        return len({self.quantization and self.quantization.formats.get(module.weight) for module in modules}) == 1

    def norm_on(self, inputs: Axis) -> str | None:
        return self.input_norm if inputs is self.hidden else None
