"""How a GPU's memory is shared out, and what is said when it runs short. None of it touches a device."""

from dataclasses import replace

import pytest
import torch

from handlers.cli.diagnosis import ORDINARY_MODEL
from tests.support.driving import load, rows_computed
from utilities.engine.capacity import Footprint, Memory, plan_capacity
from utilities.engine.measurement import run_largest_steps
from utilities.errors import LoadError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.kernels.interface import Attention
from utilities.kernels.reference import TorchBackend
from utilities.model.spec import LayerSpec
from utilities.settings import Settings

GB = 10**9
MPT_7B = replace(
    ORDINARY_MODEL,
    layers=[LayerSpec(Attention(32, 32, 128, 1.0))] * 32,
    hidden_size=4096,
    mlp_size=16384,
    vocab_size=50432,
    max_positions=65536,
)
CUDA = TorchBackend(torch.device("cuda", 0), torch.float16)
A10_WITH_THE_WEIGHTS = Memory(free=10 * GB, total=24 * GB)


def cache_bytes(**options):
    pages = plan_capacity(Settings(**options), Footprint.of(MPT_7B, CUDA), A10_WITH_THE_WEIGHTS).pages
    return pages * sum(map(CUDA.page_bytes, MPT_7B.caches))


def test_the_cache_takes_what_the_utilization_leaves(caplog):
    assert 5 * GB < cache_bytes() < 10 * GB - 2.4 * GB
    assert cache_bytes() - cache_bytes(gpu_memory_utilization=0.8) == pytest.approx(2.4 * GB, rel=0.01)
    assert "fewer than one sequence of 65536" in caplog.text


@pytest.mark.parametrize(
    ("gigabytes", "options", "sequences", "min_cache_tokens"),
    [(24, {"max_rolling_batch_size": 256}, 256, 25_000), (24, {}, 100, 25_000), (80, {}, 256, 400_000)],
)
def test_llama_3_8b_gets_a_batch_and_a_cache_that_suit_the_card(gigabytes, options, sequences, min_cache_tokens):
    layers = [LayerSpec(Attention(32, 8, 128, 1.0))] * 32
    spec = replace(MPT_7B, layers=layers, mlp_size=14336, vocab_size=128256, max_positions=8192)
    weights_and_context = 16.06 * GB + 0.4 * GB
    memory = Memory(free=int(gigabytes * GB - weights_and_context), total=gigabytes * GB)
    capacity = plan_capacity(Settings(**options), Footprint.of(spec, CUDA), memory)
    assert sequences <= capacity.sequences <= 256
    assert capacity.pages * PAGE_TOKENS > min_cache_tokens


@pytest.mark.parametrize(("options", "decodes"), [({}, 4), ({"max_model_len": 40}, 2)])
def test_the_step_that_is_measured_fills_the_limits(tiny_mpt, options, decodes):
    limits = {"max_rolling_batch_size": 5, "max_rolling_batch_prefill_tokens": 100, "kv_cache_tokens": 2048}
    service = load(tiny_mpt, **limits, **options)
    rows = rows_computed(service)
    runner, capacity = service.engine.runner, service.engine.capacity
    size = service.vocabulary.size
    assert run_largest_steps(runner.forward, capacity, runner.sample_kernel, size) == size
    assert rows == [decodes + 100] * 2


def test_it_takes_no_more_than_a_full_batch_can_use():
    assert cache_bytes(max_model_len=1024, max_rolling_batch_size=2) == 2048 * 2 * 32 * 4096 * 2


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"max_model_len": 65536}, "lower option.max_model_len"),
        ({"gpu_memory_utilization": 0.5}, "Raise option.gpu_memory_utilization"),
        ({"kv_cache_tokens": 50000}, r"only \d+ fit"),
    ],
)
def test_too_little_memory_names_the_option(options, advice):
    with pytest.raises(LoadError, match=advice):
        cache_bytes(**options)


@pytest.mark.parametrize(
    ("stage", "advice"), [("load_matrix", "Lower option.dtype"), ("new_cache", "Lower option.gpu_memory_util")]
)
def test_running_out_of_memory_at_load_says_what_to_lower(tiny_mpt, monkeypatch, stage, advice):
    def allocate(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TorchBackend, stage, allocate)
    with pytest.raises(LoadError, match=advice):
        load(tiny_mpt, dtype="fp32", attention_backend="torch")
