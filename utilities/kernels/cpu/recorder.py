"""Record the decoder's operations as instructions for the C++ kernels, instead of running them."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from utilities.kernels.batch import Batch
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.memory import Arena, round_up
from utilities.kernels.cpu.packing import PackedExperts, PackedMatrix
from utilities.kernels.interface import (
    MAX_SLOT_RANK,
    UNIT_LENGTH_EPS,
    UNLIMITED_WINDOW,
    UP_SLOT,
    Activation,
    Attention,
    Convolution,
    LayerCache,
    Norm,
    Rope,
    Routing,
    Scan,
)

ROW_SKEW = 16  # keeps a row stride off powers of two, where every row would fall in the same cache sets


@dataclass(frozen=True, eq=False)
class Buffer:
    """The memory that holds some activations on every replay."""

    tensor: Tensor  # fp32 [max rows, width]
    only_sampled: bool
    view_of: Buffer | None = None  # keeps that buffer from being reused


@dataclass(frozen=True)
class TorchCall:
    """A point where the native program stops, so that torch code can replace some rows."""

    function: Callable[[Tensor], Tensor]
    tensor: Tensor
    only_sampled: bool

    def run(self, batch: Batch) -> None:
        rows = self.tensor[: len(batch.sampled_rows if self.only_sampled else batch.token_ids)]
        if len(rows):
            rows.copy_(self.function(rows))


class Recorder:
    """Implements `Operations` by appending one instruction for each call."""

    def __init__(self, max_tokens: int, max_sampled: int) -> None:
        self.instructions: list[ctypes.Structure | TorchCall] = []
        self._max_tokens = max_tokens
        self._max_sampled = max_sampled
        self._arena = Arena()
        self._spare: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        self._pointed_at: list[Tensor | PackedMatrix | PackedExperts] = []

    def embed(
        self,
        tokens: PackedMatrix,
        positions: PackedMatrix | None,
        scale: float = 1.0,
        types: PackedMatrix | None = None,
    ) -> Buffer:
        out = self._new_buffer(tokens.inputs, only_sampled=False)
        tables = (self._matrix(table) if table else abi.Matrix() for table in (tokens, positions, types))
        self.instructions.append(abi.Embed(*tables, self._rows(out), scale))
        return out

    def given(self, columns: range, otherwise: Buffer | None = None) -> Buffer:
        out = self._new_buffer(len(columns), only_sampled=False)
        self.instructions.append(abi.Given(self._rows(otherwise), self._rows(out), columns.start))
        return out

    def norm(self, x: Buffer, norm: Norm, residual: Buffer | None = None) -> Buffer:
        out = self._new_buffer(x.tensor.shape[1], x.only_sampled)
        self.instructions.append(
            abi.Norm(
                input=self._rows(x),
                out=self._rows(out),
                residual=self._rows(residual),
                weight=self._address(norm.weight),
                bias=self._address(norm.bias),
                size=norm.run_size,
                groups=norm.groups,
                subtract_mean=norm.subtract_mean,
                eps=norm.eps,
            )
        )
        return out

    def linear(
        self,
        x: Buffer,
        matrix: PackedMatrix,
        *,
        lora_slot: int | None = None,
        scale: float = 1.0,
        clip: float = math.inf,
        soft_cap: float | None = None,
        activation: Activation = "none",
        residual: Buffer | None = None,
    ) -> Buffer:
        out = self._new_buffer(matrix.outputs, x.only_sampled)
        reduced = None if lora_slot is None else self._new_buffer(MAX_SLOT_RANK, x.only_sampled)
        rounded = self._new_buffer(matrix.rounded_width, x.only_sampled) if matrix.rounded_width else None
        self.instructions.append(
            abi.Linear(
                input=self._rows(x),
                out=self._rows(out),
                residual=self._rows(residual),
                reduced=self._rows(reduced),
                rounded=self._rows(rounded),
                matrix=self._matrix(matrix),
                lora_slot=lora_slot or 0,
                activation=abi.ACTIVATIONS.index(activation),
                scale=scale,
                clip=clip,
                soft_cap=soft_cap or 0,
            )
        )
        return out

    def experts(
        self,
        x: Buffer,
        matrices: PackedExperts,
        routing: Routing,
        *,
        activation: Activation,
        router_input: Buffer | None = None,
        lora_slot: int | None = None,
        scale: float = 1.0,
        residual: Buffer | None = None,
    ) -> Buffer:
        up, down = matrices.up[0], matrices.down[0]
        rounded_width = max(matrix.rounded_width for matrix in (*matrices.up, *matrices.down))
        per_choice = partial(self._new_buffer, only_sampled=x.only_sampled, rows_per_token=routing.top_k)
        out = self._new_buffer(down.outputs, x.only_sampled)
        buffers = {
            "input": x,
            "out": out,
            "residual": residual,
            "router_logits": self.linear(router_input or x, matrices.router, lora_slot=lora_slot),
            "choices": self._new_buffer(2 * routing.top_k, x.only_sampled),
            "sorted": per_choice(up.inputs),
            "hidden": per_choice(up.outputs),
            "rounded": per_choice(rounded_width) if rounded_width else None,
            "reduced": None if lora_slot is None else per_choice(MAX_SLOT_RANK),
        }
        self._pointed_at.append(matrices)
        self.instructions.append(
            abi.Experts(
                **{field: self._rows(buffer) for field, buffer in buffers.items()},
                up=ctypes.addressof(matrices.up_table),
                down=ctypes.addressof(matrices.down_table),
                choice_bias=self._address(routing.choice_bias),
                expert_scales=self._address(routing.expert_scales),
                lora_slot=(lora_slot or 0) + UP_SLOT,
                top_k=routing.top_k,
                renormalize=routing.renormalize,
                sigmoid=routing.sigmoid,
                groups=routing.groups,
                top_groups=routing.top_groups,
                activation=abi.ACTIVATIONS.index(activation),
                scale=scale * routing.scale,
                eps=routing.eps,
            )
        )
        return out

    def multiply(
        self,
        x: Buffer,
        gate: Buffer | None = None,
        activation: Activation = "none",
        *,
        scale: float = 1.0,
        residual: Buffer | None = None,
    ) -> Buffer:
        out = self._new_buffer(x.tensor.shape[1], x.only_sampled)
        rows = map(self._rows, (x, gate, out, residual))
        self.instructions.append(abi.Multiply(*rows, abi.ACTIVATIONS.index(activation), scale))
        return out

    def split(self, x: Buffer, widths: Sequence[int]) -> Sequence[Buffer]:
        return [Buffer(part, x.only_sampled, view_of=x) for part in x.tensor.split_with_sizes(widths, dim=1)]

    def concatenate(self, parts: Sequence[Buffer]) -> Buffer:
        """Copy by multiplying by 1. That writes whole vectors, so the parts go from left to right."""
        widths = [part.tensor.shape[1] for part in parts]
        out = self._new_buffer(sum(widths), parts[0].only_sampled)
        for part, place in zip(parts, self.split(out, widths), strict=True):
            rows = map(self._rows, (part, None, place, None))
            self.instructions.append(abi.Multiply(*rows, abi.ACTIVATIONS.index("none"), 1.0))
        return out

    def rotation(self, rope: Rope) -> Buffer:
        out = self._new_buffer(2 * len(rope.frequencies), only_sampled=False)
        tables = map(self._address, (rope.frequencies, rope.long_frequencies, rope.axes))
        self.instructions.append(abi.Rotation(self._rows(out), *tables, rope.scale))
        return out

    def attend(
        self,
        queries: Buffer,
        keys: Buffer | None,
        values: Buffer | None,
        rotation: Buffer | None,
        cache: LayerCache,
        attention: Attention,
    ) -> Buffer:
        out = self._new_buffer(queries.tensor.shape[1], queries.only_sampled)
        tuning_period, tuning_strength, tuning_offset = attention.temperature_tuning or (0, 0, 0)
        bias = None if attention.relative_bias is None else Buffer(attention.relative_bias, only_sampled=False)
        self.instructions.append(
            abi.Attention(
                *map(self._rows, (queries, keys, values, rotation, out, bias)),
                cache=self._address(cache.tensor),
                slopes=self._address(attention.slopes),
                sinks=self._address(attention.sinks),
                page_stride=cache.tensor.stride(0),
                group=cache.group,
                groups=cache.groups,
                element=abi.element_number(cache.tensor.dtype),
                heads=attention.heads,
                kv_heads=attention.kv_heads,
                head_dim=attention.head_dim,
                window=attention.window or UNLIMITED_WINDOW,
                lookahead=attention.lookahead,
                scale=attention.scale,
                soft_cap=attention.soft_cap or 0,
                tuning_period=tuning_period,
                tuning_strength=tuning_strength,
                tuning_offset=tuning_offset,
            )
        )
        return out

    def convolve(self, x: Buffer, convolution: Convolution, cache: LayerCache) -> Buffer:
        channels, _, taps = convolution.weight.shape
        out = self._new_buffer(channels, only_sampled=False)
        weights = self._arena.zeros((taps + 1, round_up(channels, abi.PANEL_WIDTH)), torch.float32)[:, :channels]
        weights[:taps] = convolution.weight[:, 0].T
        if convolution.bias is not None:
            weights[taps] = convolution.bias
        rows = map(self._rows, (x, out, Buffer(weights, only_sampled=False)))
        activation = abi.ACTIVATIONS.index(convolution.activation)
        self.instructions.append(abi.Convolve(*rows, self._state(cache), taps, activation))
        return out

    def scan(
        self,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        steps: Buffer,
        strengths: Buffer | None,
        scan: Scan,
        cache: LayerCache,
    ) -> Buffer:
        out = self._new_buffer(values.tensor.shape[1], only_sampled=False)
        self.instructions.append(
            abi.Scan(
                *map(self._rows, (queries, keys, values, steps, strengths, out)),
                *map(self._address, (scan.log_rates, scan.step_bias, scan.skip)),
                state=self._state(cache),
                heads=scan.heads,
                key_heads=scan.key_heads,
                key_dim=scan.key_dim,
                value_dim=scan.value_dim,
                eps=UNIT_LENGTH_EPS,
            )
        )
        return out

    def keep_sampled(self, x: Buffer) -> Buffer:
        out = self._new_buffer(x.tensor.shape[1], only_sampled=True)
        self.instructions.append(abi.KeepSampled(self._rows(x), self._rows(out)))
        return out

    def call_torch(self, function: Callable[[Tensor], Tensor], x: Buffer) -> Buffer:
        self.instructions.append(TorchCall(function, x.tensor, x.only_sampled))
        return x

    def _new_buffer(self, width: int, only_sampled: bool, rows_per_token: int = 1) -> Buffer:
        """Return a buffer for an operation's result.

        Once the decoder drops a buffer, no later instruction can read it, so its memory goes to a later one.
        """
        rows = rows_per_token * (self._max_sampled if only_sampled else self._max_tokens)
        shape = (rows, round_up(width, abi.PANEL_WIDTH) + ROW_SKEW)
        spare = self._spare[shape]
        storage = spare.pop() if spare else self._arena.zeros(shape, torch.float32)
        buffer = Buffer(storage[:, :width], only_sampled)
        weakref.finalize(buffer, spare.append, storage)
        return buffer

    def _rows(self, buffer: Buffer | None) -> abi.Rows:
        if buffer is None:
            return abi.Rows()
        tensor = buffer.tensor
        return abi.Rows(self._address(tensor), tensor.shape[1], tensor.stride(0), buffer.only_sampled)

    def _state(self, cache: LayerCache) -> abi.State:
        return abi.State(self._address(cache.tensor), cache.tensor.stride(0), cache.offset)

    def _matrix(self, matrix: PackedMatrix) -> abi.Matrix:
        self._pointed_at.append(matrix)
        return matrix.native

    def _address(self, tensor: Tensor | None) -> int | None:
        """Return the tensor's address, and keep the tensor alive for as long as the recording."""
        if tensor is None:
            return None
        self._pointed_at.append(tensor)
        return tensor.data_ptr()
