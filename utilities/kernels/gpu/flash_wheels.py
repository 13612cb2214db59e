"""Choose a flash-attn wheel that fits this environment, and install it offline into our cache."""

from __future__ import annotations

import logging
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from packaging.tags import Tag, sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from utilities.errors import UnavailableError
from utilities.system.files import sha256_of
from utilities.system.interpreter import pip_command, python_command
from utilities.system.machine import cache_directory

logger = logging.getLogger(__name__)

FIRST_WITH_ALIBI = Version("2.4")
LAST_TORCH_WITH_WHEELS = Version("2.10")
WRONG_RELEASE = f"is not flash-attn {FIRST_WITH_ALIBI} or a later 2.x, which ALiBi needs"
# Older wheels give CUDA's minor version too, as in cu122.
BUILD_TAG = re.compile(r"cu(?P<cuda>\d\d)\d?torch(?P<torch>\d+\.\d+)(\.\d+)?(cxx11abi(?P<abi>true|false))?")


CHILD_SECONDS = 300
DRAFT_PREFIX = "draft-"
# It imports torch first, because the extension links against it. Its argument is a folder to search first.
PROBE = """
import inspect, sys
sys.path[:0] = sys.argv[1:]
import torch, flash_attn
if "alibi_slopes" not in inspect.signature(flash_attn.flash_attn_varlen_func).parameters:
    sys.exit("it is too old to have ALiBi")
"""


@dataclass(frozen=True)
class Build:
    """What a wheel's extension must have been compiled against."""

    cuda: str
    torch: str
    abi: str

    @classmethod
    def of_this_torch(cls) -> Build:
        release = Version(torch.__version__)
        cuda = (torch.version.cuda or "none").partition(".")[0]
        return cls(cuda, f"{release.major}.{release.minor}", str(torch.compiled_with_cxx11_abi()).upper())


@dataclass(frozen=True)
class Survey:
    fitting: list[Path]  # best first
    rejected: list[str]  # each a file name and its reason


def fitting_name() -> str:
    """Return the file name that a wheel for this environment would have."""
    build = Build.of_this_torch()
    python = f"cp{sys.version_info.major}{sys.version_info.minor}"
    local = f"cu{build.cuda}torch{build.torch}cxx11abi{build.abi}"
    return f"flash_attn-<version>+{local}-{python}-{python}-linux_{platform.machine()}.whl"


def remedy(folder: Path) -> str:
    """Say how to get a wheel for this environment."""
    if Version(Build.of_this_torch().torch) <= LAST_TORCH_WITH_WHEELS:
        return f"Put {fitting_name()} in {folder}"
    return (
        f"Its releases have no wheel for torch after {LAST_TORCH_WITH_WHEELS}. To build one, run: "
        f"pip wheel flash-attn --no-build-isolation --no-deps --wheel-dir {folder}"
    )


def survey(folders: Sequence[Path]) -> Survey:
    """Sort the folders' wheels into those that fit and those that do not. pip would check only Python and the platform.

    A wheel whose name does not say how it was built, as after `pip wheel`, comes last. Importing it is its only test.
    """
    ranked, rejected = [], []
    for wheel in sorted({wheel.resolve() for folder in folders for wheel in folder.glob("flash_attn*.whl")}):
        try:
            ranked.append((_rank(wheel), wheel))
        except ValueError as reason:
            rejected.append(f"{wheel.name} {reason}")
    return Survey([wheel for _, wheel in sorted(ranked, reverse=True)], rejected)


def parse_wheel_name(wheel: Path) -> tuple[Version, frozenset[Tag]]:
    """Return a flash-attn wheel's version and tags. For any other name, raise `ValueError` with the reason."""
    try:
        name, version, _, tags = parse_wheel_filename(wheel.name)
    except InvalidWheelFilename:
        raise ValueError("is not named like a wheel") from None
    if name != "flash-attn":
        raise ValueError(WRONG_RELEASE)
    return version, tags


def _rank(wheel: Path) -> tuple[bool, Version]:
    """Return a key that is larger for a better wheel, or raise `ValueError` with the reason that it does not fit."""
    version, tags = parse_wheel_name(wheel)
    if version < FIRST_WITH_ALIBI:
        raise ValueError(WRONG_RELEASE)
    if tags.isdisjoint(sys_tags()):
        raise ValueError("is for another Python or platform")
    stated = BUILD_TAG.search(version.local or "")
    build = Build.of_this_torch()
    if stated:
        for label, found, needed in [
            ("CUDA", stated["cuda"], build.cuda),
            ("torch", stated["torch"], build.torch),
            ("cxx11abi", (stated["abi"] or build.abi).upper(), build.abi),
        ]:
            if found != needed:
                raise ValueError(f"is for {label} {found}, not {needed}")
    return stated is not None, version


def probe(folder: Path | None = None) -> None:
    """Import flash-attn in a child process, where a mismatched extension can crash without harm."""
    _run_python([*python_command(PROBE), *([str(folder)] if folder else [])], "fails to import")


def install(wheel: Path) -> Path:
    """Install the wheel, once, and return the folder to put on `sys.path`.

    The folder appears only after a child process has imported the wheel from it.
    """
    root = cache_directory() / "flash-attn"
    root.mkdir(exist_ok=True)
    target = root / _fingerprint(wheel)
    with FileLock(root / "lock"):  # workers start together, and the lock dies with its holder
        if not target.exists():
            for abandoned in root.glob(f"{DRAFT_PREFIX}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            logger.info("Installing %s into %s", wheel.name, target)
            with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=root) as scratch:
                draft = Path(scratch, "site")
                offline = ["--isolated", "--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
                pip = [*pip_command(), "install", *offline, "--no-compile", "--target", str(draft), str(wheel)]
                _run_python(pip, "cannot be installed", TMPDIR=scratch)
                probe(draft)
                draft.rename(target)
    return target


def _fingerprint(wheel: Path) -> str:
    """Hash the wheel with the environment, since an import that worked says nothing about another torch."""
    return sha256_of([wheel], salt=f"{sys.version} {torch.__version__} {torch.version.cuda}")[:16]


def _run_python(command: list[str], failure: str, **environment: str) -> None:
    try:
        child = subprocess.run(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=CHILD_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{failure} within {CHILD_SECONDS} s") from None
    if child.returncode != 0:
        lines = child.stderr.strip().splitlines()
        reason = lines[-1] if lines and child.returncode > 0 else f"status {child.returncode}"
        raise UnavailableError(f"{failure} ({reason})")
