import os
import re
import subprocess
import sys

import pytest

from tests.support.tools import ROOT, STARTUP, variation

# What a machine with only torch's and transformers' own requirements, and the server's, does not have.
ABSENT = ("cloudpickle", "gguf", "hypothesis", "pytest")


def run_part(part, tmp_path):
    pytest.importorskip("triton")
    hiding = f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))"
    (tmp_path / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + hiding)
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", part]
    return subprocess.check_output(command, cwd=ROOT, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)})


@pytest.mark.parametrize("part", ["int4", *map(variation, ["mpt", "llama", "experts"])])
def test_a_served_part_runs_at_tiny_shapes(part, tmp_path):
    printed = run_part(part, tmp_path)
    assert "Triton back end" in printed
    assert re.search(r"1 streams: .* first token .* busy \d+%, \d+% of the bandwidth\n +2 streams", printed)


@pytest.mark.variation
def test_the_part_beside_transformers_runs_at_tiny_shapes(tmp_path):
    assert len(re.findall(r"tokens/s, transformers .*x", run_part("transformers", tmp_path))) == 3
