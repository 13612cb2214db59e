"""The whole engine on the Triton back end."""

import json
import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.support import driving
from tests.support.checkpoints import (
    LLAMA_DESCENDANTS,
    mpt_config,
    mpt_weights,
    write,
    write_layered_mpt,
    write_llama,
    write_model,
)
from tests.support.driving import divergence_from, generate, in_torch_backend, in_transformers, random_prompt, token_ids
from tests.support.hybrids import HYBRIDS, write_hybrid
from tests.support.tools import variation
from utilities.errors import LoadError
from utilities.kernels.gpu import rowwise
from utilities.kernels.gpu.gpu_info import INTERPRETER
from utilities.kernels.gpu.graphs import CudaGraphs
from utilities.loading import backend_selection
from utilities.model.parameters import tensor_shapes
from utilities.types import Generated, Request, Sampling, Stopping

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CROWDED = {"max_rolling_batch_prefill_tokens": 40, "kv_cache_tokens": 128, "max_model_len": 128}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each family's folder, and its logits from something that is not the Triton back end."""
    config = mpt_config(d_model=48, n_heads=3, no_bias=False, attn_config={"clip_qkv": 2, "qk_ln": True})
    mpt = write(tmp_path_factory.mktemp("mpt"), config, mpt_weights(config))
    llama = write_llama(tmp_path_factory.mktemp("llama"), model_type="mistral", sliding_window=40)
    return {
        "mpt": (mpt, in_torch_backend(mpt)),
        "llama": (llama, in_transformers(llama)),
    }


@pytest.fixture(scope="module", params=[variation("mpt"), "llama"])
def crowded(request, models, load_quickly):
    """In fp32, with so little room that prompts are chunked and sequences are preempted."""
    folder, oracle = models[request.param]
    return oracle, load_quickly(folder, dtype="fp32", async_scheduling=True, **CROWDED)


@pytest.mark.variation  # of the next, and of the attention kernel's own test
@settings(max_examples=3)
@given(lengths=st.lists(st.sampled_from([1, 2, 30, 31, 32, 33, 63, 64]), min_size=2, max_size=3, unique=True))
def test_ragged_batches_around_page_boundaries_match_the_reference(crowded, lengths):
    assert divergence_from(*crowded, [random_prompt(length, seed=length) for length in lengths], new_tokens=3) < 1e-7


def test_a_preempted_sequence_matches_the_reference(crowded):
    scheduler = crowded[1].engine.scheduler
    before = scheduler.preemptions
    assert divergence_from(*crowded, [random_prompt(63), random_prompt(31), random_prompt(30)], new_tokens=4) < 1e-7
    assert scheduler.preemptions > before


@pytest.mark.parametrize("family", ["mpt", "llama"])
def test_fp16_stays_close(models, load_quickly, family):
    folder, oracle = models[family]
    service = load_quickly(folder, enforce_eager=family == "mpt")
    assert service.backend.dtype == torch.float16
    assert divergence_from(oracle, service, [random_prompt(35), random_prompt(3)], new_tokens=3) < 1e-3


def test_a_hybrid_goes_on_from_a_snapshot_in_padded_steps_that_overlap(tmp_path, load_quickly):
    sizes = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    folder = write_hybrid(tmp_path, HYBRIDS["qwen3_5"] | sizes)
    service, oracle = (
        load_quickly(folder, dtype="fp32", async_scheduling=True, max_model_len=64),
        in_transformers(folder),
    )
    assert divergence_from(oracle, service, [random_prompt(34)], new_tokens=1) < 1e-7
    rows = driving.rows_computed(service)
    assert divergence_from(oracle, service, [random_prompt(35), (5,), (6, 7)], new_tokens=2) < 1e-7
    assert rows == [6, 3]


def test_layers_that_share_kv_or_reuse_an_input_match_the_reference(tmp_path, load_quickly):
    folder = write_layered_mpt(tmp_path)
    service = load_quickly(folder, dtype="fp32", **CROWDED)
    assert divergence_from(in_torch_backend(folder), service, [random_prompt(43), random_prompt(2)], 2) < 1e-7


@pytest.mark.variation  # of test_long_sequences.py, and of the kernel's test beside another window
def test_layers_with_a_window_free_their_pages_beside_one_without(tmp_path, load_quickly):
    folder = write_model(tmp_path, LLAMA_DESCENDANTS["gemma3"])
    options = CROWDED | {"kv_cache_tokens": 96, "async_scheduling": True}  # which is less than the longer prompt
    service = load_quickly(folder, dtype="fp32", **options)
    assert divergence_from(in_transformers(folder), service, [random_prompt(2), random_prompt(100)], 3) < 1e-7


def test_int8_with_a_hidden_size_that_does_not_fill_its_last_group(tmp_path, load_quickly):
    folder, options = write_llama(tmp_path, hidden_size=72), {"dtype": "fp32", "quantize": "int8"}
    ((_, actual),) = driving.trace(load_quickly(folder, **options), [random_prompt(3)], 1)
    ((_, expected),) = driving.trace(driving.load(folder, attention_backend="torch", **options), [random_prompt(3)], 1)
    assert driving.divergence(expected, actual) < 1e-7


