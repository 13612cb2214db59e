"""A tensor that stands for a weight which our kernels hold, so that a model's own code runs on them unchanged.

It answers the few torch functions with which models multiply by a weight, or look up its rows. Any other use unpacks it
into an ordinary tensor for good. So code that reads or changes a weight in a way of its own is slower, and never wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from utilities.kernels.eager import MatrixBackend
from utilities.kernels.interface import Matrix

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


@dataclass(eq=False)
class HeldMatrices:
    """One matrix in a back end's memory, or one for each expert."""

    backend: MatrixBackend
    matrices: Sequence[Matrix]
    outputs: int
    inputs: int
    on_unpack: Callable[[], None]
    unpacked: Tensor | None = None  # [matrices, outputs, inputs]. It may have been changed, so only it counts

    @torch.inference_mode(False)
    def unpack(self) -> Tensor:
        if self.unpacked is None:
            self.on_unpack()
            rows = torch.arange(self.outputs, device=self.backend.device)
            self.unpacked = torch.stack([self.backend.look_up(rows, matrix) for matrix in self.matrices])
        return self.unpacked


class KernelWeight(Tensor):
    """A view of `HeldMatrices`: of the one at `number`, or without a number of their whole stack."""

    held: HeldMatrices
    number: int | None
    by_input: bool  # its last two dimensions are [inputs, outputs]

    def __new__(cls, held: HeldMatrices, number: int | None, by_input: bool) -> KernelWeight:
        stack = [len(held.matrices)] if number is None else []
        shape = [*stack, held.inputs, held.outputs] if by_input else [*stack, held.outputs, held.inputs]
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=held.backend.compute_dtype, device=held.backend.device)
        self.held, self.number, self.by_input = held, number, by_input
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        shortcut = SHORTCUTS.get(getattr(func, "__name__", ""))
        if shortcut and (result := shortcut(*args, **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():  # only what needs the values goes on to __torch_dispatch__
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            with torch.inference_mode(args[0].is_inference()):  # a view must be of its base's kind
                return cls(args[0].held, args[0].number, args[0].by_input)
        args, kwargs = tree_map_only(cls, cls._unpack, (args, kwargs or {}))
        return func(*args, **kwargs)

    @property
    def T(self) -> Tensor:  # type: ignore[override]  # noqa: N802
        return self.transpose(0, -1)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._unpack().copy_(values)

    def _unpack(self) -> Tensor:
        tensor = self.held.unpack() if self.number is None else self.held.unpack()[self.number]
        return tensor.mT if self.by_input else tensor


# Each shortcut takes the arguments of a torch function, and returns None for a call that it does not cover.


def _is_packed(weight: Any, by_input: bool, is_stack: bool = False) -> bool:
    is_held = type(weight) is KernelWeight and weight.held.unpacked is None
    return is_held and weight.by_input == by_input and (weight.number is None) == is_stack


def _fits(x: Any, size: int, held: HeldMatrices) -> bool:
    """Whether the kernels can read this tensor as rows of `size`."""
    is_plain = type(x) in PLAIN_TENSORS and x.dtype is held.backend.compute_dtype
    return is_plain and x.shape[-1:] == (size,) and x.device == held.backend.device


def _multiply(x: Tensor, held: HeldMatrices, number: int, bias: Tensor | None = None) -> Tensor | None:
    if not (_fits(x, held.inputs, held) and (bias is None or (bias.ndim == 1 and _fits(bias, held.outputs, held)))):
        return None
    if not x.numel():
        return x.new_empty(*x.shape[:-1], held.outputs)
    return held.backend.multiply(x, held.matrices[number], bias)


def linear_on_kernels(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    return _multiply(input, weight.held, weight.number, bias) if _is_packed(weight, by_input=False) else None


def _matmul(input: Tensor, other: Any, bias: Tensor | None = None, **options: Any) -> Tensor | None:
    if options:
        return None
    if _is_packed(other, by_input=True):
        return _multiply(input, other.held, other.number, bias)
    if _is_packed(other, by_input=True, is_stack=True) and input.shape[:-2] == (len(other.held.matrices),):
        ends = input.shape[1] * torch.arange(1, len(input) + 1)
        products = _grouped_mm(input.flatten(0, 1), other, ends)
        return None if products is None else products.view(*input.shape[:2], other.held.outputs)
    return None


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **options: Any) -> Tensor | None:
    return _matmul(mat1, mat2, input, **options)


def _grouped_mm(input: Tensor, mat2: Any, offs: Tensor | None = None, **options: Any) -> Tensor | None:
    """Multiply rows that are sorted by expert. `offs` has the end of each expert's rows."""
    if offs is None or any(value is not None for value in options.values()):
        return None
    if not (_is_packed(mat2, by_input=True, is_stack=True) and _fits(input, mat2.held.inputs, mat2.held)):
        return None
    counts = {number: end - start for number, (start, end) in enumerate(pairwise([0, *offs.tolist()])) if start < end}
    if not counts:
        return input.new_empty(0, mat2.held.outputs)
    groups = zip(counts, input.split_with_sizes(list(counts.values())), strict=True)
    return torch.cat([mat2.held.backend.multiply(rows, mat2.held.matrices[number]) for number, rows in groups])


def _embedding(input: Tensor, weight: Any, *others: Any, max_norm: float | None = None, **_: Any) -> Tensor | None:
    if others or max_norm is not None or not (_is_packed(weight, by_input=False) and input.numel()):
        return None
    rows: Tensor = weight.held.backend.look_up(input, weight.held.matrices[weight.number])
    return rows


def _transpose(input: KernelWeight, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    swaps_last_two = {dim0 % input.ndim, dim1 % input.ndim} == {input.ndim - 2, input.ndim - 1}
    return KernelWeight(input.held, input.number, not input.by_input) if swaps_last_two else None


def _select(input: Any, index: Any) -> Tensor | None:
    """Take one expert's matrix from a stack."""
    is_number = type(index) is int or (type(index) is Tensor and index.shape == () and index.dtype == torch.long)
    if not (is_number and input.number is None):
        return None
    return KernelWeight(input.held, range(len(input.held.matrices))[index], input.by_input)


SHORTCUTS: dict[str, Callable[..., Tensor | None]] = {
    "linear": linear_on_kernels,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "bmm": _matmul,
    "addmm": _addmm,
    "grouped_mm": _grouped_mm,
    "_grouped_mm": _grouped_mm,
    "grouped_mm_fallback": _grouped_mm,  # what transformers calls where torch has none
    "embedding": _embedding,
    "t": _transpose,
    "transpose": _transpose,
    "__getitem__": _select,
}
