"""Put the matrices of a torch module on our kernels: those of its linear layers, its tables and its experts."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from utilities.fallback.kernel_weight import HeldMatrices, KernelWeight
from utilities.kernels.eager import MatrixBackend
from utilities.model.modules import Role
from utilities.model.recipes import RECIPES
from utilities.quantization.converter import IN_TORCH, Converter
from utilities.quantization.formats import Weight

logger = logging.getLogger(__name__)

MIN_SIDE = 64  # a narrower matrix computes such things as gates and step sizes, where an error costs much
FP16 = torch.finfo(torch.float16)
EXPERT_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight")
# A parameter's role, by the first of these that its path has. A wrong guess costs only some precision or some memory.
ROLES = {
    Role.TABLE: re.compile(r"\b(lm_head|embed_out)\."),
    Role.VALUES: re.compile(r"\.(v|v_proj|value|kv_b_proj)\."),
    Role.MLP_DOWN: re.compile(r"\b(down_proj|fc2|fc_out|w2|wo|dense_4h_to_h|output_linear|mlp\.c_proj)\b"),
    Role.EXPERT_UP: re.compile(r"\b(experts|gate_up_proj$|up_proj$|input_linear)\b"),
}
ROUTER_OR_STEP_SIZE = re.compile(r"router|\.(gate|gate\.wg|dt_proj)\.weight")  # these stay in torch, however wide
FINAL_NORM = re.compile(r"\D*\.(norm|norm_f|ln_f|final_(layer_?)?norm)\.weight")  # a layer's path has a number
POSITION_TABLE = re.compile(r"pos|wpe|bias")  # models interpolate, slice or compute these


@dataclass(frozen=True)
class Kernels:
    """Where matrices go, and how they are rounded on the way."""

    backend: MatrixBackend
    quantize: str | None = None  # one of `RECIPES`
    converter: Converter = IN_TORCH


def move_to_kernels(model: nn.Module, kernels: Kernels) -> None:
    """Replace each large matrix of the model with a `KernelWeight`, one at a time, and move the rest to its device.

    The model then takes its inputs in the back end's `compute_dtype`, and computes no gradients. A tensor of a wider
    type stays as it is. Threads may call the model beside each other, and beside a decoder's step.
    """
    MatrixMover(kernels).move_all(model)


class MatrixMover:
    """Moves the matrices of one model."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._has_reported_unpacking = False

    def move_all(self, model: Any) -> None:
        places: dict[int, list[tuple[str, nn.Module, str]]] = {}  # of each parameter. A tied one has several
        for path, parameter in model.named_parameters(remove_duplicate=False):
            prefix, _, name = path.rpartition(".")
            places.setdefault(id(parameter), []).append((path, model.get_submodule(prefix), name))
        has_experts = any("expert" in f"{path}{type(module)}".lower() for path, module in model.named_modules())
        importances = _head_importance(model)
        for key, ((path, module, name), *others) in places.items():
            weight = self.move(path, module, name, getattr(module, name), has_experts, importances.get(key))
            if weight is not None:
                for _, holder, attribute in [(path, module, name), *others]:
                    setattr(holder, attribute, weight)

        backend = self._kernels.backend
        for tensor in [*model.parameters(), *model.buffers()]:
            if not isinstance(tensor, KernelWeight):
                is_converted = tensor.is_floating_point() and tensor.itemsize <= backend.compute_dtype.itemsize
                tensor.data = tensor.data.to(backend.device, backend.compute_dtype if is_converted else tensor.dtype)
        if getattr(getattr(model, "config", None), "_experts_implementation", None) == "auto":
            model.set_experts_implementation("grouped_mm")  # its other choice on a GPU copies each chosen expert

    def move(
        self,
        path: str,
        module: nn.Module,
        name: str,
        parameter: Tensor,
        has_experts: bool,
        importance: Tensor | None = None,
    ) -> Any:
        """Return the parameter that takes the place of this one, or None if it stays in torch."""
        is_table = isinstance(module, nn.Embedding)
        if not is_matrix(module, name, parameter) or (POSITION_TABLE if is_table else ROUTER_OR_STEP_SIZE).search(path):
            return None
        role = Role.TABLE if is_table else next((role for role in ROLES if ROLES[role].search(path)), None)
        backend, converter = self._kernels.backend, self._kernels.converter
        if parameter.itemsize > backend.compute_dtype.itemsize:  # as T5 keeps the layers that would overflow fp16
            return None
        by_input = _is_stored_by_input(module, name)
        stack = parameter.detach() if parameter.ndim == 3 else parameter.detach()[None]
        passes_through_fp16 = self._kernels.quantize or backend.dtype == torch.float16
        if passes_through_fp16 and not FP16.smallest_normal <= converter.row_peaks(stack).max() <= FP16.max:
            return None
        stack = stack.mT if by_input else stack
        matrices = [backend.load(self._round(matrix, role, has_experts, importance)) for matrix in stack]
        held = HeldMatrices(backend, matrices, stack.shape[1], stack.shape[2], partial(self._report_unpacking, path))
        weight = nn.Parameter(KernelWeight(held, None if parameter.ndim == 3 else 0, by_input), requires_grad=False)
        vars(weight).update(vars(parameter))  # such as transformers' mark on those that it must not initialise
        return weight

    def _round(self, matrix: Tensor, role: Role | None, has_experts: bool, importance: Tensor | None) -> Weight:
        if self._kernels.quantize is None:
            return matrix
        weight_format = RECIPES[self._kernels.quantize](role, matrix.shape[1], has_experts)
        return self._kernels.converter.quantize(matrix, weight_format, self._kernels.backend.device, importance)

    def _report_unpacking(self, path: str) -> None:
        if not self._has_reported_unpacking:
            message = "The model's code reads weights such as %s by itself, so those are unpacked, and run in torch."
            logger.warning(message, path)
            self._has_reported_unpacking = True


def is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether this parameter is a matrix, or a stack of experts' matrices, that is worth putting on our kernels."""
    if type(parameter) is not nn.Parameter or not parameter.is_floating_point():
        return False
    if parameter.ndim == 3:
        is_known = "Expert" in type(module).__name__ and name in EXPERT_STACKS
    else:
        is_known = name == "weight" and (isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module))
    return is_known and min(parameter.shape[-2:]) >= MIN_SIDE


def _head_importance(model: Any) -> dict[int, Tensor]:
    """Return how much an error counts at each input of the model's head, by the id of the head's weight.

    The final norm says which inputs are large. Without it, GPT-2's divergence in int4 is nearly three times as large.
    """
    head = getattr(model, "lm_head", None)
    if not isinstance(head, nn.Linear):
        return {}
    gains = [
        each
        for path, each in model.named_parameters()
        if FINAL_NORM.fullmatch(path) and each.shape == (head.in_features,)
    ]
    # Some norms add 1 to their weight. For the others, this only evens the importance out a little.
    return {id(head.weight): (1 + gains[-1].detach().float().abs()).square()} if gains else {}


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # transformers' linear layer with a transposed weight


def _is_stored_by_input(module: Any, name: str) -> bool:
    if name == "weight":
        return _is_conv1d(module)
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    return hasattr(module, "gate_up_proj") and module.gate_up_proj.shape[2] == 2 * module.down_proj.shape[1]
