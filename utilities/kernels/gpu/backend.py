"""The GPU back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from utilities.kernels.batch import StepLimits
from utilities.kernels.gpu.flash_attention import FlashAttention
from utilities.kernels.gpu.gpu_info import GpuInfo
from utilities.kernels.gpu.graphs import GraphedSteps, bucket_sizes
from utilities.kernels.gpu.operations import FusedMatrix, TritonOperations
from utilities.kernels.gpu.staging import DeviceBatch, Stager
from utilities.kernels.gpu.tiling import Tiling
from utilities.kernels.interface import Attention, LoraWeights, Operations, Step
from utilities.kernels.reference import TensorStorage
from utilities.quantization.formats import Projection


class AddressedAdapter:
    """`address` is that of a table on the device: per site, the rank and the addresses of `down` and `up`."""

    def __init__(self, lora_slots: Sequence[tuple[Tensor, Tensor] | None], device: torch.device) -> None:
        self._sites = lora_slots
        entries = [
            (len(lora_slot[0]), lora_slot[0].data_ptr(), lora_slot[1].data_ptr()) if lora_slot else (0, 0, 0)
            for lora_slot in lora_slots
        ]
        self._table = torch.tensor(entries, dtype=torch.int64, device=device)
        self.address = self._table.data_ptr()


class TritonBackend(TensorStorage):
    samples_on_device = True

    def __init__(
        self,
        gpu: GpuInfo,
        dtype: torch.dtype,
        attention: Attention,
        flash: FlashAttention | None = None,
        use_graphs: bool = True,
    ) -> None:
        super().__init__(gpu.device, dtype, compute_dtype=dtype)
        self.description = f"Triton back end on {gpu.name}" + (
            f", with flash-attn from {flash.source}" if flash else ""
        )
        # Otherwise cuBLAS may add up the parts of a split product in 16 bits.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        self._gpu = gpu
        self._span_tokens = Tiling.of(attention, gpu, dtype.itemsize, decoding=False).tokens
        self._flash_varlen = flash.varlen if flash else None
        self._use_graphs = use_graphs

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> FusedMatrix:
        if gate is None:
            return FusedMatrix(self.copy(projection), gated=False)
        return FusedMatrix(Projection.stack([self.copy(gate), self.copy(projection)]), gated=True)

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> AddressedAdapter:
        def on_device(lora_slot: LoraWeights) -> tuple[Tensor, Tensor]:
            return self.copy(lora_slot.down).weight, self.load_matrix(lora_slot.up, lora_slot.gate).projection.weight

        return AddressedAdapter([on_device(lora_slot) if lora_slot else None for lora_slot in lora_slots], self.device)

    def compile(self, forward: Callable[[Operations], Tensor], limits: StepLimits) -> Step:
        def run(batch: DeviceBatch) -> Tensor:
            return forward(TritonOperations(batch, self._gpu, self.dtype, self._flash_varlen))

        stager = Stager(self.device, limits, self._span_tokens, separate_fresh=self._flash_varlen is not None)
        return GraphedSteps(run, stager, self.device, bucket_sizes(limits.sequences) if self._use_graphs else [])
