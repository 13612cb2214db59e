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


def require(*programs):
    if missing := [str(program) for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(missing)} on PATH")


def require_djl_serving():
    if not shutil.which("djl-serving"):
        pytest.skip("needs djl-serving on PATH")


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
    """A folder with the engine's jars, and with `djl_python` unpacked under `python`."""
    require("javac", "mvn")
    pom = SUPPORT / "pom.xml"
    folder = cache_directory() / f"djl-engine-{hashlib.sha256(pom.read_bytes()).hexdigest()[:12]}"
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "engine")
            shutil.copy(pom, scratch)  # Maven writes beside its pom
            command = ["mvn", "--batch-mode", "--quiet", "dependency:copy-dependencies", f"-DoutputDirectory={draft}"]
            subprocess.run(command, cwd=scratch, check=True)
            with zipfile.ZipFile(next(draft.glob("python-*.jar"))) as jar:
                jar.extractall(draft / "python", [name for name in jar.namelist() if name.startswith("djl_python/")])
            draft.rename(folder)
    return folder


def variation(*values):
    """Return a slow case that differs little from another case of its test. It runs with `--all-variations`."""
    return pytest.param(*values, marks=pytest.mark.variation)
