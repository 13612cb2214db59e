"""The programs that some tests need, and DJL's Python engine from Maven."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from handlers.cli import app
from utilities.system.machine import cache_directory

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
STARTUP = SUPPORT / "startup"
# A CXX for the tests of when and where the kernels are built. It overrides -O3, and so takes a tenth of the time.
QUICK_COMPILER = """sh -c 'exec g++ "$@" -O0' g++"""


def require(*programs):
    if missing := [str(program) for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)} on PATH")


def require_djl_serving():
    if not shutil.which("djl-serving"):
        pytest.skip("needs djl-serving on PATH")


def python_path(*folders):
    """Return a PYTHONPATH of these folders, and of the one that makes Python start sooner."""
    return os.pathsep.join(str(folder) for folder in (*folders, STARTUP) if folder)


def djl_llm(*arguments, stdin=None):
    """Run the command in this process. It raises the `LoadError` that the real one would print."""
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)


def lmi_python():
    """That of the environment which `make test` builds with the oldest LMI image's versions."""
    python = sys.executable if Path(sys.prefix).name == ".venv-lmi" else str(ROOT / ".venv-lmi/bin/python")
    require(python)
    return python


@cache
def djl_engine():
    """A folder with the engine's jars, our compiled host for it, and `djl_python` unpacked under `python`."""
    require("javac", "mvn")
    pom, host = SUPPORT / "pom.xml", SUPPORT / "EngineHost.java"
    folder = cache_directory() / f"djl-engine-{hashlib.sha256(pom.read_bytes() + host.read_bytes()).hexdigest()[:12]}"
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "engine")
            shutil.copy(pom, scratch)  # Maven writes beside its pom
            command = ["mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", f"-DoutputDirectory={draft}"]
            subprocess.run(command, cwd=scratch, check=True)
            subprocess.run(["javac", "-cp", f"{draft}/*", "-d", draft, host], check=True)
            with zipfile.ZipFile(next(draft.glob("python-*.jar"))) as jar:
                jar.extractall(draft / "python", [name for name in jar.namelist() if name.startswith("djl_python/")])
            draft.rename(folder)
    return folder


def variation(*values):
    """Return a slow case that differs little from another case of its test. It runs with `--all-variations`."""
    return pytest.param(*values, marks=pytest.mark.variation)
