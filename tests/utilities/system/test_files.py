"""Files are written whole or not at all, and a killed writer's leftovers do not stay."""

import signal
import subprocess
import sys

import pytest

from tests.support.checkpoints import write_llama
from tests.support.tools import ROOT, djl_llm
from utilities.errors import LoadError
from utilities.system.files import atomic_write, write_once

KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from utilities.system.files import atomic_write

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

with atomic_write(Path(sys.argv[1]), overwrite=True) as draft:
    draft.write_text("half")
    if sys.argv[2] == "writing":
        die()
    rename = Path.rename
    Path.rename = lambda *paths: die(rename(*paths))  # the first rename moves the old target aside
"""


def kill_a_writer(target, moment):
    result = subprocess.run([sys.executable, "-c", KILLED_WRITER, target, moment], cwd=ROOT, check=False)
    assert result.returncode == -signal.SIGKILL
    assert list(target.parent.glob(".*.partial-*"))


def test_packaging_again_removes_what_a_killed_run_left(tmp_path):
    model, out = write_llama(tmp_path / "model"), tmp_path / "out/package[1]"
    kill_a_writer(out, "writing")
    assert djl_llm("package", model, out).exit_code == 0
    assert list(out.parent.iterdir()) == [out]


def test_a_target_that_a_killed_writer_had_moved_aside_is_put_back(tmp_path):
    (target := tmp_path / "out").write_text("old")
    kill_a_writer(target, "replacing")
    assert not target.exists()
    with pytest.raises(LoadError, match="already exists"), atomic_write(target, overwrite=False):
        pass
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(target, "old")]


def test_a_live_writer_keeps_its_draft(tmp_path):
    with atomic_write(tmp_path / "out", overwrite=True) as first:
        first.write_text("first")
        with atomic_write(tmp_path / "out", overwrite=True) as second:
            second.write_text("second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


def test_an_entry_of_the_cache_is_written_once(tmp_path):
    for text in ("first", "second"):
        entry = write_once(tmp_path / "kind/entry", lambda file, text=text: file.write_text(text))
    assert entry.read_text() == "first"


def test_an_entry_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "kind").touch()
    with pytest.raises(LoadError, match="kind/entry was not written"):
        write_once(tmp_path / "kind/entry", lambda file: file.touch())
