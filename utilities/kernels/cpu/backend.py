"""The C++ back end: record the forward pass once, then replay it with one native call per step."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from utilities.kernels.batch import PAGE_TOKENS, Batch, StepLimits
from utilities.kernels.cache import AnyCacheSpec, CacheLayout, HeadShape
from utilities.kernels.cpu import abi, sampler
from utilities.kernels.cpu.library import Library
from utilities.kernels.cpu.memory import Arena, round_up
from utilities.kernels.cpu.packing import PackedAdapter, PackedExperts, PackedMatrix, float_weight_bytes, pack
from utilities.kernels.cpu.recorder import Buffer, Recorder, TorchCall
from utilities.kernels.interface import ExpertWeights, LayerCache, LoraWeights, Operations, Step, with_states
from utilities.kernels.sampling import SampleKernel
from utilities.quantization.formats import Projection


class CpuBackend:
    """Holds the weights in panels, and runs each step in the C++ kernels."""

    takes_pending_tokens = False

    def __init__(self, library: Library, dtype: torch.dtype, threads: int) -> None:
        thread_count = "1 thread" if threads == 1 else f"{threads} threads"
        self.description = f"C++ back end ({library.instruction_set}, {thread_count})"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.float_weight_bytes = float_weight_bytes(dtype, library)
        self.sample: SampleKernel = partial(sampler.sample, library, threads)
        self._library = library
        self._threads = threads
        self._arena = Arena()
        self._pack = partial(pack, dtype=dtype, arena=self._arena, library=library)
        self.cache_dtype = _cache_dtype(dtype, library)

    def load_matrix(self, projection: Projection, gate: Projection | None = None) -> PackedMatrix:
        return self._pack(projection, gate)

    def load_experts(self, router: Projection, experts: Iterable[ExpertWeights]) -> PackedExperts:
        return PackedExperts(router, experts, self._pack)

    def load_adapter(self, lora_slots: Sequence[LoraWeights | None]) -> PackedAdapter:
        return PackedAdapter(lora_slots, self.dtype, self._library)

    def page_bytes(self, head_shape: HeadShape) -> int:
        return _page_elements(head_shape) * self.cache_dtype.itemsize

    def new_cache(self, caches: Sequence[AnyCacheSpec], pages: int) -> Sequence[LayerCache]:
        layout = CacheLayout(caches)
        # Pages outermost, so that only the pages in use become resident.
        shape = (pages * layout.groups, layout.page_sections, layout.section_size(_page_elements))
        memory = self._arena.zeros(shape, self.cache_dtype)
        places = layout.places(_page_elements)
        kv_layers = [LayerCache(memory[:, section, offset:], group, layout.groups) for group, section, offset in places]
        return with_states(caches, kv_layers, memory)

    def compile(self, forward: Callable[[Operations], Buffer], limits: StepLimits) -> Step:
        recorder = Recorder(limits.tokens, limits.sampled)
        logits = forward(recorder)
        return Replay(recorder, logits, self._library, self._threads)


class Replay:
    """Runs a recording on each new batch: in one native call, unless it has torch calls such as all-reduces."""

    def __init__(self, recorder: Recorder, logits: Buffer, library: Library, threads: int) -> None:
        self._recorder = recorder  # owns all that the instructions point at
        self._segments: list[TorchCall | ctypes.Array[abi.Instruction]] = []
        for calls_torch, group in groupby(recorder.instructions, key=lambda item: isinstance(item, TorchCall)):
            items: list[Any] = list(group)
            self._segments += items if calls_torch else [_native_program(items)]
        self._logits = logits.tensor
        self._run_step = library.run_step
        self._threads = threads

    def __call__(self, batch: Batch) -> torch.Tensor:
        adapter_runs = (abi.AdapterRun * len(batch.adapter_runs))()
        for index, (adapter, rows, sampled) in enumerate(batch.adapter_runs):
            adapter_runs[index] = abi.AdapterRun(adapter.address, rows.start, rows.stop, sampled.start, sampled.stop)
        given_rows = _given_addresses(batch) if batch.given else None
        native_batch = abi.Batch(
            tokens=len(batch.token_ids),
            sequences=len(batch.page_table),
            sampled=len(batch.sampled_rows),
            page_table_width=batch.page_table.shape[1],
            adapter_runs=len(adapter_runs),
            token_ids=batch.token_ids.ctypes.data,
            positions=batch.positions.ctypes.data,
            first_rows=batch.first_rows.ctypes.data,
            page_table=batch.page_table.ctypes.data,
            sampled_rows=batch.sampled_rows.ctypes.data,
            long_context=batch.long_context.ctypes.data,
            runs=ctypes.addressof(adapter_runs),
            state_pages=batch.state_pages.ctypes.data,
            loaded_states=batch.loaded_states.ctypes.data,
            saved_states=batch.saved_states.ctypes.data,
            rope_offsets=batch.rope_offsets.ctypes.data,
            given_rows=None if given_rows is None else given_rows.ctypes.data,
            last_seen=batch.last_seen.ctypes.data,
            token_types=batch.token_types.ctypes.data,
            position_ids=batch.position_ids.ctypes.data,
        )
        for segment in self._segments:
            if isinstance(segment, TorchCall):
                segment.run(batch)
            else:
                self._run_step(segment, len(segment), native_batch, self._threads)
        return self._logits[: len(batch.sampled_rows)]


def _given_addresses(batch: Batch) -> NDArray[np.int64]:
    """Return the address of each token's given row, or 0, so that the kernels read the rows where they are."""
    addresses = np.zeros(len(batch.token_ids), np.int64)
    for first, values in batch.given:
        if values.dtype != torch.float32 or values.stride(1) != 1 or not values.is_cpu:
            raise ValueError("Given rows should be fp32 on the CPU, with each row in one piece")
        row_bytes = values.stride(0) * values.itemsize
        addresses[first : first + len(values)] = values.data_ptr() + row_bytes * np.arange(len(values))
    return addresses


def _native_program(operations: Sequence[ctypes.Structure]) -> ctypes.Array[abi.Instruction]:
    instructions = [abi.Instruction(abi.KINDS.index(type(op)), ctypes.addressof(op)) for op in operations]
    return (abi.Instruction * len(instructions))(*instructions)


def _cache_dtype(dtype: torch.dtype, library: Library) -> torch.dtype:
    """Return the type of the KV cache. Where it is fp16, x86 holds scaled integers of the same size and range.

    Keys and values need precision more than range, so they are bf16 only where nothing else is multiplied as fast.
    """
    if dtype == torch.bfloat16 and library.instruction_set == "NEON-BF16":
        return dtype
    return torch.float32 if dtype == torch.float32 else torch.float16


def _page_elements(head_shape: HeadShape) -> int:
    """Count the elements in one layer's page: keys, values and two scales, as csrc/attention/block.h lays them out."""
    padded_dim = round_up(head_shape.head_dim, abi.PANEL_WIDTH)
    return head_shape.kv_heads * (round_up(head_shape.head_dim, 4) + padded_dim + 2) * PAGE_TOKENS
