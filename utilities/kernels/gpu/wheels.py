"""Pick the flash-attn wheels that fit this environment. pip checks only Python and the platform."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

FIRST_WITH_ALIBI = Version("2.4")
# Older wheels give CUDA's minor version too, as in cu122.
BUILD_TAG = re.compile(r"cu(?P<cuda>\d\d)\d?torch(?P<torch>\d+\.\d+)(\.\d+)?(cxx11abi(?P<abi>true|false))?")


@dataclass(frozen=True)
class Build:
    """What a wheel's extension must have been compiled against."""

    cuda: str
    torch: str
    abi: str

    @classmethod
    def of_this_torch(cls) -> Build:
        release = Version(torch.__version__)
        cuda = (torch.version.cuda or "none").partition(".")[0]
        return cls(cuda, f"{release.major}.{release.minor}", str(torch.compiled_with_cxx11_abi()).upper())


@dataclass(frozen=True)
class Survey:
    fitting: list[Path]  # best first
    rejected: list[str]  # each a file name and its reason


def fitting_name() -> str:
    build, python = Build.of_this_torch(), f"cp{sys.version_info.major}{sys.version_info.minor}"
    local = f"cu{build.cuda}torch{build.torch}cxx11abi{build.abi}"
    return f"flash_attn-<version>+{local}-{python}-{python}-linux_{platform.machine()}.whl"


def survey(folders: Sequence[Path]) -> Survey:
    """A wheel whose name does not say how it was built, as after `pip wheel`, comes last. Its import decides."""
    ranked, rejected = [], []
    for wheel in sorted({wheel.resolve() for folder in folders for wheel in folder.glob("flash_attn*.whl")}):
        try:
            ranked.append((_rank(wheel), wheel))
        except ValueError as reason:
            rejected.append(f"{wheel.name} {reason}")
    return Survey([wheel for _, wheel in sorted(ranked, reverse=True)], rejected)


def _rank(wheel: Path) -> tuple[bool, Version]:
    try:
        name, version, _, tags = parse_wheel_filename(wheel.name)
    except InvalidWheelFilename:
        raise ValueError("is not named like a wheel") from None
    if name != "flash-attn" or version < FIRST_WITH_ALIBI:
        raise ValueError(f"is not flash-attn {FIRST_WITH_ALIBI} or a later 2.x, which ALiBi needs")
    if tags.isdisjoint(sys_tags()):
        raise ValueError("is for another Python or platform")
    stated, ours = BUILD_TAG.search(version.local or ""), Build.of_this_torch()
    if stated:
        for label, theirs, needed in [
            ("CUDA", stated["cuda"], ours.cuda),
            ("torch", stated["torch"], ours.torch),
            ("cxx11abi", (stated["abi"] or ours.abi).upper(), ours.abi),
        ]:
            if theirs != needed:
                raise ValueError(f"is for {label} {theirs}, not {needed}")
    return stated is not None, version
