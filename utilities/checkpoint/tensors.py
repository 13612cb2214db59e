"""A checkpoint's tensors as our decoder reads them, whether or not they are quantized."""

from __future__ import annotations

from collections.abc import Set
from functools import cached_property

import torch
from torch import Tensor

from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, UnsupportedError
from utilities.quantization.converter import Converter
from utilities.quantization.formats import Weight, WeightFormat
from utilities.quantization.portion import WHOLE, Portion

Shape = tuple[int, ...]
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Tensors:
    """Reads a checkpoint in floating point. A subclass joins each quantized matrix's parts under its usual name."""

    method = ""  # what logs and reports call the quantization
    keeps_fp8 = False  # whether the back end can hold FP8. If not, that is read in fp32, to be rounded to int8

    def __init__(self, checkpoint: Checkpoint, converter: Converter) -> None:
        self.checkpoint = checkpoint
        self.converter = converter

    @cached_property
    def names(self) -> Set[str]:
        """The tensors' names, as they were before any quantization."""
        return self.checkpoint.tensor_names

    def format_of(self, name: str, shape: Shape, is_table: bool) -> WeightFormat | None:
        """Return the format that a matrix will be held in, or None for floating point.

        `is_table` is for the embeddings and the head. Before the weights are downloaded, it is all there is to go by.
        """
        return None

    def needs_rounding(self, name: str, shape: Shape) -> bool:
        """Whether a quantized matrix is stored in a way that its format is not likely to hold exactly."""
        return False

    def read(self, name: str, shape: Shape) -> Weight:
        """Read a tensor that should have this shape. It is in floating point if no format can hold it exactly."""
        weight = self.read_quantized(name, shape, WHOLE)
        return self.checkpoint.read(name) if weight is None else weight

    def read_quantized(self, name: str, shape: Shape, portion: Portion) -> Weight | None:
        """Read a portion of a quantized matrix, and convert no more of it than that. Return None for what it cannot."""
        return None

    def _is_stored(self, name: str, is_table: bool) -> bool:
        """Whether this part of a quantized matrix is in the checkpoint or, without its weights, is likely to be."""
        return name in self.checkpoint.tensor_names if self.checkpoint.tensor_names else not is_table

    def _read_part(self, name: str, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        """Read one part of a quantized matrix, and check it against what the config calls for."""
        tensor = self.checkpoint.read(name)
        if list(tensor.squeeze().shape) != [size for size in shape if size != 1]:
            raise LoadError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        if tensor.dtype not in dtypes:
            raise LoadError(f"{name} is {tensor.dtype}, but config.json calls for {dtypes[0]}")
        return tensor.reshape(shape)

    def _group_of_input(self, name: str, inputs: int, group_size: int) -> Tensor:
        """Return the group that each input is in: as the tensor `name` says, or without one, in order."""
        if name not in self.checkpoint.tensor_names:
            return torch.arange(inputs) // group_size
        groups = self._read_part(name, (inputs,), (torch.int32, torch.int64)).long()
        last = (inputs - 1) // group_size
        if groups.min() < 0 or groups.max() > last:
            raise LoadError(f"{name} is damaged: its groups should be 0 to {last}")
        return groups


def unsupported_setting(key: str, value: object) -> UnsupportedError:
    """Build the error for a quantization setting that our kernels lack. Raising it hands the model to transformers."""
    return UnsupportedError(f"its quantization_config sets {key} to {value!r}, which our kernels do not implement")
