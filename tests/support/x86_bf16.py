"""The builds for AVX512-BF16 and AMX, with those instructions in software, for a processor that has only AVX-512."""

import zlib
from unittest import mock

from tests.support.tools import SUPPORT
from utilities.kernels.cpu import build
from utilities.kernels.cpu.library import load_library, usable_instruction_sets

HEADER = SUPPORT / "x86_bf16.h"
INSTRUCTION_SETS = ["AVX512-BF16", "AMX"] if "AVX512-VNNI" in usable_instruction_sets() else []


def emulated_library(instruction_set):
    # A library's name has a hash of its flags, so the cache keeps this one apart from the real one.
    flags = [*build.FLAGS, "-O1", "-include", str(HEADER), f"-DHEADER_CHECKSUM={zlib.crc32(HEADER.read_bytes())}"]
    with mock.patch.object(build, "FLAGS", flags):
        return load_library(instruction_set)
