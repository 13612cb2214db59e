"""The cores, memory and cache folder that a process may use."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import handlers.cli
from tests.support import driving, hosts
from tests.support.checkpoints import write_llama
from tests.support.tools import ROOT
from utilities.errors import LoadError
from utilities.settings import Settings
from utilities.system import machine

V2, V1 = "0::/jobs/ours", "4:memory:/jobs/ours\n3:cpu,cpuacct:/jobs/ours\n0::/"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Give this process a tree of control files, and its place in that tree."""

    def write(place, files):
        for name, content in {"self": place, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")

    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OUR_CGROUPS", tmp_path / "self")
    return write


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("omp", "place", "files", "threads"),
    [
        ("1", V2, {}, 8),
        ("3", V2, {}, 3),
        ("1", "0::/", {"cpu.max": "max 100000"}, 8),
        ("1", "0::/", {"cpu.max": "250000 100000"}, 3),
        ("", V2, {"cpu.max": "max 100000", "jobs/ours/cpu.max": "100000 100000"}, 1),
        ("", V2, {"jobs/cpu.max": "200000 100000", "jobs/ours/cpu.max": "400000 100000"}, 2),
        ("", V2, {"jobs/another/cpu.max": "100000 100000"}, 8),
        ("", V1, v1_quota("cpu", -1) | v1_quota("cpu/jobs/ours", 100000), 1),
        ("", V1, v1_quota("cpu", 200000), 2),  # a container, which sees its own cgroup as the top
        ("", V1, v1_quota("cpu", -1), 8),
    ],
)
def test_threads_follow_the_cores_that_we_may_use(cgroups, monkeypatch, omp, place, files, threads):
    cgroups(place, files)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert Settings().num_threads == threads


@pytest.mark.parametrize(("place", "file"), [(V2, "jobs/memory.max"), (V1, "memory/jobs/ours/memory.limit_in_bytes")])
def test_memory_follows_a_child_cgroup(cgroups, place, file):
    cgroups(place, {file: str(psutil.Process().memory_info().rss + 100_000_000)})
    assert 0 < machine.available_memory() < 200_000_000


@pytest.mark.parametrize(("kind", "counted"), [(resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")])
def test_a_model_is_served_within_a_ulimit(tmp_path, caplog, kind, counted):
    """Its default KV cache would map more than the limit leaves."""
    model = write_llama(tmp_path, max_position_embeddings=1 << 20)
    driving.load(model, max_model_len=64).close()  # so that the imports and the threads are there already
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), counted) + (1 << 30), before[1]))
    try:
        service = driving.load(model)
        tokens, _ = driving.trace(service, [driving.random_prompt(4)], 2)[0]
    finally:
        resource.setrlimit(kind, before)
    assert len(tokens) == 6
    assert "ulimit" in caplog.text


def test_a_ulimit_too_low_for_torch_is_named():
    result = subprocess.run(
        [*hosts.DJL_LLM, "doctor"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (500_000_000, 500_000_000)),
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.startswith("Error: ulimit -d allows 0.5 GB")) == (1, True)


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_a_command_that_is_refused_memory_ends_with_one_line(monkeypatch, capsys, allocate):
    monkeypatch.setattr(handlers.cli, "app", lambda prog_name: allocate(1 << 58))
    for name in ("signal.signal", "signal.alarm", "handlers.cli.configure_logging"):
        monkeypatch.setattr(name, lambda *_: None)
    with pytest.raises(SystemExit, match="1"):
        handlers.cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: Out of memory")


@pytest.fixture
def unwritable_cache(tmp_path, monkeypatch):
    """A folder below a file, which not even root can write."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "file/cache"))
    return tmp_path / "file/cache"


def test_an_unwritable_cache_gives_way_to_one_that_children_share_until_the_exit(unwritable_cache):
    program = (
        "from utilities.system.machine import *\n"
        "print(cache_directory(), cache_directory(), os.environ[CACHE_VARIABLE])"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    (folder,) = set(result.stdout.split())
    assert Path(folder) != unwritable_cache
    assert not Path(folder).exists()
    assert result.stderr.count(f"{unwritable_cache} cannot be written") == 1


def test_a_temporary_cache_gets_no_rounded_weights(unwritable_cache, monkeypatch):
    monkeypatch.setenv("DJL_LLM_WEIGHT_CACHE_GB", "5")
    assert machine.weight_cache_limit() == 5e9
    machine.cache_directory()
    assert machine.weight_cache_limit() == 0


def test_with_nowhere_to_write_the_cache_folder_is_named(unwritable_cache, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", os.fspath(unwritable_cache))
    with pytest.raises(LoadError, match=r"file/cache cannot be written .* DJL_LLM_CACHE"):
        machine.cache_directory()
