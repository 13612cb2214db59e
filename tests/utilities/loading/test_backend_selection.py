import logging
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import write_mpt
from tests.support.driving import generate, load, token_ids
from tests.support.tools import QUICK_COMPILER, ROOT
from utilities.errors import LoadError, UnavailableError
from utilities.kernels.cpu import library, selection


@pytest.fixture(autouse=True)
def _as_in_a_new_process():
    """A process chooses its build once, and these tests change what there is to choose from."""
    selection._choose_library.cache_clear()
    yield
    selection._choose_library.cache_clear()


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """As in a bare model directory on a new machine."""
    monkeypatch.setattr(library, "PREBUILT", tmp_path / "nothing")
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", QUICK_COMPILER)
    return tmp_path / "cache"


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_workers_that_start_together_build_once(cpp, unbuilt):
    script = (
        "import logging, pathlib; logging.basicConfig(level='INFO'); from utilities.kernels.cpu import library;"
        "library.PREBUILT = pathlib.Path('nothing'); library.load_library()"
    )
    workers = [subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stderr=subprocess.PIPE) for _ in range(3)]
    logs = [worker.communicate()[1] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0, 0]
    assert sum(log.count(b"Building the C++ kernels") for log in logs) == 1
    assert len(list(unbuilt.glob("*.so"))) == 1


@pytest.mark.parametrize(("compiler", "remedy"), [("no-such-compiler", "Install g++"), ("false", "Set CXX")])
def test_without_a_compiler_torch_takes_over_and_says_so(cpp, unbuilt, tiny_mpt, monkeypatch, caplog, compiler, remedy):
    monkeypatch.setenv("CXX", compiler)
    service = load(tiny_mpt)
    assert service.backend.description.startswith("torch")
    (warning,) = warnings(caplog)
    assert "slower" in warning
    assert remedy in warning
    assert len(token_ids(generate(service, "Monday", max_new_tokens=3, ignore_eos_token=True))) == 3
    assert not list(unbuilt.glob("*.so"))


def cannot_be_built(_working):
    raise UnavailableError("g++ failed")


def packs_no_weights(working):
    return replace(working, pack_panels=lambda *_: None)


@pytest.mark.parametrize(("fault", "reason"), [(cannot_be_built, "g++ failed"), (packs_no_weights, "self-check")])
def test_a_build_that_fails_gives_way_to_the_next_and_says_so_once(cpp, tiny_mpt, monkeypatch, caplog, fault, reason):
    working = library.load_library()
    monkeypatch.setattr(selection, "usable_instruction_sets", lambda: [working.instruction_set, "NEWEST"])
    monkeypatch.setattr(selection, "load_library", lambda name: fault(working) if name == "NEWEST" else working)
    assert working.instruction_set in load(tiny_mpt).backend.description
    (warning,) = warnings(caplog)
    assert "slower than those for NEWEST" in warning
    assert reason in warning


def test_a_build_that_fails_is_not_compiled_again_for_each_part_of_a_load(cpp, tiny_mpt, monkeypatch):
    attempts = []
    monkeypatch.setattr(selection, "load_library", lambda name: cannot_be_built(attempts.append(name)))
    load(tiny_mpt)
    assert attempts == library.usable_instruction_sets()[::-1]


def test_without_avx2_torch_takes_over_unless_cpu_is_forced(tiny_mpt, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert load(tiny_mpt).backend.description.startswith("torch")
    assert "AVX2" in warnings(caplog)[0]
    with pytest.raises(LoadError, match=r"attention_backend=cpu.*AVX2"):
        load(tiny_mpt, attention_backend="cpu")


def test_auto_keeps_sixteen_bits_and_says_when_it_packs_fp32(cpp, tmp_path, tiny_mpt, caplog):
    caplog.set_level(logging.INFO)
    assert load(tiny_mpt).backend.dtype == torch.bfloat16
    assert "Packing" not in caplog.text
    assert load(write_mpt(tmp_path)).backend.dtype == torch.float16
    assert "option.dtype=fp32" in caplog.text
