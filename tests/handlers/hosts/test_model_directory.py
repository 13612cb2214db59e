"""A user's own files in a DJL model directory, under the real DJL."""

import os
import shutil
import subprocess
import sys

import pytest

from handlers.hosts.model_directory import write_model_directory
from tests.support import hosts
from tests.support.tools import ROOT, SUPPORT

MODEL_PY = """
# This comment mentions an input_formatter.
import traceback
from my_hooks import read_question, sign
from handlers.hosts.djl import handle

with open(__file__ + ".runs", "a") as runs:
    print(any(frame.name == "initialize" for frame in traceback.extract_stack()), file=runs)
"""


def write_directory(folder, **options):
    write_model_directory(folder, {key: str(value) for key, value in options.items()})
    return folder


@pytest.mark.parametrize("host", ["engine", "serving"])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("async", {"output_formatter": "json"}),  # with this option, DJL does not pass the function of the same name
        ("rolling", {"entryPoint": "handlers.hosts.djl"}),
        ("plain", {"entryPoint": "other.py", "formatters": "model.py"}),
    ],
)
def test_imported_formatters_are_found_and_only_djl_runs_model_py(tmp_path, tiny_mpt, host, mode, options):
    folder = write_directory(tmp_path / "djl", model_id=tiny_mpt, **hosts.MODES[mode], **options)
    (folder / "model.py").rename(folder / "other.py")
    (folder / "model.py").write_text(MODEL_PY)
    shutil.copy(SUPPORT / "formatted_model.py", folder / "my_hooks.py")
    with hosts.start_on_directory(host, folder, {}) as server:
        assert server.ask({"question": "Monday"})["signed"]
    run_by_initialize = (folder / "model.py.runs").read_text().split()
    assert set(run_by_initialize) == {"False"}


@pytest.mark.parametrize("name", ["handlers", "utilities"])
def test_a_file_that_hides_one_of_our_packages_is_named_in_djls_log(tmp_path, tiny_mpt, name):
    folder = write_directory(tmp_path / "djl", model_id=tiny_mpt)
    (folder / f"{name}.py").touch()
    complaint = f"{folder / name}.py hides the package '{name}' of djl-llm-handlers. Rename it"
    with pytest.raises(AssertionError, match=complaint), hosts.start_on_directory("engine", folder, {}):
        pass  # the server's log is the message of the failed start


def import_model_py(folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", "import model"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["handlers", "utilities"])
def test_so_is_a_package(tmp_path, name):
    folder = write_directory(tmp_path / "djl")
    (folder / name).mkdir()
    (folder / name / "__init__.py").touch()
    assert f"{folder / name} hides the package '{name}'" in import_model_py(folder).stderr


def test_a_file_that_a_copy_of_our_package_hides_gets_a_warning(tmp_path):
    folder = write_directory(tmp_path / "djl")
    shutil.copytree(ROOT / "utilities", folder / "utilities")
    (folder / "utilities.py").touch()
    result = import_model_py(folder)
    assert result.returncode == 0
    assert f"{folder}/utilities.py cannot be imported" in result.stderr
