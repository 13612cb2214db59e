"""Download wheels of the libraries that an image lacks, for pip to install there with no network."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from handlers.packaging.archive import Contents
from utilities.errors import LoadError
from utilities.interpreter import pip_command

WHEELS_FOLDER = "wheels"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36))]


def download_wheels(requirements: Sequence[str], python_version: str, scratch: Path) -> Contents:
    """Download the requirements and their dependencies. Return the wheels, with a requirements.txt that installs them.

    The versions are those installed here, so that a package holds what was tried, and is the same each time.
    """
    if not requirements:
        return {}
    names = sorted(_with_dependencies(requirements, python_version))
    pins = [f"{name}=={metadata.version(name)}" for name in names]
    command = [
        *pip_command(),
        "download",
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
        "--only-binary=:all:",
        f"--python-version={python_version}",
        *(f"--platform={platform}" for platform in PLATFORMS),
        f"--dest={scratch}",
        *pins,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise LoadError(f"pip cannot fetch the wheels that the image lacks ({' '.join(pins)}): {last_line}")

    # pip takes the folder as relative to requirements.txt.
    requirements_txt = "\n".join(["--no-index", f"--find-links {WHEELS_FOLDER}", *requirements, ""])
    wheels = {f"{WHEELS_FOLDER}/{wheel.name}": wheel for wheel in scratch.iterdir()}
    return {"requirements.txt": requirements_txt.encode(), **wheels}


def _with_dependencies(requirements: Iterable[str], python_version: str) -> set[str]:
    """Return the names of the requirements that apply to this Python version, and of all that they depend on."""
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": "", "python_version": python_version}):
            names.add(requirement.name.lower().replace("_", "-"))
            names |= _with_dependencies(metadata.requires(requirement.name) or (), python_version)
    return names
