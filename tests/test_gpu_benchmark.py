import os
import re
import subprocess
import sys

import pytest

from tests.support.tools import ROOT


def test_the_gpu_command_runs_at_tiny_shapes():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--tests", "tests/gpu/test_device_sampler.py"]
    printed = subprocess.check_output(
        command, cwd=ROOT, text=True, env=os.environ | {"PYTEST_ADDOPTS": os.environ.get("PYTEST_ADDOPTS", "") + " -v"}
    )
    assert re.search(r"\d+ passed", printed)
    assert printed.count("Triton back end") == 2
    assert len(re.findall(r"single .* transformers .*x; \d+% of the bandwidth", printed)) == 2
    assert len(re.findall(r"concurrent .*x at 2 in flight", printed)) == 2
