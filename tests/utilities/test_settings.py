import pytest

from tests.support.driving import load
from utilities.errors import LoadError
from utilities.loading.unused_options import report_overridden_variables, report_unused_options
from utilities.settings import Settings


@pytest.mark.parametrize(
    ("spellings", "meaning"),
    [
        ("fp32 float32 torch.float FP32", "float32"),
        ("fp16 torch.float16 half", "float16"),
        ("bf16 torch.bfloat16", "bfloat16"),
    ],
)
def test_dtype_takes_djl_and_torch_spellings(spellings, meaning):
    assert {Settings.from_properties({"dtype": spelling}).dtype for spelling in spellings.split()} == {meaning}


@pytest.mark.parametrize(
    ("key", "value", "limit"),
    [
        ("dtype", "int8", "bf16"),
        ("max_rolling_batch_size", "0", "greater than 0"),
        ("attention_backend", "x", "'torch'"),
    ],
)
def test_a_bad_option_is_named_with_its_limit(key, value, limit):
    with pytest.raises(LoadError, match=rf"option\.{key}: .*{limit}.*got '{value}'"):
        Settings.from_properties({key: value})


def test_options_without_effect_are_reported(caplog, monkeypatch):
    monkeypatch.setenv("OPTION_ROLLING_BATCH", "vllm")
    monkeypatch.setenv("OPTION_DTYPE", "bf16")
    properties = {"quantize": "awq", "pipeline_parallel_degree": 4, "task": "text-generation", "gpu.maxWorkers": "1"}
    properties |= {"rolling_batch": "disable", "dtype": "bf16", "entryPoint": "model.py"}
    report_unused_options(properties)
    report_overridden_variables(properties)
    assert Settings.from_properties(properties).quantize is None
    reported = [record.getMessage().split()[0] for record in caplog.records]
    assert reported == ["option.quantize", "option.pipeline_parallel_degree", "OPTION_ROLLING_BATCH"]


def test_the_kv_cache_must_hold_one_request(tiny_mpt, caplog):
    assert load(tiny_mpt, kv_cache_tokens=64).engine.capacity.context == 64
    assert "option.kv_cache_tokens" in caplog.text
    with pytest.raises(LoadError, match=r"holds 64 tokens.*of 100"):
        load(tiny_mpt, kv_cache_tokens=64, max_model_len=100)
    with pytest.raises(LoadError, match="fit in memory"):
        load(tiny_mpt, kv_cache_tokens=10**15)


def test_in_djls_mpi_mode_no_device_does_not_mean_the_cpu(monkeypatch):
    from_djl = {"model_dir": "/model", "device_id": "-1"}
    assert Settings.from_properties(from_djl).device_id == -1
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    assert Settings.from_properties(from_djl).device_id is None
