"""What the kernels run on: a GPU, or Triton's interpreter standing in for one."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

AMPERE = (8, 0)


@dataclass(frozen=True)
class GpuInfo:
    """The properties of a GPU that decide which kernels and tile sizes suit it."""

    name: str
    device: torch.device
    capability: tuple[int, int]
    multiprocessors: int
    has_bf16: bool

    @property
    def architecture(self) -> str:
        """NVIDIA's name for it, such as sm_90."""
        return "sm_{}{}".format(*self.capability) if self.device.type == "cuda" else "interpreter"


# It has no bf16, because the interpreter's tl.dot returns garbage for that type, with no error.
INTERPRETER = GpuInfo("Triton's interpreter", torch.device("cpu"), AMPERE, multiprocessors=1, has_bf16=False)


def interpreter_is_on() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def find_gpu(index: int) -> GpuInfo | None:
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        return None
    found = torch.cuda.get_device_properties(index)
    capability = (found.major, found.minor)
    return GpuInfo(
        found.name, torch.device("cuda", index), capability, found.multi_processor_count, capability >= AMPERE
    )