def test_sampling_on_the_device_gives_the_hosts_tokens(crowded):
    parameters = {"temperature": 1.2, "top_p": 0.9, "repetition_penalty": 1.4, "seed": 3, "max_new_tokens": 5}
    on_the_host = driving.load(crowded[1].settings.model, attention_backend="torch")
    actual, expected = (token_ids(generate(each, "my garden", **parameters)) for each in (crowded[1], on_the_host))
    assert actual == expected


def test_a_wrong_kernel_fails_the_self_check(models, load_on_gpu, gpu, no_flash_attn, monkeypatch, caplog):
    activate = rowwise.activate
    monkeypatch.setattr(rowwise, "activate", lambda x, _, gated: activate(x, "relu", gated))
    with pytest.raises(LoadError, match=r"attention_backend=triton is not available.*self-check"):
        load_on_gpu(models["llama"][0], attention_backend="triton")
    monkeypatch.setattr(backend_selection, "find_gpu", lambda _: gpu)
    assert load_on_gpu(models["llama"][0], device_id=0).backend.description.startswith("torch")
    assert "slower than triton: it failed the self-check" in caplog.text


def test_a_kernel_that_raises_steps_down(tiny_mpt, load_on_gpu, gpu, no_flash_attn, monkeypatch, caplog):
    def no_image(*_):
        raise RuntimeError("no kernel image is available")

    monkeypatch.setattr(rowwise, "normalise", no_image)
    monkeypatch.setattr(backend_selection, "find_gpu", lambda _: replace(gpu, has_bf16=False))
    service = load_on_gpu(tiny_mpt, device_id=0)
    assert "slower than triton: it raised RuntimeError: no kernel image" in caplog.text
    assert len(token_ids(generate(service, "Monday", max_new_tokens=2, ignore_eos_token=True))) == 2


def test_bf16_becomes_fp16_on_a_card_without_it(tiny_mpt, load_on_gpu, gpu, monkeypatch, caplog):
    asked = []
    monkeypatch.setattr(
        backend_selection, "find_gpu", lambda index: asked.append(index) or replace(gpu, has_bf16=False)
    )
    assert load_on_gpu(tiny_mpt, device_id=3, attention_backend="torch").backend.dtype == torch.float16
    assert "has no bf16" in caplog.text
    assert set(asked) == {3}


@needs_a_gpu
def test_the_torch_back_end_on_the_gpu(models, load_on_gpu):
    folder, oracle = models["llama"]
    service = load_on_gpu(folder, attention_backend="torch", dtype="fp32")
    assert service.backend.device != INTERPRETER.device
    assert divergence_from(oracle, service, [random_prompt(70), random_prompt(3)]) < 1e-7


@needs_a_gpu
def test_torch_never_makes_a_step_wait_for_the_gpu(crowded):
    engine = crowded[1].engine
    engine.add(Request(random_prompt(5), Stopping(4), Sampling(temperature=1, repetition_penalty=1.2), logprobs=2))
    torch.cuda.set_sync_debug_mode("error")  # which allows the wait for an event
    try:
        events = [event for _ in range(5) for event in engine.step()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [type(event) for event in events] == [Generated] * 4


@needs_a_gpu
def test_a_spoiled_capture_leaves_the_gpu_usable(gpu):
    ones = torch.ones(4, device=gpu.device)
    with pytest.raises(RuntimeError):
        CudaGraphs().capture(lambda: ones.sum().item())
    large = torch.empty(1 << 28, device=gpu.device)
    reserved = torch.cuda.memory_reserved()
    del large
    torch.cuda.empty_cache()
    assert (ones.sum().item(), torch.cuda.memory_reserved() < reserved) == (4, True)


def test_beams_grammars_and_prompt_scores_are_the_hosts(crowded):
    on_the_host = driving.load(crowded[1].settings.model, attention_backend="torch")
    for parameters in (
        {"num_beams": 2},
        {"grammar": {"type": "regex", "value": "[a-f]+"}, "decoder_input_details": True},
    ):
        actual, expected = (
            generate(each, "my garden", max_new_tokens=3, **parameters) for each in (crowded[1], on_the_host)
        )
        assert token_ids(actual) == token_ids(expected)
    scores = [[token["log_prob"] for token in each["details"]["prefill"][1:]] for each in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_adapters_and_the_base_share_prefill_and_padded_decode_steps(crowded, tmp_path):
    """Against the torch back end, which other tests compare with peft."""
    service, generator = crowded[1], torch.Generator().manual_seed(0)
    on_the_host = driving.load(service.settings.model, attention_backend="torch")
    layers = {
        name: shape
        for name, shape in tensor_shapes(service.spec).items()
        if re.search(r"\.\d\.", name) and len(shape) == 2
    }
    for name, rank in [("narrow", 3), ("wide", 40)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank}))
        tensors = {
            layer.replace(".weight", f".lora_{part}.weight"): torch.randn(shape, generator=generator) * 0.1
            for layer, (outputs, inputs) in layers.items()
            for part, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]
        }
        save_file(tensors, tmp_path / name / "adapter_model.safetensors")
        for each in (service, on_the_host):
            each.adapters.begin(name, tmp_path / name).result()
    prompts, names = [random_prompt(length) for length in (19, 2, 5)], ["wide", None, "narrow"]
    for (_, actual), (_, expected) in zip(
        *(driving.trace(each, prompts, 2, names) for each in (service, on_the_host)), strict=True
    ):
        assert driving.divergence(expected, actual) < 1e-7
