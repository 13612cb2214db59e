"""Describe this machine's processor."""

from __future__ import annotations

import platform
import re
from pathlib import Path

CPUINFO = Path("/proc/cpuinfo")


def processor_name() -> str:
    match = re.search(r"model name\s*: (.+)", _cpuinfo())
    return match[1] if match else platform.machine()


def has_bf16() -> bool:
    """Whether the processor has instructions that multiply bf16, by x86's name for them or by Arm's."""
    return not {"avx512_bf16", "bf16"}.isdisjoint(_cpuinfo().split())


def _cpuinfo() -> str:
    return CPUINFO.read_text() if CPUINFO.is_file() else ""
