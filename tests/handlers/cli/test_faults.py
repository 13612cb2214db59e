"""A fault of the machine or of a file ends a command with one line, and leaves nothing behind."""

import os
import resource
import subprocess
from contextlib import contextmanager

import psutil
import pytest
import torch
from safetensors.torch import save_file

from tests.gguf_files.record import HERE as GGUF_FILES
from tests.support import hosts
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_llama
from tests.support.tools import ROOT, djl_llm
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter", write_llama(tmp_path / "base"))


def base_flags(command, folder):
    return ["--base", folder / "base"] if command == "merge" else []


@pytest.mark.parametrize(("command", "model", "out"), [("merge", "adapter", "out"), ("package", "base", "out.tar.gz")])
def test_a_disk_that_fills_part_way(tmp_path, adapter, command, model, out):
    """A limit on file size makes real writes fail, as a full disk does, and needs no privilege."""
    if command == "package":
        djl_llm(command, tmp_path / model, tmp_path / "whole")  # builds the kernels, where they are not installed
    before = sorted(tmp_path.rglob("*"))
    result = subprocess.run(
        [*hosts.DJL_LLM, command, tmp_path / model, tmp_path / out, *base_flags(command, tmp_path)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1].startswith(f"Error: {tmp_path / out} was not written")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("command", ["merge", "package", "generate"])
def test_a_truncated_checkpoint(tmp_path, adapter, command):
    os.truncate(weights := tmp_path / "base/model.safetensors", weights.stat().st_size - 1)
    before = sorted(tmp_path.rglob("*"))
    arguments = [
        adapter if command == "merge" else weights.parent,
        "--prompt=Hello" if command == "generate" else tmp_path / "out",
    ]
    with pytest.raises(LoadError, match=r"^[^\n]*model.safetensors is damaged[^\n]*$"):
        djl_llm(command, *arguments, *base_flags(command, tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


@contextmanager
def ulimit(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@pytest.mark.parametrize("kind", ["merged", "gguf"])
def test_a_full_cache_folder(tmp_path, adapter, monkeypatch, kind):
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # or an import would leave a .pyc that the limit cut short
    model = adapter if kind == "merged" else GGUF_FILES / "llama.gguf"
    with (
        pytest.raises(LoadError, match=rf"cache/{kind}/\w+ was not written: .*File too large"),
        ulimit(resource.RLIMIT_FSIZE, 1000),
    ):
        djl_llm("generate", model, "--prompt=Hello", f"--option=base_model={tmp_path / 'base'}")


def test_weights_that_a_ulimit_leaves_no_room_to_map_are_not_called_damaged(tmp_path):
    save_file({"large": torch.zeros(16 << 20)}, write_llama(tmp_path) / "model.safetensors")
    with (
        pytest.raises(LoadError, match="no memory left to map"),
        ulimit(resource.RLIMIT_DATA, psutil.Process().memory_info().data + (32 << 20)),
    ):
        Checkpoint(tmp_path).read("large")
