import subprocess
import sys

from tests.support.tools import ROOT


def test_a_short_soak_finds_nothing_wrong(cpp, tiny_mpt):
    command = [sys.executable, "-m", "benchmarks.soak", tiny_mpt, "--requests=500", "--server=embedded"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    _, right, refused, abandoned, *faults = result.stdout.splitlines()[-1].split(" | ")[:7]
    assert (int(right) + int(refused) + int(abandoned), faults) == (500, ["0", "0", "0"]), result.stderr
    assert min(int(refused), int(abandoned)) > 30
