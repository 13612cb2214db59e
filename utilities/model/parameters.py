"""The table of a decoder's parameters: which tensors of a checkpoint each is made from, and along which axes.

Loading, tensor-parallel sharding, LoRA and the memory estimate all derive from this table. A new tensor therefore
needs a name in `WeightNames`, a row here, and a field of the same name in the decoder.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeAlias

import torch
from einops import rearrange
from torch import Tensor

from utilities.model.spec import DecoderSpec, ExpertsSpec, LayerSpec, NormSpec
from utilities.quantization.formats import Projection
from utilities.quantization.rounding import make_alike


class Axis(Enum):
    """What one dimension of a tensor runs over. That gives both its size and how ranks divide it."""

    HIDDEN = auto()
    VOCABULARY = auto()
    POSITIONS = auto()
    QUERIES = auto()
    KEYS = auto()  # and values
    FUSED_QKV = auto()
    ONE_HEAD = auto()
    MLP = auto()
    FUSED_GATE_UP = auto()
    EXPERTS = auto()
    EXPERT_MLP = auto()
    EXPERT_FUSED_GATE_UP = auto()


@dataclass(frozen=True)
class Module:
    """A norm, a linear layer or an embedding table, as a checkpoint stores it."""

    weight: str  # the tensor's name
    bias: str | None
    outputs: Axis
    inputs: Axis | None = None  # None for a norm
    transposed: bool = False  # the weight is stored as [inputs, outputs]
    expert: int | None = None  # its index along the first dimension, if the tensor holds all the experts
    input_norm: str | None = None  # the weight of the norm whose output it reads, if it reads one

    @property
    def is_table(self) -> bool:
        """Whether it is an embedding table or the head."""
        return self.outputs in (Axis.VOCABULARY, Axis.POSITIONS)

    @property
    def tensor_axes(self) -> dict[str, tuple[Axis, ...]]:
        """The axes of each of its tensors, by the tensor's name."""
        axes = (self.outputs,) if self.inputs is None else (self.outputs, self.inputs)
        axes = axes[::-1] if self.transposed else axes
        tensors: dict[str, tuple[Axis, ...]] = {self.weight: axes if self.expert is None else (Axis.EXPERTS, *axes)}
        if self.bias:
            tensors[self.bias] = (self.outputs,)
        return tensors


@dataclass(frozen=True)
class NormParameter:
    module: Module
    spec: NormSpec

    @property
    def modules(self) -> Sequence[Module]:
        return [self.module]


@dataclass(frozen=True, eq=False)
class MatrixParameter:
    """One matrix of the decoder. It may fuse several modules that read the same input."""

    parts: Sequence[Module]  # their outputs are stacked in this order
    gate: Module | None = None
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
        if self.parts[0].outputs in (Axis.FUSED_GATE_UP, Axis.EXPERT_FUSED_GATE_UP):
            half = len(matrix.weight) // 2
            return matrix.select_outputs(slice(half, None)), matrix.select_outputs(slice(half))
        if self.row_order is not None:
            matrix = matrix.select_outputs(self.row_order)
        return matrix, gate


@dataclass(frozen=True)
class ExpertsParameter:
    """A mixture of experts: its router, and each expert's gated up projection and its down projection."""

    router: Module
    experts: Sequence[tuple[MatrixParameter, MatrixParameter]]

    @property
    def modules(self) -> Sequence[Module]:
        return [self.router, *(module for expert in self.experts for matrix in expert for module in matrix.modules)]


Parameter: TypeAlias = NormParameter | MatrixParameter | ExpertsParameter
ParameterTable: TypeAlias = dict[str, Parameter]  # by the field of `Decoder` or `Layer` that holds each


def model_parameters(spec: DecoderSpec) -> ParameterTable:
    """Return the parameters outside the layers. A head that is just the embedding table is left out."""
    names = spec.names

    def table(name: str, rows: Axis, bias: str | None = None) -> MatrixParameter:
        is_head = rows is Axis.VOCABULARY and (spec.tied_head or name == names.head)
        input_norm = f"{names.final_norm}.weight" if is_head else None
        return MatrixParameter([Module(f"{name}.weight", bias, rows, Axis.HIDDEN, input_norm=input_norm)])

    parameters: ParameterTable = {"embedding": table(names.embedding, Axis.VOCABULARY)}
    if spec.head_bias or not spec.tied_head:
        bias = f"{names.head}.bias" if spec.head_bias else None
        parameters["head"] = table(names.embedding if spec.tied_head else names.head, Axis.VOCABULARY, bias)
    if names.positions:
        parameters["positions"] = table(names.positions, Axis.POSITIONS)
    if names.embedding_norm:
        parameters["embedding_norm"] = _norm(spec, names.embedding_norm)
    parameters["final_norm"] = _norm(spec, names.final_norm)
    return parameters


