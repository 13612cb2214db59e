"""Load a decoder's weights into a back end. It goes one matrix at a time, so the model is never in memory twice."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

import torch

from utilities.errors import LoadError
from utilities.kernels.interface import Backend, Norm, Rope, dtype_name
from utilities.model.decoder import Decoder, Layer, Linear, TensorParallelGroup
from utilities.model.parameters import (
    MatrixParameter,
    Module,
    NormParameter,
    ParameterTable,
    layer_parameters,
    model_parameters,
)
from utilities.model.spec import DecoderSpec, LayerSpec
from utilities.model.weights import Weights
from utilities.quantization.formats import Projection, WeightFormat


def assemble_decoder(
    weights: Weights,
    spec: DecoderSpec,
    backend: Backend,
    weight_format: WeightFormat | None = None,
    group: TensorParallelGroup | None = None,
) -> Decoder:
    """Load every parameter of `spec` into the back end, quantizing the matrices if there is a `weight_format`."""
    loader = _Loader(weights, spec, backend, weight_format)
    # The embedding and the head are the largest tensors, so they load first, while little else is in memory.
    outside_layers = loader.load(model_parameters(spec))
    outside_layers.setdefault("head", outside_layers["embedding"])
    on_device = _move_to_device(spec, backend.device)
    layers = [
        Layer(spec=layer, **loader.load(table))
        for layer, table in zip(on_device.layers, layer_parameters(spec), strict=True)
    ]
    return Decoder(spec=on_device, layers=layers, group=group, **outside_layers)


def weight_type(dtype: torch.dtype, weight_format: WeightFormat | None) -> str:
    """Return what logs and reports call the weights' type, such as `bfloat16` or `int8`."""
    return weight_format.name if weight_format else dtype_name(dtype)


def _move_to_device(spec: DecoderSpec, device: torch.device) -> DecoderSpec:
    """Return the spec with its ALiBi slopes and RoPE frequencies on the device."""

    @cache  # layers that share a Rope must go on sharing it
    def move_rope(rope: Rope) -> Rope:
        return replace(rope, frequencies=rope.frequencies.to(device, torch.float32))

    def move_layer(layer: LayerSpec) -> LayerSpec:
        attention = layer.attention
        if attention.slopes is not None:
            attention = replace(attention, slopes=attention.slopes.to(device, torch.float32))
        return replace(layer, attention=attention, rope=move_rope(layer.rope) if layer.rope else None)

    return spec.map_layers(move_layer)


class _Loader:
    """Reads parameters from a source of weights, and puts them in the form that the decoder holds."""

    def __init__(
        self, weights: Weights, spec: DecoderSpec, backend: Backend, weight_format: WeightFormat | None
    ) -> None:
        self._weights = weights
        self._spec = spec
        self._backend = backend
        self._weight_format = weight_format

    def load(self, table: ParameterTable) -> dict[str, Any]:
        return {
            field: self._load_norm(parameter) if isinstance(parameter, NormParameter) else self._load_linear(parameter)
            for field, parameter in table.items()
        }

    def _load_norm(self, parameter: NormParameter) -> Norm:
        def load_vector(name: str) -> torch.Tensor:
            return self._weights.read(name).to(self._backend.device, torch.float32, copy=True)

        module = parameter.module
        bias = load_vector(module.bias) if module.bias else None
        return Norm(load_vector(module.weight), bias, self._spec.norm_eps, subtract_mean=not self._spec.rms_norm)

    def _load_linear(self, parameter: MatrixParameter) -> Linear:
        matrix, gate = parameter.fuse(self._read_module)
        loaded = self._backend.load_matrix(self._quantize(matrix), self._quantize(gate) if gate else None)
        return Linear(loaded, parameter.lora_slot)

    def _quantize(self, projection: Projection) -> Projection:
        if self._weight_format is None:
            return projection
        return self._weight_format.quantize(projection, self._backend.device)

    def _read_module(self, module: Module) -> Projection:
        weight = self._read_tensor(module.weight)
        bias = self._read_tensor(module.bias) if module.bias else None
        return Projection(weight.T if module.transposed else weight, bias)

    def _read_tensor(self, name: str) -> torch.Tensor:
        """Read a tensor, and refuse it if converting it to fp16 would overflow."""
        tensor = self._weights.read(name)
        narrows_to_fp16 = self._backend.dtype == torch.float16 and tensor.dtype != torch.float16
        if narrows_to_fp16:
            lowest, highest = tensor.aminmax()
            if max(-float(lowest), float(highest)) > torch.finfo(torch.float16).max:
                raise LoadError(f"{name} has values too large for fp16. Set option.dtype to bf16 or fp32")
        return tensor
