import os
import shutil
import subprocess
import sys
import zipfile

from tests.support import hosts
from tests.support.tools import QUICK_COMPILER, ROOT, python_path
from utilities.kernels.cpu.build import buildable_instruction_sets


def test_the_wheel_serves_and_generates_on_the_cpp_back_end_with_no_compiler(cpp, tmp_path, tiny_mpt):
    ignored = shutil.ignore_patterns(".*", "*.so", "__pycache__", "*.egg-info", "build")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    python = ROOT / ".venv/bin/python" if sys.prefix.endswith("-lmi") else sys.executable  # whose pip can isolate
    build = [python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(build, env=os.environ | {"CXX": QUICK_COMPILER}, check=True)
    (wheel,) = tmp_path.glob("*-py3-none-linux_x86_64.whl")
    installed = tmp_path / "installed"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(installed)
    assert len(list(installed.glob("utilities/kernels/cpu/*.so"))) == len(buildable_instruction_sets())
    assert (installed / "handlers/hosts/shipped/serving.properties").is_file()

    port = hosts.free_port()
    environment = {"CXX": "no-such-compiler", "DJL_LLM_CACHE": "{scratch}", "PYTHONPATH": python_path(installed)}
    with hosts.running([*hosts.DJL_LLM, "serve", tiny_mpt, "--port", port], port, environment, cwd=installed) as server:
        assert server.post({"inputs": "Monday"}).status_code == 200
        assert "C++ back end" in server.log
    command = [*hosts.DJL_LLM, "generate", tiny_mpt, "--prompt=Monday", "--json"]
    variables = os.environ | environment | {"DJL_LLM_CACHE": str(tmp_path / "cache")}
    result = subprocess.run(command, cwd=installed, env=variables, capture_output=True, text=True, check=True)
    assert ("C++ back end" in result.stderr, "generated_text" in result.stdout) == (True, True)
