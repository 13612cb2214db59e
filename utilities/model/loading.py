"""Load a decoder's weights into a back end. It goes one matrix at a time, so the model is never in memory twice."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch

from utilities.errors import LoadError
from utilities.kernels.interface import Backend, ExpertWeights, Norm, dtype_name
from utilities.model.decoder import Decoder, Experts, Linear, MtpDecoder, TensorParallelGroup
from utilities.model.modules import (
    ArrangedParameter,
    ExpertsParameter,
    Loaded,
    MatrixParameter,
    Module,
    NormParameter,
    Parameter,
    ParameterTable,
    Role,
    ScalarParameter,
    TensorParameter,
    UnweightedNorm,
)
from utilities.model.parameters import all_modules, layer_parameters, model_parameters, mtp_parameters
from utilities.model.recipes import round_module
from utilities.model.spec import DecoderSpec
from utilities.model.weight_cache import NO_CACHE, WeightCache
from utilities.model.weights import Weights
from utilities.quantization.formats import Projection, QuantizedTensor, Weight, to_dense

FP16 = torch.finfo(torch.float16)
MAX_HARMLESS_GAIN = 2.0**13  # fp16 is up to 2^-25 off near zero, which this lifts to its ordinary error for a 1


def assemble_decoder(
    weights: Weights,
    spec: DecoderSpec,
    backend: Backend,
    group: TensorParallelGroup | None = None,
    rounded: WeightCache = NO_CACHE,
) -> Decoder:
    """Load the model's parameters into the back end, rounding those that it quantizes and the source does not."""
    loader = _Loader(weights, spec, backend, rounded)
    # The embedding and the head are the largest tensors, so they load first, while little else is in memory.
    (outside_layers,) = loader.load([model_parameters(spec)])
    layers = [loader.load(tables) for tables in layer_parameters(spec)]
    return Decoder(_move_to_device(spec, backend.device), outside_layers, layers, group)


def assemble_mtp_head(weights: Weights, spec: DecoderSpec, backend: Backend, model: Decoder) -> MtpDecoder:
    """Load the head for multi-token prediction, which shares the loaded model's embedding and output matrix."""
    (own,), *layers = map(_Loader(weights, spec, backend, NO_CACHE).load, mtp_parameters(spec))
    return MtpDecoder(_move_to_device(spec.mtp_spec, backend.device), {**model.parameters, **own}, layers)


def weight_type(spec: DecoderSpec | None, dtype: torch.dtype) -> str:
    """Return what logs and reports call the weights' type, such as `bfloat16` or `int8`."""
    return spec.quantization.name if spec and spec.quantization else dtype_name(dtype)


def _move_to_device(spec: DecoderSpec, device: torch.device) -> DecoderSpec:
    """Return the spec with its blocks' constants, such as ALiBi's slopes and RoPE's frequencies, on the device."""

    @lru_cache(maxsize=None, typed=True)  # blocks that share a Rope must go on sharing it
    def move(value: Any) -> Any:
        if is_dataclass(type(value)):
            return replace(value, **{field: move(each) for field, each in vars(value).items()})
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, torch.float32 if value.is_floating_point() else value.dtype)

    return spec.map_blocks(move)


