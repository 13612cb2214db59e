"""Subprocesses import what their parent did, whatever lies in the working directory."""

import subprocess
import sys

import pytest

from handlers import InferenceServer
from tests.support.driving import generate, load
from tests.support.tools import ROOT
from utilities.system.interpreter import pip_command, python_command


@pytest.fixture
def cluttered_directory(tmp_path, monkeypatch):
    """A working directory that is not on the search path, as for the `djl-llm` command."""
    for name in ("utilities", "handlers", "random", "socket", "pip"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('the wrong {name} was imported')")
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("cluttered_directory")
class TestInAClutteredDirectory:
    def test_tensor_parallel_ranks_start(self, tiny_mpt, mpt_service):
        service = load(tiny_mpt, tensor_parallel_degree=2)
        assert generate(service, "Monday")["generated_text"] == generate(mpt_service, "Monday")["generated_text"]
        service.close()

    def test_the_dataset_maps_workers_start(self, tiny_mpt):
        with InferenceServer(tiny_mpt, num_workers=1) as server:
            assert server.map(lambda output: output.logits.shape[1], [{"input_ids": [1, 2, 3]}]) == [3]

    def test_pip_starts(self):
        assert subprocess.check_output([*pip_command(), "--version"], text=True).startswith("pip ")


def test_our_packages_are_the_parents_even_if_the_search_path_has_changed(tmp_path, monkeypatch):
    (tmp_path / "utilities.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    printed = subprocess.check_output(python_command("import utilities.errors as errors; print(errors.__file__)"))
    assert printed.decode().strip() == str(ROOT / "utilities/errors.py")