def layer_parameters(spec: DecoderSpec) -> list[ParameterTable]:
    """Return each layer's parameters. Their matrices are numbered from 0 as LoRA slots."""
    tables = [_layer_table(spec, index) for index in range(len(spec.layers))]
    lora_slot = 0
    for table in tables:
        for field, parameter in table.items():
            if isinstance(parameter, MatrixParameter):
                table[field] = replace(parameter, lora_slot=lora_slot)
                lora_slot += 1
    return tables


def _layer_table(spec: DecoderSpec, index: int) -> ParameterTable:
    names, layer = spec.names, spec.layers[index]

    attention_norm = names.attention_norm and f"{names.attention_norm.format(index)}.weight"
    mlp_norm = names.mlp_norm and f"{names.mlp_norm.format(index)}.weight"
    mlp_norm = mlp_norm or (attention_norm if spec.parallel_residual else None)

    def linear(name: str, outputs: Axis, inputs: Axis, has_bias: bool, input_norm: str | None = None) -> Module:
        name = name.format(index)
        weight = f"{name}.weight"
        # Every quantization method stores a matrix by output, however the original was stored.
        transposed = spec.layout.transposed and not (spec.quantization and weight in spec.quantization.stored)
        return Module(weight, f"{name}.bias" if has_bias else None, outputs, inputs, transposed, None, input_norm)

    table: ParameterTable = {}
    qkv_axes = [Axis.QUERIES, Axis.KEYS, Axis.KEYS] if len(names.qkv) == 3 else [Axis.FUSED_QKV]
    qkv = [
        linear(name, axis, Axis.HIDDEN, spec.qkv_bias, attention_norm)
        for name, axis in zip(names.qkv, qkv_axes, strict=True)
    ]
    if layer.kv_cache_from is not None:
        table["qkv"] = MatrixParameter(
            [linear(names.lone_query or names.qkv[0], Axis.QUERIES, Axis.HIDDEN, spec.qkv_bias, attention_norm)]
        )
    elif layer.kv_input_from is not None or len({spec.format_of(module.weight) for module in qkv}) > 1:
        table |= _separate_qkv(qkv, spec, layer)
    else:
        table["qkv"] = MatrixParameter(qkv, row_order=_qkv_row_order(spec, layer))
    attention_output = linear(names.attention_output, Axis.HIDDEN, Axis.QUERIES, spec.attention_output_bias)
    table["attention_output"] = MatrixParameter([attention_output])

    if spec.experts and layer.has_experts:
        table["experts"] = _experts(spec.experts, index, mlp_norm)
    else:
        up_axis = Axis.FUSED_GATE_UP if spec.layout.fused_gate_up else Axis.MLP
        gate = linear(names.mlp_gate, Axis.MLP, Axis.HIDDEN, spec.mlp_bias, mlp_norm) if names.mlp_gate else None
        table["mlp_up"] = MatrixParameter([linear(names.mlp_up, up_axis, Axis.HIDDEN, spec.mlp_bias, mlp_norm)], gate)
        table["mlp_down"] = MatrixParameter([linear(names.mlp_down, Axis.HIDDEN, Axis.MLP, spec.mlp_bias)])

    query_norm, key_norm = names.qk_norms or (None, None)
    norms = [
        ("attention_norm", names.attention_norm, Axis.HIDDEN),
        ("attention_output_norm", names.attention_output_norm, Axis.HIDDEN),
        ("mlp_norm", names.mlp_norm, Axis.HIDDEN),
        ("mlp_output_norm", names.mlp_output_norm, Axis.HIDDEN),
        ("query_norm", query_norm, Axis.ONE_HEAD if spec.qk_norm_per_head else Axis.QUERIES),
    ]
    if layer.kv_cache_from is None:
        norms.append(("key_norm", key_norm, Axis.ONE_HEAD if spec.qk_norm_per_head else Axis.KEYS))
    return table | {field: _norm(spec, name.format(index), axis) for field, name, axis in norms if name}


def _separate_qkv(modules: Sequence[Module], spec: DecoderSpec, layer: LayerSpec) -> ParameterTable:
    """Return a matrix each for the queries, the keys and the values, which differ in their input or their format."""
    row_order = _qkv_row_order(spec, layer)
    orders = [None] * 3 if row_order is None else [rows - rows.min() for rows in row_order.split(spec.qkv_widths)]
    return {
        field: MatrixParameter([module], row_order=order)
        for field, module, order in zip(("qkv", "keys", "values"), modules, orders, strict=True)
    }