class _Loader:
    """Reads parameters from a source of weights, and puts them in the form that the decoder holds."""

    def __init__(self, weights: Weights, spec: DecoderSpec, backend: Backend, rounded: WeightCache) -> None:
        self._weights = weights
        self._row_peaks = weights.converter.row_peaks
        self._spec = spec
        self._backend = backend
        self._rounded = rounded
        self._kv_weights = {module.weight for module in all_modules(spec) if module.role in (Role.KEYS, Role.VALUES)}
        self._names_read: list[str] = []  # these two are of the layer that is being loaded
        self._too_small: list[str] = []

    def load(self, tables: Sequence[ParameterTable]) -> list[Loaded]:
        """Load one layer's tables."""
        self._names_read, self._too_small = [], []
        loaded: list[Loaded] = [{key: self._load_parameter(each) for key, each in table.items()} for table in tables]
        self._refuse_magnified_underflow()
        return loaded

    def _load_parameter(self, parameter: Parameter) -> Norm | float | torch.Tensor | Linear | Experts:
        match parameter:
            case NormParameter():
                return self._load_norm(parameter)
            case UnweightedNorm(size, kind):
                return Norm(torch.ones(size, device=self._backend.device), None, kind.eps, subtract_mean=not kind.rms)
            case ScalarParameter():
                return float(self._load_tensor(parameter.module.weight))
            case ArrangedParameter(module, arrange):
                return arrange(self._load_tensor(module.weight))
            case TensorParameter():
                return self._load_tensor(parameter.module.weight)
            case MatrixParameter():
                matrix, gate = parameter.fuse(partial(self._read_module, self._read_tensor))
                return Linear(self._backend.load_matrix(matrix, gate), parameter.lora_slot)
            case ExpertsParameter():
                router = self._read_module(self._read_tensor, parameter.router)
                router = replace(router, weight=to_dense(router.weight, torch.float32))
                return Experts(self._backend.load_experts(router, self._read_experts(parameter)), parameter.lora_slot)

    def _load_tensor(self, name: str) -> torch.Tensor:
        return to_dense(self._weights.read(name), torch.float32).to(self._backend.device, copy=True)

    def _load_norm(self, parameter: NormParameter) -> Norm:
        module = parameter.module
        weight = self._load_tensor(module.weight) + self._spec.layout.norm_offset
        bias = self._load_tensor(module.bias) if module.bias else None
        self._names_read.append(module.weight)
        holds_fp16 = torch.float16 in (self._backend.dtype, self._backend.cache_dtype)
        if holds_fp16 and _has_underflow(self._row_peaks(weight[:, None])):  # it scales what fp16 then holds
            self._too_small.append(module.weight)
        return Norm(weight, bias, parameter.spec.eps, subtract_mean=not parameter.spec.rms)

    def _read_experts(self, parameter: ExpertsParameter) -> Iterator[ExpertWeights]:
        # A tensor that holds all the experts is read, and checked, only once.
        read = partial(self._read_module, cache(self._read_tensor) if parameter.is_stacked else self._read_tensor)
        for gated_up, down in parameter.experts:
            up, gate = gated_up.fuse(read)
            yield ExpertWeights(gate, up, down.fuse(read)[0])

    def _read_module(self, read_tensor: Callable[[str], Weight], module: Module) -> Projection:
        """Return one module's weights as [outputs, inputs], in the format that the spec gives them."""
        weight: Weight | None = self._rounded.find(module)
        if weight is None:
            weight = self._read_matrix(read_tensor, module)
        if not module.bias:
            return Projection(weight)
        bias = to_dense(read_tensor(module.bias), torch.float32)
        return Projection(weight, bias[module.expert.part] if module.expert else bias)

    def _read_matrix(self, read_tensor: Callable[[str], Weight], module: Module) -> Weight:
        weight = read_tensor(module.weight)
        if module.expert:
            weight = weight[module.expert.part]
        if isinstance(weight, QuantizedTensor):
            return weight.moved_to(self._backend.device)  # where those that it may be fused with are
        weight = weight.T if module.transposed else weight
        if self._spec.format_of(module.weight):
            weight = round_module(weight, module, self._spec, self._weights, self._backend.device)
            self._rounded.keep(module, weight)
        return weight

    def _read_tensor(self, name: str) -> Weight:
        """Read a tensor, and check that its values are within the range of the types that will hold them."""
        tensor = self._weights.read(name)
        self._names_read.append(name)
        if isinstance(tensor, QuantizedTensor) or tensor.dtype == torch.float16 or not self._passes_through_fp16(name):
            return tensor
        peaks, is_rounded = self._row_peaks(tensor), self._spec.format_of(name) is not None
        if peaks.max() > FP16.max and (self._backend.dtype == torch.float16 or is_rounded):
            remedy = "Remove option.quantize" if is_rounded else "Set option.dtype to bf16 or fp32"
            raise LoadError(f"{name} has values too large for fp16. {remedy}")
        if tensor.ndim > 1 and _has_underflow(peaks):
            self._too_small.append(name)
        return tensor

    def _refuse_magnified_underflow(self) -> None:
        """Raise if fp16 loses the values of one tensor, and another in its layer is large enough to make that matter.

        Small values alone are no error: real models have dead rows, experts and layers, which add nothing either way.
        """
        for name in self._names_read if self._too_small else ():
            tensor = self._weights.read(name)
            if not isinstance(tensor, QuantizedTensor) and self._row_peaks(tensor).max() > MAX_HARMLESS_GAIN:
                raise LoadError(
                    f"{self._too_small[0]} has values too small for fp16, and {name} magnifies what is lost. Set "
                    "option.dtype=fp32, and remove any option.quantize"
                )

    def _passes_through_fp16(self, name: str) -> bool:
        """Whether fp16 will hold this tensor, or its quantization scales, or the keys and values that it computes."""
        if self._backend.dtype == torch.float16 or self._spec.format_of(name):
            return True
        return self._backend.cache_dtype == torch.float16 and name in self._kv_weights


def _has_underflow(peaks: torch.Tensor) -> bool:
    return bool(((peaks > 0) & (peaks < FP16.smallest_normal)).any())
