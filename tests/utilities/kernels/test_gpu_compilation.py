import json
import os
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pkgutil import iter_modules

import pytest

from tests.support.tools import ROOT, python_path, require, variation
from tests.support.weight_formats import GPU_KINDS

OLDEST_TRITON = ROOT / ".venv/oldest-triton"  # from `make test-all`
SHARED_KIB_PER_BLOCK = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}


def compile_kernels(version, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if version == "oldest":
        require(OLDEST_TRITON / "triton/backends/nvidia/bin/ptxas")
        environment["PYTHONPATH"] = python_path(OLDEST_TRITON)
    command = [sys.executable, "-m", "tests.support.compile_kernels", *map(str, arguments)]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.parametrize("version", [variation("oldest"), "newest"])
@pytest.mark.parametrize("models", ["few", variation("all")])
@pytest.mark.parametrize("architecture", [86, *map(variation, (75, 80, 89, 90))])
def test_every_kernel_compiles_within_the_cards_shared_memory(architecture, version, models):
    triton = pytest.importorskip("triton")
    from utilities.kernels import gpu

    compiled = compile_kernels(version, architecture, models)

    defined = {
        name
        for module in (import_module(f"{gpu.__name__}.{each.name}") for each in iter_modules(gpu.__path__))
        for name, member in vars(module).items()
        if isinstance(member, triton.runtime.KernelInterface) and name.endswith("_kernel")
    }
    assert {each["kernel"] for each in compiled} == defined
    assert [each["kernel"] for each in compiled if each["sign_extends_a_bool"]] == []
    assert max(each["shared"] for each in compiled) <= SHARED_KIB_PER_BLOCK[architecture] * 1024
    if architecture >= 80:  # all but the fp32 model's prefill and decode
        assert sum(not each["tensor_cores"] for each in compiled if each["kernel"] == "attention_kernel") == 2
    if architecture >= 80 and version == "newest":
        check_products([each for each in compiled if each["kernel"] == "product_kernel"])


@pytest.mark.parametrize("architecture", [variation(86), variation(90)])
def test_every_format_is_unpacked_in_registers(architecture):
    pytest.importorskip("triton")
    compiled = compile_kernels("newest", architecture, "products", *GPU_KINDS)
    assert max(each["shared"] for each in compiled) <= SHARED_KIB_PER_BLOCK[architecture] * 1024
    check_products([each for each in compiled if each["kernel"] == "product_kernel"])


def check_products(products):
    """None spills. Each loop uses tensor cores, stores nothing in shared memory, and waits for no load of its own."""
    assert {each["spilled"] for each in products} == {0}
    for loop in (Counter(each["loop"]) for each in products):
        assert loop["MMA"] > 0
        assert loop["STS"] + loop["STSM"] + loop["SHFL"] + loop["LDG"] == 0
        assert loop["WARPGROUP"] <= 4  # one for each of Hopper's MMAs would mean that they wait for each other
