"""Download wheels of the libraries that an image lacks, for pip to install there with no network."""

from __future__ import annotations

import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from handlers.packaging.archive import Contents
from handlers.packaging.targets import Target
from utilities.errors import LoadError
from utilities.system.interpreter import pip_command

PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 36))]
IN_EVERY_IMAGE = {"numpy", "torch"}


def download_wheels(target: Target, scratch: Path) -> Contents:
    """Download what the target's image lacks. Return the wheels, with a requirements.txt that installs them.

    The versions are those installed here, so that a package holds what was tried, and is the same each time.
    """
    if not target.missing_requirements:
        return {}
    names = sorted(_with_dependencies(target.missing_requirements, target.python_version))
    pins = [f"{name}=={metadata.version(name)}" for name in names]
    command = [
        *pip_command(),
        "download",
        "--quiet",
        "--disable-pip-version-check",
        "--no-deps",
        "--only-binary=:all:",
        f"--python-version={target.python_version}",
        *(f"--platform={platform}" for platform in PLATFORMS),
        f"--dest={scratch}",
        *pins,
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise LoadError(f"pip cannot fetch the wheels that the image lacks ({' '.join(pins)}): {last_line}")

    # pip takes the folder as relative to requirements.txt.
    lines = ["--no-index", f"--find-links {target.wheels_folder}", *target.missing_requirements, ""]
    wheels = {f"{target.wheels_folder}/{wheel.name}": wheel for wheel in scratch.iterdir()}
    return {"requirements.txt": "\n".join(lines).encode(), **wheels}


def _with_dependencies(requirements: Iterable[str], python_version: str) -> set[str]:
    """Return the names of the requirements that apply in the image, and of all that they depend on there."""
    image = {"python_version": python_version, "python_full_version": python_version}
    visited: set[tuple[str, str]] = set()

    def visit(requirements: Iterable[str], parents_extra: str) -> None:
        for requirement in map(Requirement, requirements):
            name = canonicalize_name(requirement.name)
            applies = requirement.marker is None or requirement.marker.evaluate(image | {"extra": parents_extra})
            if not applies or name in IN_EVERY_IMAGE:
                continue
            for extra in ("", *requirement.extras):
                if (name, extra) not in visited:
                    visited.add((name, extra))
                    visit(_requirements_of(name, python_version), extra)

    visit(requirements, "")
    return {name for name, _ in visited}


def _requirements_of(name: str, python_version: str) -> list[str]:
    try:
        return metadata.requires(name) or []
    except metadata.PackageNotFoundError:
        raise LoadError(
            f"The image needs {name} under Python {python_version}, and a package takes the version that is installed "
            f"here. Run: pip install {name}"
        ) from None
