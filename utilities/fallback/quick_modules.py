"""Give a model's commonest modules a shorter way to the C++ kernels.

While one stream decodes, each product empties the processor's caches, so every line of Python and every small operation
of torch's costs several times what it usually does. Together they take a third of the step.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from utilities.fallback.kernel_weight import KernelWeight, linear_on_kernels
from utilities.kernels.cpu.eager import EagerCpuBackend
from utilities.kernels.interface import Norm

TRIAL_SCALES = (1e-4, 1e-2, 1.0, 1e4)  # of the rows on which a norm is tried. The smallest show how it uses its epsilon


def shorten_modules(model: Any, backend: EagerCpuBackend) -> None:
    """Replace the `forward` of each plain linear layer, and of each module that proves to be a plain RMSNorm."""
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is nn.Linear and isinstance(module.weight, KernelWeight):
            module.forward = partial(_linear, module._parameters)  # type: ignore[method-assign]
        elif norm := _as_norm(module, backend):
            module.forward = partial(_norm, backend, norm, module.forward)


def _linear(parameters: Mapping[str, Any], input: Tensor) -> Tensor:
    weight, bias = parameters["weight"], parameters["bias"]
    output = linear_on_kernels(input, weight, bias)
    return functional.linear(input, weight, bias) if output is None else output


def _norm(backend: EagerCpuBackend, norm: Norm, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if args and args[0].dtype is torch.float32 and args[0].shape[-1:] == norm.weight.shape:
        return backend.norm(args[0], norm)
    return forward(*args, **kwargs)


@torch.no_grad()
def _as_norm(module: Any, backend: EagerCpuBackend) -> Norm | None:
    """Return our norm that gives this module's results, if there is one. Some models add 1 to the weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (type(module).__name__.endswith("RMSNorm") and isinstance(eps, float)):
        return None
    takes_one_input = len(inspect.signature(module.forward).parameters) == 1
    if not takes_one_input or list(module.state_dict()) != ["weight"] or module.weight.ndim != 1:
        return None
    noise = torch.randn(2, len(TRIAL_SCALES), len(module.weight), generator=torch.Generator().manual_seed(0))
    rows = noise * torch.tensor(TRIAL_SCALES)[:, None]
    try:
        expected = module(rows.clone())
    except Exception:  # one that takes another shape can raise anything
        return None
    for weight in (module.weight.float(), module.weight.float() + 1):
        norm = Norm(weight.contiguous(), None, eps, subtract_mean=False)
        if expected.shape == rows.shape and torch.allclose(backend.norm(rows, norm), expected.float(), atol=0):
            return norm
    return None
