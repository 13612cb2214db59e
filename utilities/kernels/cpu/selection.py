"""Choose a build of the C++ kernels: the fastest that this processor has, that loads, and that multiplies rightly."""

from __future__ import annotations

import logging
from functools import cache

import torch

from utilities.errors import UnavailableError
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.cpu.backend import CpuBackend
from utilities.kernels.cpu.build import REQUIRED_PROCESSOR
from utilities.kernels.cpu.library import Library, load_library, usable_instruction_sets
from utilities.quantization.formats import INT8, Projection, Weight
from utilities.quantization.grouping import format_for
from utilities.quantization.rounding import quantize

logger = logging.getLogger(__name__)

OUTPUTS, INPUTS = 100, 96
ROW_COUNTS = (1, 5, 37)  # a lone row, less than a tile, and several tiles
ALLOWED_ERROR = 0.03  # relative. Rounding the inputs to int8 leaves about a fifth of that


def select_library() -> Library:
    """Return the best build, or raise `UnavailableError` with the reason that there is none."""
    choice = _choose_library()
    if isinstance(choice, str):
        raise UnavailableError(choice)
    return choice


@cache
def _choose_library() -> Library | str:
    """Return the best build or that reason, and warn about each faster one that failed, as with an old compiler.

    It runs once in a process. A load asks several times, and a build that fails would be compiled again for each.
    """
    failures: dict[str, str] = {}
    reason = f"the C++ kernels need {REQUIRED_PROCESSOR}. Use one, or a GPU"
    for instruction_set in reversed(usable_instruction_sets()):
        try:
            library = load_library(instruction_set)
            check_products(library)
        except UnavailableError as error:
            reason = failures[instruction_set] = str(error)
            continue
        for faster, failure in failures.items():
            message = "Using the kernels for %s, which are slower than those for %s: %s"
            logger.warning(message, instruction_set, faster, failure)
        return library
    return reason


def check_products(library: Library) -> None:
    """Raise `UnavailableError` unless the matrix kernels agree with torch. Builds differ most in those."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(max(ROW_COUNTS), INPUTS, generator=generator).bfloat16()
    weights = torch.randn(OUTPUTS, INPUTS, generator=generator).bfloat16()
    _check_matrix(library, rows, weights, expected=rows.float() @ weights.float().T)
    for weight_format in (INT8, format_for(4, 32)):
        rounded = quantize(weights, weight_format, torch.device("cpu"))
        _check_matrix(library, rows, rounded, expected=rows.float() @ rounded.dequantize().T)


def _check_matrix(library: Library, rows: torch.Tensor, weights: Weight, expected: torch.Tensor) -> None:
    backend = CpuBackend(library, rows.dtype, threads=1)
    table, matrix = backend.load_matrix(Projection(rows)), backend.load_matrix(Projection(weights))
    limits = StepLimits(tokens=len(rows), sequences=len(rows), pages=2)
    step = backend.compile(lambda ops: ops.keep_sampled(ops.linear(ops.embed(table, None), matrix)), limits)
    for count in ROW_COUNTS:
        actual = step(Batch.of([BatchEntry(list(range(count)), 0, [0, 1], sampled=count)]))
        error = float((actual - expected[:count]).norm() / expected[:count].norm())
        if not error <= ALLOWED_ERROR:  # so that NaN fails too
            raise UnavailableError(
                f"the C++ kernels failed the self-check against torch, with a relative error of {error:.2g}. "
                "Reinstall them with another version of g++"
            )
