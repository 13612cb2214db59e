"""The C++ kernels' tests again, under AddressSanitizer."""

import os
import subprocess
import sys

import pytest

from tests.support.tools import ROOT, variation
from utilities.kernels.cpu.library import usable_instruction_sets

DEFAULT_BUILD = ["AVX2", *usable_instruction_sets()][-1]
TESTS = [
    "tests/utilities/kernels/test_cpu.py",
    "tests/utilities/kernels/test_converter.py",
    "tests/utilities/kernels/test_batch_invariance.py::test_tiny_models[cpu-mistral-int8]",
    "tests/utilities/lora/test_serving.py::test_a_row_with_an_adapter_does_not_depend_on_its_neighbours",
    "tests/utilities/engine/test_speculative.py::test_draft_tokens_stay_inside_a_table_of_positions",
]


@pytest.fixture(scope="module")
def sanitized(cpp):
    # The C++ runtime too, or the sanitizer cannot intercept the exceptions that torch throws.
    libraries = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = {
        **os.environ,
        "CXX": "g++",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
    }
    return lambda *arguments: subprocess.run(
        [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@pytest.mark.timeout(600)
@pytest.mark.parametrize("build", [DEFAULT_BUILD, variation("AVX2")])
def test_the_kernels_stay_in_bounds(sanitized, build):
    """Each build takes long to compile, so only these two run. qemu's are not instrumented."""
    result = sanitized(
        "pytest",
        "-p",
        "tests.support.sanitizer",
        "-p",
        "no:cacheprovider",
        "--capture=sys",
        "-q",
        "-k",
        f"not NEON and ({build} or not (AVX or AMX))",
        *TESTS,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_read_just_past_a_table_would_be_caught(sanitized):
    assert "AddressSanitizer: heap-buffer-overflow" in sanitized("tests.support.sanitizer", "32").stderr