def _experts(spec: ExpertsSpec, layer_index: int, mlp_norm: str | None) -> ExpertsParameter:
    def module(name: str, expert: int, outputs: Axis, inputs: Axis) -> Module:
        stacked_at = expert if spec.is_stacked else None
        input_norm = mlp_norm if inputs is Axis.HIDDEN else None
        return Module(name.format(layer_index, expert), None, outputs, inputs, expert=stacked_at, input_norm=input_norm)

    experts = []
    for expert in range(spec.routing.experts):
        gate = module(spec.gate, expert, Axis.EXPERT_MLP, Axis.HIDDEN) if spec.gate else None
        up = module(spec.up, expert, Axis.EXPERT_MLP if gate else Axis.EXPERT_FUSED_GATE_UP, Axis.HIDDEN)
        down = module(spec.down, expert, Axis.HIDDEN, Axis.EXPERT_MLP)
        experts.append((MatrixParameter([up], gate), MatrixParameter([down])))
    return ExpertsParameter(Module(spec.router.format(layer_index), None, Axis.EXPERTS, Axis.HIDDEN), experts)


def _norm(spec: DecoderSpec, name: str, axis: Axis = Axis.HIDDEN) -> NormParameter:
    is_qk_norm = axis is not Axis.HIDDEN
    kind = spec.qk_norm if is_qk_norm and spec.qk_norm else spec.norm
    return NormParameter(Module(f"{name}.weight", f"{name}.bias" if kind.bias else None, axis), kind)


def _qkv_row_order(spec: DecoderSpec, layer: LayerSpec) -> Tensor | None:
    """Return the permutation from a checkpoint's QKV rows to the decoder's, or None if they are in that order."""
    layout, shape = spec.layout, spec.head_shape
    if not (layout.qkv_by_group or layout.interleaved_rope):
        return None
    rows = rearrange(torch.arange(sum(spec.qkv_widths)), "(head dim) -> head dim", dim=shape.head_dim)
    if layout.qkv_by_group:
        groups = rearrange(rows, "(group head) dim -> group head dim", group=shape.kv_heads)
        queries, keys, values = groups[:, :-2], groups[:, -2], groups[:, -1]
        rows = torch.cat([rearrange(queries, "group head dim -> (group head) dim"), keys, values])
    if layout.interleaved_rope and layer.rope:
        # Reorder interleaved RoPE (GPT-J's) into halves (NeoX's). Queries and keys change alike, so their products
        # stay the same.
        query_and_key_heads = shape.heads + shape.kv_heads
        rotary_dims = 2 * len(layer.rope.frequencies)
        interleaved = rows[:query_and_key_heads, :rotary_dims]
        interleaved.copy_(rearrange(interleaved.clone(), "head (pair member) -> head (member pair)", member=2))
    return rows.flatten()


def all_modules(spec: DecoderSpec) -> Iterator[Module]:
    for table in (model_parameters(spec), *layer_parameters(spec)):
        for parameter in table.values():
            yield from parameter.modules


def quantizable_modules(spec: DecoderSpec) -> list[Module]:
    """Return every matrix but the routers. Those are tiny, and their rounding would change which experts run."""
    return [module for module in all_modules(spec) if module.inputs and module.outputs is not Axis.EXPERTS]


def adaptable_matrices(spec: DecoderSpec) -> list[MatrixParameter]:
    """Return the matrices that a LoRA adapter can change, in the order of their slots."""
    parameters = (parameter for table in layer_parameters(spec) for parameter in table.values())
    return [parameter for parameter in parameters if isinstance(parameter, MatrixParameter)]


def axis_sizes(spec: DecoderSpec) -> dict[Axis, int]:
    sizes = {
        Axis.HIDDEN: spec.hidden_size,
        Axis.VOCABULARY: spec.vocab_size,
        Axis.POSITIONS: spec.max_positions,
        Axis.QUERIES: spec.head_shape.query_width,
        Axis.KEYS: spec.head_shape.kv_width,
        Axis.FUSED_QKV: sum(spec.qkv_widths),
        Axis.ONE_HEAD: spec.head_shape.head_dim,
        Axis.MLP: spec.mlp_size,
        Axis.FUSED_GATE_UP: 2 * spec.mlp_size,
    }
    if spec.experts:
        sizes[Axis.EXPERTS] = spec.experts.routing.experts
        sizes[Axis.EXPERT_MLP] = spec.experts.mlp_size
        sizes[Axis.EXPERT_FUSED_GATE_UP] = 2 * spec.experts.mlp_size
    return sizes


def tensor_shapes(spec: DecoderSpec) -> dict[str, tuple[int, ...]]:
    """Return the shape of every tensor that the model needs, by its name in a checkpoint."""
    sizes = axis_sizes(spec)
    return {
        name: tuple(sizes[axis] for axis in axes)
        for module in all_modules(spec)
        for name, axes in module.tensor_axes.items()
    }


def weight_bytes(spec: DecoderSpec, dtype: torch.dtype) -> int:
    """Estimate the memory that the weights take, with those that are not quantized in `dtype`."""

    def bytes_per_weight(name: str) -> float:
        weight_format = spec.format_of(name)
        return weight_format.bytes_per_weight if weight_format else dtype.itemsize

    return round(sum(math.prod(shape) * bytes_per_weight(name) for name, shape in tensor_shapes(spec).items()))
