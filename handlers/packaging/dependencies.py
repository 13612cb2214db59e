"""Wheels of what an image lacks, for pip to install there with no network."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from handlers.packaging.archive import Contents
from utilities.errors import LoadError

FOLDER = "wheels"
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36))]


def download(requirements: Sequence[str], python: str, scratch: Path) -> Contents:
    """The versions are those installed here, so the package holds what was tried, and the same each time."""
    if not requirements:
        return {}
    pins = [f"{name}=={metadata.version(name)}" for name in sorted(_with_dependencies(requirements, python))]
    wanted = [
        "--no-deps",
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={each}" for each in PLATFORMS),
    ]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", *wanted]
    result = subprocess.run([*command, f"--dest={scratch}", *pins], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise LoadError(f"pip cannot fetch the wheels that the image lacks ({' '.join(pins)}): {reason}")
    listing = "\n".join(["--no-index", f"--find-links {FOLDER}", *requirements, ""])  # the folder is relative to it
    return {"requirements.txt": listing.encode(), **{f"{FOLDER}/{wheel.name}": wheel for wheel in scratch.iterdir()}}


def _with_dependencies(requirements: Iterable[str], python: str) -> set[str]:
    names = set()
    for requirement in map(Requirement, requirements):
        if requirement.marker is None or requirement.marker.evaluate({"extra": "", "python_version": python}):
            names |= {
                requirement.name.lower().replace("_", "-"),
                *_with_dependencies(metadata.requires(requirement.name) or (), python),
            }
    return names
