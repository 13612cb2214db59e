"""The table of a decoder's parameters: which tensors of a checkpoint each is made from, and along which axes.

Each block and the head give their own rows. Loading, tensor-parallel sharding, quantization, LoRA and the memory
estimate all derive from this table.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from utilities.model.blocks.experts import ExpertsBlock
from utilities.model.modules import (
    Axis,
    ExpertsParameter,
    MatrixParameter,
    Module,
    Parameter,
    ParameterTable,
    Role,
    ScalarParameter,
    Scope,
)
from utilities.model.spec import DecoderSpec


def model_parameters(spec: DecoderSpec) -> ParameterTable:
    """Return the parameters outside the layers."""
    names, scope = spec.names, _scope(spec)
    head_scope = replace(scope, input_norm=names.final_norm and f"{names.final_norm}.weight")

    def table(name: str, rows: Axis, scope: Scope) -> MatrixParameter:
        return MatrixParameter([scope.linear(name, rows, scope.hidden, has_bias=False, role=Role.TABLE)])

    embedding = table(names.embedding, scope.vocabulary, head_scope if spec.tied_head else scope)
    parameters: ParameterTable = {"embedding": embedding, **spec.effective_head.parameters(head_scope)}
    if names.positions:
        unused = 0 if spec.padding_id is None else spec.padding_id + 1
        parameters["positions"] = table(names.positions, Axis(unused + spec.max_positions), scope)
    if names.token_types:
        parameters["token_types"] = table(names.token_types, Axis(spec.token_types), scope)
    if names.embedding_norm:
        parameters["embedding_norm"] = scope.norm(names.embedding_norm)
    if spec.layer_inputs:
        parameters |= spec.layer_inputs.parameters(scope, len(spec.layers))
    if names.final_norm:
        parameters["final_norm"] = scope.norm(names.final_norm)
    return parameters


def layer_parameters(spec: DecoderSpec) -> list[list[ParameterTable]]:
    """Return the parameters of each layer's blocks. Their matrices are numbered as LoRA slots."""
    next_slot = 1 if spec.layer_inputs else 0  # the projection of those has the first

    def with_slot(parameter: Parameter) -> Parameter:
        nonlocal next_slot
        if isinstance(parameter, MatrixParameter | ExpertsParameter):
            parameter = replace(parameter, lora_slot=next_slot)
            next_slot += len(_matrices_in_slots(parameter))
        return parameter

    return [
        [{key: with_slot(parameter) for key, parameter in table.items()} for table in tables]
        for tables in _block_tables(spec)
    ]


def mtp_parameters(spec: DecoderSpec) -> list[list[ParameterTable]]:
    """Return the parameters of any head for multi-token prediction: those outside its layers, and then each layer's."""
    if spec.mtp is None:
        return []
    return [[spec.mtp.parameters(_scope(spec))], *_block_tables(spec.mtp_spec, spec.mtp.first_layer)]


def _block_tables(spec: DecoderSpec, first_layer: int = 0) -> list[list[ParameterTable]]:
    scope = replace(_scope(spec), transposed=spec.layout.transposed)
    layers: list[list[ParameterTable]] = []
    for index, blocks in enumerate(spec.blocks, first_layer):
        layers.append([])
        for block in blocks:
            if block.norm or not block.parallel:
                input_norm = block.norm and f"{block.norm.format(index)}.weight"
            scope = replace(scope, layer=index, input_norm=input_norm)
            table = block.parameters(scope)
            if block.stream_scale:
                table["stream_scale"] = ScalarParameter(scope.tensor(block.stream_scale, Axis(1)).module)
            norms = {"norm": block.norm, "output_norm": block.output_norm, "stream_norm": block.stream_norm}
            layers[-1].append(table | {key: scope.norm(name) for key, name in norms.items() if name})
    return layers


def _scope(spec: DecoderSpec) -> Scope:
    return Scope(Axis(spec.hidden_size), Axis.split_evenly(spec.vocab_size), spec.norm, spec.quantization)


def all_parameters(spec: DecoderSpec) -> Iterator[Parameter]:
    for table in chain([model_parameters(spec)], *layer_parameters(spec), *mtp_parameters(spec)):
        yield from table.values()


def all_modules(spec: DecoderSpec) -> list[Module]:
    return [module for parameter in all_parameters(spec) for module in parameter.modules]


def quantizable_modules(spec: DecoderSpec) -> list[Module]:
    """Return every matrix but the routers. Those are tiny, and their rounding would change which experts run."""
    return [module for module in all_modules(spec) if module.inputs and module.role is not Role.ROUTER]


def adaptable_matrices(spec: DecoderSpec) -> list[MatrixParameter]:
    """Return the matrices that a LoRA adapter can change, in the order of their slots."""
    return [matrix for parameter in all_parameters(spec) for matrix in _matrices_in_slots(parameter)]


def _matrices_in_slots(parameter: Parameter) -> Sequence[MatrixParameter]:
    if not isinstance(parameter, MatrixParameter | ExpertsParameter) or parameter.lora_slot is None:
        return []
    return parameter.matrices if isinstance(parameter, ExpertsParameter) else [parameter]


def tensor_shapes(spec: DecoderSpec) -> dict[str, tuple[int, ...]]:
    """Return the shape of every tensor that the model needs, by its name in a checkpoint."""
    return {
        name: tuple(axis.size for axis in axes)
        for module in all_modules(spec)
        for name, axes in module.tensor_axes.items()
    }


def weight_bytes(spec: DecoderSpec, float_weight_bytes: float) -> int:
    """Estimate the memory that the weights take, given that of each one that is not quantized."""
    size_of = partial(_bytes_per_weight, spec, float_weight_bytes)
    return round(sum(math.prod(shape) * size_of(name) for name, shape in tensor_shapes(spec).items()))


def active_weight_bytes(spec: DecoderSpec, float_weight_bytes: float) -> float:
    """Estimate how much of that memory one token is multiplied by, in the layers and the output matrix."""
    size_of = partial(_bytes_per_weight, spec, float_weight_bytes)
    output_matrix = spec.names.embedding if spec.tied_head else spec.names.head
    total = spec.vocab_size * spec.hidden_size * size_of(f"{output_matrix}.weight")
    for block, table in zip(chain(*spec.blocks), chain(*_block_tables(spec)), strict=True):
        chosen = block.routing.top_k / block.routing.experts if isinstance(block, ExpertsBlock) else 1
        for parameter in table.values():
            size = sum(
                each.outputs.size * each.inputs.size * size_of(each.weight) for each in parameter.modules if each.inputs
            )
            total += size * chosen if isinstance(parameter, ExpertsParameter) else size
    return total


def _bytes_per_weight(spec: DecoderSpec, float_weight_bytes: float, name: str) -> float:
    weight_format = spec.format_of(name)
    return weight_format.bytes_per_weight if weight_format else float_weight_bytes
