import subprocess
import sys

from tests.support.tools import ROOT


def test_a_short_soak_finds_nothing_wrong(cpp):
    command = [sys.executable, "-m", "benchmarks.soak", "--requests=500", "--server=embedded"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    right, refused, abandoned, _, _, _, guessed = map(int, result.stdout.splitlines()[-1].split(" | ")[1:8])
    assert right + refused + abandoned == 500
    assert min(refused, abandoned, guessed) > 0
