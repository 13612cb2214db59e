import gc
import os
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from tests.support import checkpoints, driving
from tests.support.foundry import running_foundry
from tests.support.tools import ROOT, djl_engine, python_path, require
from utilities.checkpoint.files import locate
from utilities.kernels.cpu.library import usable_instruction_sets
from utilities.settings import Settings

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ["DJL_LLM_WEIGHT_CACHE_GB"] = "0"  # no test may use the user's own cache of rounded weights
os.environ["PYTHONPATH"] = python_path(os.environ.get("PYTHONPATH"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-hosts", action="store_true", help="run the whole contract, with both models, on every host")
    parser.addoption("--all-backends", action="store_true", help="check every family on the Triton back end too")
    parser.addoption("--all-variations", action="store_true", help="run the slow cases that differ little from others")


@pytest.fixture(scope="session")
def smollm():
    return locate(Settings(model_id=checkpoints.SMOLLM, revision=checkpoints.SMOLLM_REVISION))


@pytest.fixture(scope="session")
def gpt2():
    return locate(Settings(model_id=checkpoints.GPT2, revision=checkpoints.GPT2_REVISION))


@pytest.fixture(scope="session")
def flan_t5():
    return locate(Settings(model_id=checkpoints.FLAN_T5, revision=checkpoints.FLAN_T5_REVISION))


@pytest.fixture(scope="session")
def tiny_mpt(tmp_path_factory):
    config = checkpoints.mpt_config()
    weights = {name: tensor.bfloat16() for name, tensor in checkpoints.mpt_weights(config).items()}
    weights["transformer.wte.weight"][:2] *= 0.01  # its end tokens are never the likeliest, so its replies have text
    return checkpoints.write(tmp_path_factory.mktemp("mpt"), config, weights)


@pytest.fixture(scope="session")
def foundry():
    with running_foundry() as running:
        yield running


@pytest.fixture(scope="session")
def mpt_service(tiny_mpt):
    return driving.load(tiny_mpt)


@pytest.fixture(scope="session")
def smollm_service(smollm):
    return driving.load(smollm)


@pytest.fixture(scope="session")
def cpp():
    """The C++ back end can be had here."""
    if not usable_instruction_sets():
        pytest.skip("needs a processor with AVX2")
    require("g++")


@pytest.fixture(params=["cpu", "torch"])
def backend(request):
    if request.param == "cpu":
        request.getfixturevalue("cpp")
    return request.param


def backend_names(config):
    return ["cpu", "torch"] + ["triton"] * config.getoption("all_backends")


def backend_options(name):
    on_a_gpu = name == "triton" and torch.cuda.is_available()
    return {"attention_backend": name, "device_id": 0 if on_a_gpu else -1}


def pytest_generate_tests(metafunc):
    if "any_backend" in metafunc.fixturenames:
        metafunc.parametrize("any_backend", backend_names(metafunc.config), indirect=True)


@pytest.fixture
def any_backend(request):
    """The options that select it."""
    if request.param == "cpu":
        request.getfixturevalue("cpp")
    return backend_options(request.param)


@pytest.fixture
def every_backend(request, cpp):
    """The options that select each one, for a test whose oracle is too slow to run once for each."""
    return [backend_options(name) for name in backend_names(request.config)]


@pytest.fixture(scope="session")
def djl_python():
    sys.path.append(str(djl_engine() / "python"))
    import djl_python

    return djl_python


@pytest.fixture
def no_flash_attn(tmp_path, monkeypatch):
    """An empty cache, and a process that forgets the flash-attn that a test gives it."""
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("utilities.kernels.gpu.flash_attention._is_installed", lambda: False)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    yield tmp_path / "cache" / "flash-attn"
    sys.modules.pop("flash_attn", None)


@pytest.fixture
def no_self_check(monkeypatch):
    """Leave out the Triton back end's self-check where there is no GPU. In the interpreter it takes ten seconds."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("utilities.loading.backend_selection.check_backend", lambda *_: None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not (config.getoption("all_variations") or torch.cuda.is_available()):
        items[:] = [item for item in items if not item.get_closest_marker("variation")]
    # The kernels' tests take minutes to compile. If they came last, one worker would run them while the other waited.
    items.sort(key=lambda item: not item.path.is_relative_to(ROOT / "tests/utilities/kernels"))
    # Tests that share a server, or a module's fixtures, run in the same one of xdist's workers.
    for item in items:
        deployment = getattr(item, "callspec", None) and item.callspec.params.get("server")
        group = "-".join(deployment) if isinstance(deployment, tuple) else item.path.relative_to(ROOT).as_posix()
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def quick_garbage_collection():
    """Keep the collector off the million objects that the imports made. A full collection would take half a second."""
    gc.freeze()
    gc.set_threshold(2000)  # xdist's workers start with sitecustomize's, under which dropped models would pile up
    yield
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Keep Triton's interpreter from computing overflow checks that it discards. They take a quarter of its time."""
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        builder = interpreter.interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
