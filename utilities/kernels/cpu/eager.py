"""The C++ kernels, called from torch code one operation at a time: each is a step of one instruction."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from utilities.kernels.batch import PAGE_TOKENS, Batch, BatchEntry
from utilities.kernels.cpu import abi
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.packing import PackedMatrix
from utilities.kernels.interface import UNLIMITED_WINDOW, Attention, LayerCache, Norm
from utilities.quantization.formats import Projection, Weight
from utilities.quantization.rounding import MAX_INT8_LEVEL


class EagerCpuBackend(CpuBackend):
    """Implements `MatrixBackend`, norms and attention, on torch's own tensors. So calls share no buffer."""

    compute_dtype = torch.float32
    _rounds_twice = False

    def load(self, weight: Weight) -> PackedMatrix:
        return self.load_matrix(Projection(weight))

    @contextmanager
    def with_fine_inputs(self) -> Iterator[None]:
        """Multiply by what rounding to int8 takes from the inputs too, for a check at load. It doubles the work.

        Layer after layer, that rounding grows the least difference between two runs to some percent of the logits.
        """
        self._rounds_twice = True
        try:
            yield
        finally:
            self._rounds_twice = False

    def multiply(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None = None) -> Tensor:
        if self._rounds_twice and (group := matrix.native.format.group_depth):
            coarse = _round_to_int8(x, group)
            return self._multiply(coarse, matrix, bias) + self._multiply(x - coarse, matrix, None)
        return self._multiply(x, matrix, bias)

    def _multiply(self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None) -> Tensor:
        x, padding = x.contiguous(), -matrix.outputs % abi.PANEL_WIDTH
        out = x.new_empty(*x.shape[:-1], matrix.outputs + padding)
        if bias is not None:
            bias = functional.pad(bias, (0, padding)) if padding else bias.contiguous()
        addresses = x.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
        self._library.multiply_rows(matrix.native, *addresses, x.numel() // matrix.inputs, matrix.inputs, self._threads)
        return out[..., :-padding].contiguous() if padding else out

    def look_up(self, outputs: Tensor, matrix: PackedMatrix) -> Tensor:
        if outputs.min() < 0 or outputs.max() >= matrix.outputs:
            raise IndexError(f"An index is out of range for a table of {matrix.outputs} rows")
        indices = outputs.to(torch.int32).contiguous()
        out = torch.empty(*outputs.shape, matrix.inputs, dtype=self.compute_dtype)
        op = abi.Embed(tokens=matrix.native, out=_rows(out, matrix.inputs), scale=1)
        self._run(op, abi.Batch(tokens=indices.numel(), token_ids=indices.data_ptr()))
        return out

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Apply an RMSNorm whose weight is as long as the last dimension."""
        x, size = x.contiguous(), norm.weight.shape[0]
        out = torch.empty_like(x)
        op = abi.Norm(
            _rows(x, size), _rows(out, size), weight=norm.weight.data_ptr(), size=size, groups=1, eps=norm.eps
        )
        self._run(op, abi.Batch(tokens=x.numel() // size))
        return out

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache, attention: Attention, batch: abi.Batch
    ) -> Tensor:
        """Store the keys and values, and attend, with any window, lookahead, soft cap and sinks.

        The tensors are [tokens, heads, head_dim].
        """
        queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
        out = torch.empty_like(queries)
        op = abi.Attention(
            queries=_rows(queries, attention.query_width),
            keys=_rows(keys, attention.kv_width),
            values=_rows(values, attention.kv_width),
            out=_rows(out, attention.query_width),
            cache=cache.tensor.data_ptr(),
            sinks=None if attention.sinks is None else attention.sinks.data_ptr(),
            page_stride=cache.tensor.stride(0),
            groups=1,
            element=abi.element_number(cache.tensor.dtype),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            window=attention.window or UNLIMITED_WINDOW,
            lookahead=attention.lookahead,
            scale=attention.scale,
            soft_cap=attention.soft_cap or 0,
        )
        self._run(op, batch)
        return out

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Attend over one sequence in which every token sees every other, as in a vision tower. It needs no cache."""
        tokens, heads, head_dim = queries.shape
        pages = range(-(-tokens // PAGE_TOKENS))
        attention = Attention(heads, heads, head_dim, scale, lookahead=UNLIMITED_WINDOW)
        # A back end frees no memory while it lives, so the pages come from one of their own.
        (cache,) = CpuBackend(self._library, self.dtype, self._threads).new_cache([attention.cache], len(pages))
        batch = Batch.of([BatchEntry([0] * tokens, 0, pages, sampled=0, spans=[range(tokens)])])
        return self.attend(queries, keys, values, cache, attention, describe_sequences(batch))

    def _run(self, op: ctypes.Structure, batch: abi.Batch) -> None:
        instruction = abi.Instruction(abi.KINDS.index(type(op)), ctypes.addressof(op))
        self._library.run_step(instruction, 1, batch, self._threads)


def describe_sequences(batch: Batch) -> abi.Batch:
    """Return as much of a batch as `attend` needs. It is valid while the batch lives."""
    arrays = {name: getattr(batch, name).ctypes.data for name in ("positions", "last_seen", "first_rows", "page_table")}
    sequences, width = batch.page_table.shape
    return abi.Batch(tokens=len(batch.positions), sequences=sequences, page_table_width=width, **arrays)


def _round_to_int8(x: Tensor, group: int) -> Tensor:
    """Return the nearest inputs that the kernels' own rounding leaves as they are."""
    groups: Tensor = functional.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny) / MAX_INT8_LEVEL
    return ((groups / steps).round() * steps).flatten(-2)[..., : x.shape[-1]]


def _rows(tensor: Tensor, width: int) -> abi.Rows:
    return abi.Rows(tensor.data_ptr(), width, width)
