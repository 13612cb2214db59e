"""The C++ back end: record the forward pass once, then replay it with one native call per step."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch

from utilities.kernels.batch import PAGE_TOKENS, Batch, StepLimits
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.memory import Arena
from utilities.kernels.cpu.packing import PackedAdapter, PackedMatrix, pack
from utilities.kernels.cpu.recorder import Buffer, Pause, Recorder
from utilities.kernels.interface import Attention, LoraWeights, Operations, Step
from utilities.quantization.formats import Projection


class CpuBackend:
    samples_on_device = False

    def __init__(self, library: Library, dtype: torch.dtype, threads: int) -> None:
        self.description = f"C++ back end ({library.instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._library = library
        self._threads = threads
        self._arena = Arena()
        # fp16 even beside bf16 weights: keys and values need its precision more than bf16's range.
        self._cache_dtype = torch.float32 if dtype == torch.float32 else torch.float16

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> PackedMatrix:
        return pack(projection, gate, self.dtype, self._arena)

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> PackedAdapter:
        return PackedAdapter(lora_slots, self.dtype)

    def page_bytes(self, layers: int, attention: Attention) -> int:
        return layers * _page_elements(attention) * self._cache_dtype.itemsize

    def new_cache(self, layers: int, attention: Attention, pages: int) -> Sequence[torch.Tensor]:
        # Pages outermost, so that only the pages in use become resident.
        return self._arena.zeros((pages, layers, _page_elements(attention)), self._cache_dtype).unbind(1)

    def compile(self, forward: Callable[[Operations], Buffer], limits: StepLimits) -> Step:
        recorder = Recorder(limits.tokens, limits.sampled)
        logits = forward(recorder)
        return Replay(recorder, logits, self._library, self._threads)


class Replay:
    def __init__(self, recorder: Recorder, logits: Buffer, library: Library, threads: int) -> None:
        self._recorder = recorder  # owns all that the program points at
        self._parts: list[Pause | ctypes.Array[abi.Instruction]] = []
        for is_pause, run in groupby(recorder.instructions, key=lambda each: isinstance(each, Pause)):
            alike: list[Any] = list(run)
            self._parts += alike if is_pause else [_program(alike)]
        self._logits = logits.tensor
        self._run_step = library.run_step
        self._threads = threads

    def __call__(self, batch: Batch) -> torch.Tensor:
        sequences, page_table_width = batch.page_table.shape
        arrays = (batch.token_ids, batch.positions, batch.first_rows, batch.page_table, batch.sampled_rows)
        runs = (abi.AdapterRun * len(batch.adapter_runs))(
            *(
                abi.AdapterRun(adapter.address, rows.start, rows.stop, sampled.start, sampled.stop)
                for adapter, rows, sampled in batch.adapter_runs
            )
        )
        sizes = (len(batch.token_ids), sequences, len(batch.sampled_rows), page_table_width, len(runs))
        native_batch = abi.Batch(*sizes, *(array.ctypes.data for array in arrays), ctypes.addressof(runs))
        for part in self._parts:
            if not isinstance(part, Pause):
                self._run_step(part, len(part), native_batch, self._threads)
            elif len(rows := part.tensor[: len(batch.sampled_rows if part.only_sampled else batch.token_ids)]):
                rows.copy_(part.function(rows))
        return self._logits[: len(batch.sampled_rows)]


def _program(operations: Sequence[ctypes.Structure]) -> ctypes.Array[abi.Instruction]:
    steps = [abi.Instruction(abi.KINDS.index(type(each)), ctypes.addressof(each)) for each in operations]
    return (abi.Instruction * len(steps))(*steps)


def _page_elements(attention: Attention) -> int:
    """Keys, and values padded to whole panels, as csrc/attention.h lays them out."""
    padded_dim = attention.head_dim + -attention.head_dim % abi.PANEL_WIDTH
    return attention.kv_heads * (attention.head_dim + padded_dim) * PAGE_TOKENS
