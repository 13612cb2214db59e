"""Install a flash-attn wheel into our cache: offline, once, and whole or not at all."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from utilities.digests import sha256_of
from utilities.errors import UnavailableError
from utilities.machine import cache_directory

logger = logging.getLogger(__name__)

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
