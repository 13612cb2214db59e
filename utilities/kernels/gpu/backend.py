"""The Triton back end: how it stores weights and adapters, and how it builds a step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from utilities.kernels.batch import StepLimits
from utilities.kernels.cache import HeadShape
from utilities.kernels.gpu import sampler
from utilities.kernels.gpu.flash_attention import FlashAttention
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.graphs import GraphedSteps
from utilities.kernels.gpu.lora import DeviceAdapter
from utilities.kernels.gpu.operations import FusedMatrix, StackedExperts, TritonOperations
from utilities.kernels.gpu.packing import pack
from utilities.kernels.gpu.staging import DeviceBatch, Stager
from utilities.kernels.gpu.tiling import Tiling
from utilities.kernels.interface import ExpertWeights, LoraWeights, Operations, Step
from utilities.kernels.sampling import SampleKernel
from utilities.kernels.tensor_ops import TensorStorage
from utilities.quantization.formats import Projection, to_dense
from utilities.quantization.rounding import make_alike


class TritonBackend(TensorStorage):
    """Runs steps on one GPU, or in Triton's interpreter."""

    takes_pending_tokens = True

    def __init__(
        self,
        gpu: GpuInfo,
        dtype: torch.dtype,
        head_shapes: Iterable[HeadShape],
        flash: FlashAttention | None = None,
        use_graphs: bool = True,
    ) -> None:
        super().__init__(gpu.device, dtype, compute_dtype=dtype)
        self.description = f"Triton back end on {gpu.name}"
        if flash:
            self.description += f", with flash-attn from {flash.source}"
        # Otherwise cuBLAS may add up the parts of a split product in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self.sample: SampleKernel = sampler.sample
        self._gpu = gpu
        self._span_tokens = min(Tiling.of(shape, gpu, dtype.itemsize, decoding=False).tokens for shape in head_shapes)
        self._flash_varlen = flash.varlen if flash else None
        self._use_graphs = use_graphs

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> FusedMatrix:
        fused = self._fuse(projection, gate)
        return FusedMatrix(pack(fused.weight), fused.bias, gated=gate is not None)

    def _fuse(self, projection: Projection, gate: Projection | None) -> Projection:
        return Projection.stack([self.copy(part) for part in (gate, projection) if part])

    def load_experts(self, router: Projection, experts: Iterable[ExpertWeights]) -> StackedExperts:
        gates_and_ups, downs = [], []
        for expert in experts:
            gates_and_ups += [self.copy(part) for part in (expert.gate, expert.up) if part]
            downs.append(self.copy(expert.down))
        count = len(downs)
        return StackedExperts(
            self.load_matrix(router), _move_into_stack(gates_and_ups, count), _move_into_stack(downs, count)
        )

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> DeviceAdapter:
        def load(lora: LoraWeights) -> tuple[Tensor, Tensor]:
            down, up = self.copy(lora.down), self._fuse(lora.up, lora.gate)
            return to_dense(down.weight, self.dtype), to_dense(up.weight, self.dtype)

        return DeviceAdapter((load(lora) if lora else None for lora in lora_slots), self.device)

    def compile(self, forward: Callable[[Operations], Tensor], limits: StepLimits) -> Step:
        def run(batch: DeviceBatch) -> Tensor:
            return forward(TritonOperations(batch, self._gpu, self.dtype, self._flash_varlen))

        stager = Stager(self.device, limits, self._span_tokens, has_flash_attn=self._flash_varlen is not None)
        return GraphedSteps(run, stager, self.device, self._use_graphs)


def _move_into_stack(parts: list[Projection], experts: int) -> FusedMatrix:
    """Join a matrix of each expert, or its gate and its up projection. The list is emptied, to make room to pack in."""
    stacked, gated = Projection.stack(make_alike(parts)), len(parts) > experts
    parts.clear()
    return FusedMatrix(pack(stacked.weight, experts), stacked.bias, gated)
