import json
import os
import subprocess
import sys

import pytest

from tests.support.tools import ROOT, python_path, require, variation

OLDEST_TRITON = ROOT / ".venv/oldest-triton"  # from `make test-environments`
SHARED_KIB_PER_BLOCK = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}


@pytest.mark.parametrize("version", ["oldest", "newest"])
@pytest.mark.parametrize("models", ["few", variation("all")])
@pytest.mark.parametrize("architecture", [86, *map(variation, (75, 80, 89, 90))])
def test_every_kernel_compiles_within_the_cards_shared_memory(architecture, version, models):
    triton = pytest.importorskip("triton")
    from utilities.kernels.gpu import attention, experts, lora, quantized_linear, recurrent, rowwise, sampler, splits

    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if version == "oldest":
        require(OLDEST_TRITON / "triton/backends/nvidia/bin/ptxas")
        environment["PYTHONPATH"] = python_path(OLDEST_TRITON)
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(architecture), models]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    compiled = [json.loads(line) for line in lines]

    defined = {
        name
        for module in (attention, experts, lora, quantized_linear, recurrent, rowwise, sampler, splits)
        for name, member in vars(module).items()
        if isinstance(member, triton.runtime.KernelInterface) and name.endswith("_kernel")
    }
    assert {each["kernel"] for each in compiled} == defined
    assert [each["kernel"] for each in compiled if each["sign_extends_a_bool"]] == []
    assert max(each["shared"] for each in compiled) <= SHARED_KIB_PER_BLOCK[architecture] * 1024
    if architecture >= 80:  # all but the fp32 model's prefill and decode
        assert sum(not each["tensor_cores"] for each in compiled if each["kernel"] == "attention_kernel") == 2
