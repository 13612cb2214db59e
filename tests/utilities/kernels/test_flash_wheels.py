"""Choosing and installing flash-attn wheels, with the real pip."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.support import wheels
from tests.support.hosts import wait_until
from tests.support.tools import ROOT
from utilities.errors import UnavailableError
from utilities.kernels.gpu.flash_attention import load_flash_attention
from utilities.kernels.gpu.flash_wheels import Build, fitting_name, remedy, survey
from utilities.kernels.gpu.gpu_info import INTERPRETER
from utilities.kernels.interface import Attention

OURS = Build.of_this_torch()
FITTING = fitting_name().replace("<version>", "2.8.3")
PYTHON = f"cp3{sys.version_info.minor}"
WORKER = (
    "import logging, pathlib, sys; logging.basicConfig(level='INFO');"
    "from utilities.kernels.gpu.flash_wheels import install; print(install(pathlib.Path(sys.argv[1])))"
)


def load(folder, gpu=INTERPRETER):
    return load_flash_attention(gpu, torch.float16, [Attention(2, 2, 64, 1.0)], [folder])


def start_worker(wheel, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", WORKER, wheel]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, start_new_session=True, **pipes)


def folders_in(cache):
    return [path.name for path in cache.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("part", "other", "reason"),
    [
        (f"abi{OURS.abi}", "abi" + {"TRUE": "FALSE", "FALSE": "TRUE"}[OURS.abi], "cxx11abi"),
        (f"torch{OURS.torch}", "torch2.1", "torch 2.1"),
        (f"cu{OURS.cuda}", "cu118", "CUDA 11"),
        (PYTHON, "cp38", "another Python"),
        ("linux_", "win_", "platform"),
        ("2.8.3", "2.3.6", "ALiBi"),
        (f"-{PYTHON}-{PYTHON}", "", "not named like a wheel"),
    ],
)
def test_a_wrong_wheel_is_named_and_never_installed(tmp_path, no_flash_attn, part, other, reason):
    (tmp_path / FITTING.replace(part, other)).touch()
    with pytest.raises(UnavailableError, match=reason) as raised:
        load(tmp_path)
    assert remedy(tmp_path) in str(raised.value)
    assert not no_flash_attn.exists()


def test_the_newest_wheel_that_states_its_build_comes_first(tmp_path):
    names = [FITTING.replace("2.8.3", "2.10.0"), FITTING, "flash_attn-2.11.0-py3-none-any.whl"]
    for name in names:
        (tmp_path / name).touch()
    assert [wheel.name for wheel in survey([tmp_path]).fitting] == names


def test_a_t4_gets_no_wheel(tmp_path, no_flash_attn):
    wheels.build(tmp_path)
    with pytest.raises(UnavailableError, match=r"capability 8\.0, and Tesla T4 has 7\.5"):
        load(tmp_path, replace(INTERPRETER, name="Tesla T4", capability=(7, 5)))
    assert not no_flash_attn.exists()


def test_broken_wheels_leave_nothing_behind_and_the_next_is_tried(tmp_path, no_flash_attn):
    wheels.build(tmp_path, "raise ImportError('undefined symbol: _ZN3c10')", FITTING.replace("2.8.3", "2.9.2"))
    wheels.build(tmp_path, "import os; os.abort()", FITTING.replace("2.8.3", "2.9.1"))
    corrupt = wheels.build(tmp_path, name=FITTING.replace("2.8.3", "2.9.0"))
    corrupt.write_bytes(corrupt.read_bytes()[:200])
    with pytest.raises(UnavailableError, match=r"undefined symbol.*status -6.*cannot be installed") as raised:
        load(tmp_path)
    assert "\n" not in str(raised.value)
    assert not folders_in(no_flash_attn)
    assert "flash_attn" not in sys.modules

    for newer in tmp_path.glob("*2.9.[12]*"):
        newer.unlink()
    matching = wheels.build(tmp_path)
    assert load(tmp_path).source == str(matching)
    assert sys.modules["flash_attn"].__file__.startswith(str(no_flash_attn))


def test_four_workers_at_once_install_it_once(tmp_path, no_flash_attn):
    wheel = wheels.build(tmp_path)
    results = [worker.communicate() for worker in [start_worker(wheel) for _ in range(4)]]
    (installed,) = folders_in(no_flash_attn)
    assert [printed.strip() for printed, _ in results] == [str(no_flash_attn / installed)] * 4
    assert sum(log.count("Installing") for _, log in results) == 1


def test_an_install_that_is_killed_leaves_nothing_half_done(tmp_path, no_flash_attn):
    stall = "import os, time\nif mark := os.environ.get('STALL'):\n    open(mark, 'w')\n    time.sleep(100)\n"
    wheel = wheels.build(tmp_path, stall + wheels.SIGNATURE_ONLY)
    worker = start_worker(wheel, STALL=str(tmp_path / "stalled"))
    wait_until((tmp_path / "stalled").exists)
    os.killpg(worker.pid, signal.SIGKILL)
    worker.communicate()
    (draft,) = folders_in(no_flash_attn)
    assert draft.startswith("draft-")

    assert load(tmp_path).source == str(wheel)
    (installed,) = folders_in(no_flash_attn)
    assert not installed.startswith("draft-")
