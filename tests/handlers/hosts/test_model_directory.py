"""A user's own files in a DJL model directory, under the real DJL."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from handlers.hosts.djl.degree import initialize_service
from handlers.hosts.model_directory import options_in_environment, read_options, write_model_directory
from handlers.services.families import service_for
from tests.support import hosts
from tests.support.checkpoints import llama_config, write_model
from tests.support.tools import ROOT, SUPPORT, python_path, variation
from utilities.errors import LoadError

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
        variation("plain", {"entryPoint": "other.py", "formatters": "model.py"}),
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
    environment = os.environ | {"PYTHONPATH": python_path(ROOT)}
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


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_an_lmi_endpoint_moves_with_the_manuals_lines_and_keeps_its_environment(tmp_path, tiny_mpt, host):
    lines = re.search(r"```properties\n(.*?)```", (ROOT / "docs/migration.md").read_text(), re.DOTALL)[1]
    (tmp_path / "serving.properties").write_text(f"{lines}option.model_id={tiny_mpt}\noption.load_format=safetensors\n")
    (tmp_path / "model.py").write_text(
        "from djl_python.output_formatter import output_formatter\n"
        "tag = output_formatter(lambda reply: {'tokens': reply.usage.completion_tokens})\n"
    )
    with hosts.start_on_directory(host, tmp_path, {"TENSOR_PARALLEL_DEGREE": "2"}) as server:
        assert server.generate("Monday", max_new_tokens=2, ignore_eos_token=True) == {"tokens": 2}
        assert "Tensor parallelism over 2 ranks" in server.log


def test_a_degree_that_djl_chose_gives_way_and_one_that_was_asked_for_does_not(tmp_path, monkeypatch, caplog):
    folder = write_model(tmp_path / "checkpoint", llama_config(model_type="starcoder2"))
    properties = {"model_id": str(folder), "model_dir": str(tmp_path), "tensor_parallel_degree": "2", "device_id": -1}
    service = service_for(properties)
    initialize_service(service, properties)
    assert (service.initialized, "set TENSOR_PARALLEL_DEGREE=1" in caplog.text) == (True, True)

    monkeypatch.setenv("TENSOR_PARALLEL_DEGREE", "max")
    with pytest.raises(LoadError, match="needs our decoder"):
        initialize_service(service_for(properties), properties)
    assert "has no effect" not in caplog.text
    (tmp_path / "serving.properties").write_text("option.tensor_parallel_degree = 2\n")
    with pytest.raises(LoadError, match="needs our decoder"):
        initialize_service(service_for(properties), properties)
    assert "TENSOR_PARALLEL_DEGREE has no effect" in caplog.text


def test_lmis_degree_is_left_open_by_our_file_and_yields_to_an_option(monkeypatch):
    assert "tensor_parallel_degree" not in read_options(ROOT / "serving.properties")
    monkeypatch.setenv("TENSOR_PARALLEL_DEGREE", "max")
    assert options_in_environment() == {"tensor_parallel_degree": "max"}
    monkeypatch.setenv("OPTION_TENSOR_PARALLEL_DEGREE", "3")
    assert options_in_environment() == {"tensor_parallel_degree": "3"}
