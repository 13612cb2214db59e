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
from packaging.tags import sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from utilities.errors import UnavailableError
from utilities.files import sha256_of
from utilities.machine import cache_directory

logger = logging.getLogger(__name__)

FIRST_WITH_ALIBI = Version("2.4")
# Older wheels give CUDA's minor version too, as in cu122.
BUILD_TAG = re.compile(r"cu(?P<cuda>\d\d)\d?torch(?P<torch>\d+\.\d+)(\.\d+)?(cxx11abi(?P<abi>true|false))?")


CHILD_SECONDS = 300
DRAFT_PREFIX = "draft-"
# torch first: the extension links against it. The path is given as an argument, so the child's is the same as ours.
PROBE = """
import inspect, sys
sys.path[:] = sys.argv[1:]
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
    build, python = Build.of_this_torch(), f"cp{sys.version_info.major}{sys.version_info.minor}"
    local = f"cu{build.cuda}torch{build.torch}cxx11abi{build.abi}"
    return f"flash_attn-<version>+{local}-{python}-{python}-linux_{platform.machine()}.whl"


def survey(folders: Sequence[Path]) -> Survey:
    """A wheel whose name does not say how it was built, as after `pip wheel`, comes last. Its import decides."""
    ranked, rejected = [], []
    for wheel in sorted({wheel.resolve() for folder in folders for wheel in folder.glob("flash_attn*.whl")}):
        try:
            ranked.append((_rank(wheel), wheel))
        except ValueError as reason:
            rejected.append(f"{wheel.name} {reason}")
    return Survey([wheel for _, wheel in sorted(ranked, reverse=True)], rejected)


def _rank(wheel: Path) -> tuple[bool, Version]:
    try:
        name, version, _, tags = parse_wheel_filename(wheel.name)
    except InvalidWheelFilename:
        raise ValueError("is not named like a wheel") from None
    if name != "flash-attn" or version < FIRST_WITH_ALIBI:
        raise ValueError(f"is not flash-attn {FIRST_WITH_ALIBI} or a later 2.x, which ALiBi needs")
    if tags.isdisjoint(sys_tags()):
        raise ValueError("is for another Python or platform")
    stated, ours = BUILD_TAG.search(version.local or ""), Build.of_this_torch()
    if stated:
        for label, theirs, needed in [
            ("CUDA", stated["cuda"], ours.cuda),
            ("torch", stated["torch"], ours.torch),
            ("cxx11abi", (stated["abi"] or ours.abi).upper(), ours.abi),
        ]:
            if theirs != needed:
                raise ValueError(f"is for {label} {theirs}, not {needed}")
    return stated is not None, version


def probe(folder: Path | None = None) -> None:
    """Import flash-attn in a child process, where a mismatched extension can crash without harm."""
    _run_python(["-c", PROBE, *([str(folder)] if folder else []), *sys.path], "fails to import")


def install(wheel: Path) -> Path:
    """The folder to put on the path. It exists only once the wheel in it has been seen to import."""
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
                pip = ["-m", "pip", "install", *offline, "--no-compile", "--target", str(draft), str(wheel)]
                _run_python(pip, "cannot be installed", TMPDIR=scratch)
                probe(draft)
                draft.rename(target)
    return target


def _fingerprint(wheel: Path) -> str:
    """Covers the environment too, since an import that worked says nothing about another torch."""
    return sha256_of([wheel], salt=f"{sys.version} {torch.__version__} {torch.version.cuda}")[:16]


def _run_python(arguments: list[str], failure: str, **environment: str) -> None:
    try:
        child = subprocess.run(
            [sys.executable, *arguments],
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
        raise UnavailableError(
            f"{failure} ({lines[-1] if lines and child.returncode > 0 else f'status {child.returncode}'})"
        )
