import json

import pytest

from tests.support import wheels
from tests.support.checkpoints import mpt_config
from tests.support.tools import djl_llm
from utilities.kernels.gpu.flash_wheels import fitting_name


def test_without_a_model_it_shows_the_machine_and_the_back_end():
    result = djl_llm("doctor")
    assert result.exit_code == 0, result.output
    for fact in ("usable cores", "transformers", "would fit", "the fastest that works"):
        assert fact in result.stdout


def test_it_names_the_wheel_and_the_back_end_and_sizes_the_model(tiny_mpt, tmp_path, no_flash_attn, no_self_check):
    pytest.importorskip("triton")
    wheel = wheels.build(tmp_path, wheels.WORKING)
    options = ["attention_backend=flash_attn", f"flash_attn_wheel_dir={tmp_path}", "enforce_eager=true"]
    report = json.loads(djl_llm("doctor", tiny_mpt, "--json", *(f"-o{option}" for option in options)).stdout)
    assert report["flash_attn_wheel"]["would_fit"] == fitting_name()
    assert report["flash_attn_wheel"]["best_match"] == str(wheel)
    assert wheel.name in report["backend"]["description"]
    assert report["model"]["fits"]
    assert report["model"]["kv_bytes_per_token"] == 2 * 2 * 64 * 2
    assert report["model"]["weight_bytes"] == pytest.approx((tiny_mpt / "model.safetensors").stat().st_size, rel=0.01)


def test_a_model_that_does_not_fit_needs_only_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(mpt_config(d_model=256, n_layers=1, vocab_size=10**10)))
    result = djl_llm("doctor", tmp_path)
    assert result.exit_code == 1
    assert "GB of free memory. They take 5120.0 GB" in result.stdout
