"""A wheel with flash-attn's signature, from its installation to the model's logits."""

import logging
import sys
from dataclasses import replace
from functools import partial

import pytest

from tests.support import wheels
from tests.support.checkpoints import LLAMA_DESCENDANTS, write_model, write_mpt
from tests.support.driving import divergence_from, in_transformers, random_prompt
from tests.support.tools import variation
from utilities.errors import LoadError
from utilities.kernels.gpu.flash_wheels import remedy
from utilities.loading import backend_selection

pytestmark = pytest.mark.usefixtures("no_flash_attn")
PROMPTS = [random_prompt(35), random_prompt(7)]


@pytest.fixture
def load_automatically(load_on_gpu, gpu, monkeypatch):
    """As on an Ampere card, with nothing forced."""
    monkeypatch.setattr(backend_selection, "find_gpu", lambda _: replace(gpu, capability=(8, 0)))
    return partial(load_on_gpu, device_id=0, enforce_eager=True, max_rolling_batch_prefill_tokens=64)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_a_bundled_wheel_is_installed_selected_and_called(tmp_path, load_automatically, caplog):
    folder = write_mpt(tmp_path / "model")
    wheel = wheels.build(folder / "lib/extra_dependencies", wheels.WORKING)
    before = sorted(folder.rglob("*"))
    service = load_automatically(folder, model_dir=folder)
    assert wheel.name in service.backend.description
    assert not warnings(caplog)
    assert sorted(folder.rglob("*")) == before  # the model directory may be read-only

    calls = sys.modules["flash_attn"].CALLS
    calls.clear()
    assert divergence_from(in_transformers(folder), service, PROMPTS, new_tokens=2) < 1e-3
    assert calls == [[35, 7]] * 2  # once per layer, and never to decode


@pytest.mark.usefixtures("no_self_check")
def test_it_takes_a_window_and_every_chunk_of_a_prompt(tmp_path, load_automatically):
    folder = write_model(tmp_path / "model", LLAMA_DESCENDANTS["gemma3"])  # only its first layer has one
    wheels.build(tmp_path / "wheels", wheels.WORKING)
    service = load_automatically(folder, flash_attn_wheel_dir=tmp_path / "wheels", max_rolling_batch_prefill_tokens=30)
    calls = sys.modules["flash_attn"].CALLS
    calls.clear()
    assert divergence_from(in_transformers(folder), service, PROMPTS, new_tokens=2) < 1e-3
    assert calls == [[7, 23]] * 2 + [[12]] * 2  # the short prompt passes the long one, whose rest follows cached keys


def test_wrong_numbers_make_the_self_check_step_down(tmp_path, tiny_mpt, load_automatically, caplog):
    wheels.build(tmp_path, wheels.WORKING.replace("SLOPE_FACTOR = 1", "SLOPE_FACTOR = 0.8"))
    service = load_automatically(tiny_mpt, flash_attn_wheel_dir=tmp_path, dtype="fp16")
    assert service.backend.description.startswith("Triton")
    assert "flash-attn" not in service.backend.description
    (warning,) = warnings(caplog)
    assert "slower than flash_attn: it failed the self-check" in warning


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        variation("raise ImportError('undefined symbol: _ZN3c10')", "undefined symbol"),
        ("def flash_attn_varlen_func(*_, alibi_slopes=None, **__): raise RuntimeError('Ampere or newer')", "Ampere or"),
    ],
    ids=["on import", "on its first call"],
)
def test_a_wheel_that_raises_is_passed_over_with_its_reason(
    tmp_path, tiny_mpt, load_automatically, caplog, source, reason
):
    wheels.build(tmp_path, source)
    assert (
        "flash-attn"
        not in load_automatically(tiny_mpt, flash_attn_wheel_dir=tmp_path, dtype="fp16").backend.description
    )
    (warning,) = warnings(caplog)
    assert reason in warning


@pytest.mark.usefixtures("no_self_check")
def test_no_wheel_is_one_line_with_the_remedy(tmp_path, tiny_mpt, load_automatically, caplog):
    assert load_automatically(tiny_mpt, flash_attn_wheel_dir=tmp_path, dtype="fp16").backend.description[:6] == "Triton"
    (warning,) = warnings(caplog)
    assert remedy(tmp_path) in warning


def test_forcing_it_fails_when_it_cannot_be_had(tmp_path, tiny_mpt, load_automatically):
    with pytest.raises(LoadError, match=r"attention_backend=flash_attn is not available.*no wheel"):
        load_automatically(tiny_mpt, flash_attn_wheel_dir=tmp_path, attention_backend="flash_attn")
