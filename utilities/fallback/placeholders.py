"""Keep `from_pretrained` from copying a whole model, when its matrices are bound for our kernels.

transformers builds a model of placeholders, and gives each tensor the type of its placeholder. A tensor that already
has that type stays mapped from its file, and takes no memory.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from utilities.checkpoint.reader import Checkpoint
from utilities.fallback.dtype import commonest_dtype
from utilities.fallback.matrices import MatrixMover, is_matrix


@contextmanager
def matrices_left_in_files(checkpoint: Checkpoint, mover: MatrixMover) -> Iterator[None]:
    """Give the matrices of any model that this thread builds their type in the files, whatever type the model has.

    transformers 5 does copy experts, to stack them. So each stack is moved to the kernels as soon as it is made.
    """
    thread, dtype = threading.get_ident(), commonest_dtype(checkpoint)
    # Some checkpoints keep a few matrices, such as routers, in a finer type than the rest.
    other_shapes = {each.shape for each in checkpoint.meta_tensors if each.dtype != dtype}

    def replace(module: nn.Module, name: str, parameter: nn.Parameter) -> torch.Tensor | None:
        if threading.get_ident() != thread or not is_matrix(module, name, parameter):
            return None
        if not hasattr(module, name):
            keeps_type = parameter.shape in other_shapes or dtype.itemsize > parameter.itemsize
            return None if keeps_type else nn.Parameter(parameter.detach().to(dtype))
        is_new_stack = name != "weight" and not parameter.is_meta
        return mover.move(f"experts.{name}", module, name, parameter, has_experts=True) if is_new_stack else None

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield
