"""Models that transformers runs for us, with our sampling, stops and streams."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from handlers.generic import GenericService
from tests.support import hosts
from tests.support.checkpoints import llama_config, write_llama, write_model, write_mpt
from tests.support.driving import (
    ask,
    chunks_for,
    divergence_from,
    generate,
    generated_by_transformers,
    in_transformers,
    load,
    random_prompt,
    token_ids,
)
from tests.support.saving import edit_json
from tests.support.tools import variation
from utilities.errors import LoadError
from utilities.fallback import dtype as transformers_dtype
from utilities.text.chat.conversation import Conversation

PROMPT = "Monday, Tuesday, Wednesday. My garden is green. " * 4
KINDS = {
    "mixture of experts": llama_config(model_type="granitemoeshared", num_local_experts=4, eos_token_id=0),
    "mixed windows": llama_config(
        model_type="cohere2", sliding_window=8, sliding_window_pattern=2, logit_scale=1.0, eos_token_id=0
    ),
    "recurrent": {"model_type": "mamba", "hidden_size": 32, "num_hidden_layers": 2},
    "no cache": {"model_type": "openai-gpt", "n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 200},
    "encoder-decoder": {"model_type": "t5", "d_model": 32, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 1},
}
REMOTE_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM
open(os.environ["MARK"], "w").close()
class NovelConfig(LlamaConfig):
    model_type = "novel"
class NovelModel(LlamaForCausalLM):
    config_class = NovelConfig
"""


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_gives_transformers_tokens_when_crowded(tmp_path, caplog, kind):
    folder = write_model(tmp_path, KINDS[kind])
    service = load(folder, max_rolling_batch_prefill_tokens=20, kv_cache_tokens=160, max_model_len=160)
    assert type(service) is GenericService
    assert "Using transformers" in caplog.text
    assert ("take turns" in caplog.text) == (kind in ("recurrent", "no cache", "encoder-decoder"))
    cases = [(PROMPT, {}), ("Friday", {"repetition_penalty": 1.5}), (PROMPT[:40], {"num_beams": 3})]
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda case: generate(service, case[0], max_new_tokens=12, **case[1]), cases))
    for (prompt, parameters), reply in zip(cases, replies, strict=True):
        prompt_ids = service.vocabulary.encode(prompt)
        oracle = {"use_cache": False} if kind in ("recurrent", "no cache") else {}
        assert [token_ids(reply)] == generated_by_transformers(
            folder, prompt_ids, max_new_tokens=12, **parameters, **oracle
        )


def test_a_hybrid_model_decodes_at_the_right_positions(tmp_path):
    mamba = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
    folder = write_model(tmp_path, llama_config(model_type="bamba", **mamba))
    details = generate(load(folder), PROMPT, decoder_input_details=True, max_new_tokens=4)["details"]
    ids = [token["id"] for token in details["prefill"] + details["tokens"]]
    expected = in_transformers(folder)(ids[:-1]).log_softmax(-1)[range(-4, 0), ids[-4:]]
    assert [token["log_prob"] for token in details["tokens"]] == pytest.approx(expected.tolist(), abs=1e-4)


def test_it_scores_a_prompt(tmp_path):
    folder = write_model(tmp_path, KINDS["mixture of experts"])
    prefill = generate(load(folder), PROMPT * 3, decoder_input_details=True, max_new_tokens=1)["details"]["prefill"]
    ids = [token["id"] for token in prefill]
    expected = in_transformers(folder)(ids).log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]]
    assert [token["log_prob"] for token in prefill[1:]] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def flan(flan_t5):
    return load(flan_t5)


@pytest.mark.parametrize("parameters", [{}, variation({"num_beams": 3})])
def test_flan_t5_gives_transformers_text(flan_t5, flan, parameters):
    for prompt in ("Translate to German: How old are you?", "Write a story about a fox."):
        (expected,) = generated_by_transformers(flan_t5, flan.tokenizer.encode(prompt), max_new_tokens=30, **parameters)
        text = generate(flan, prompt, **parameters)["generated_text"]
        assert text == flan.tokenizer.decode(expected, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_flan_t5_streams_stops_and_counts_lengths_on_the_decoder(flan):
    prompt = "Translate to German: How old are you?"
    whole = generate(flan, prompt)["generated_text"]
    assert hosts.joined(json.loads(each.data) for each in chunks_for(flan, {"inputs": prompt, "stream": True})) == whole
    assert generate(flan, prompt, stop=whole[5:8])["generated_text"] == whole[:5]
    assert generate(flan, prompt, max_length=3)["details"]["generated_tokens"] == 2  # and the decoder's start
    assert ask(flan, {"prompt": prompt, "max_tokens": 2})["usage"]["prompt_tokens"] == len(
        flan.tokenizer.encode(prompt)
    )
    assert "the limit is" in chunks_for(flan, {"inputs": "cat " * 3000})[0].data


def test_flan_t5s_encoder_gets_its_end_token_in_chat_too(flan):
    messages = [{"role": "user", "content": "Hi"}]
    rendered = flan.tokenizer.encode(flan.model_info.chat_template.render(Conversation(messages)))
    assert ask(flan, {"messages": messages, "max_tokens": 1})["usage"]["prompt_tokens"] == len(rendered)


def test_remote_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    folder, mark = write_llama(tmp_path / "model"), tmp_path / "ran"
    expected = token_ids(generate(load(folder, dtype="fp32"), "my garden", max_new_tokens=5))
    monkeypatch.setenv("MARK", str(mark))
    (folder / "novel.py").write_text(REMOTE_CODE)
    classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.NovelModel"}
    edit_config(folder, model_type="novel", auto_map=classes)
    with pytest.raises(LoadError, match=r"option\.trust_remote_code=true"):
        load(folder)
    assert not mark.exists()
    assert token_ids(generate(load(folder, trust_remote_code="true"), "my garden", max_new_tokens=5)) == expected
    assert mark.exists()


def test_a_quantized_checkpoint_is_served(tmp_path, caplog):
    folder = write_llama(tmp_path / "plain", hidden_size=384, intermediate_size=128)
    quantization = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, device_map="cpu")
    model.save_pretrained(tmp_path / "quantized")
    load(folder).tokenizer.save_pretrained(tmp_path / "quantized")
    service = load(tmp_path / "quantized", quantize="int4")
    assert "option.quantize has no effect on this model, because it is quantized already" in caplog.text
    assert "quant_method to 'bitsandbytes'" in caplog.text
    prompt = service.vocabulary.encode("my garden")
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=4)[0, len(prompt) :]
    assert token_ids(generate(service, "my garden", max_new_tokens=4)) == expected.tolist()


def test_a_quantization_config_that_is_null_is_as_good_as_none(tmp_path):
    folder = write_model(tmp_path, KINDS["mixed windows"])
    edit_json(folder / "config.json", quantization_config=None)
    assert load(folder, quantize="int8").backend.quantize == "int8"


def test_mpt_goes_to_transformers_only_if_its_class_has_the_whole_config(tmp_path):
    quantized = {"quantization_config": {"quant_method": "aqlm"}}
    with pytest.raises(LoadError, match="transformers cannot load"):  # it was tried, and AQLM's library is not here
        load(write_mpt(tmp_path, **quantized))
    with pytest.raises(LoadError, match="transformers cannot be trusted"):
        load(write_mpt(tmp_path, attn_config={"alibi_bias_max": 16}, **quantized))


def test_a_model_is_offloaded_to_disk_and_gives_the_same_tokens(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = write_llama(tmp_path / "model", num_hidden_layers=6)
    offloaded = load(folder, max_memory={"cpu": "400KB"}, offload_folder=tmp_path / "offload")
    assert re.search(r"Modules per device: .*\d on disk", caplog.text)
    assert token_ids(generate(offloaded, "my garden")) == token_ids(generate(load(folder, dtype="fp32"), "my garden"))


def test_missing_tensors_are_not_filled_with_noise(tmp_path):
    edit_config(write_model(tmp_path, KINDS["recurrent"]), num_hidden_layers=3)
    with pytest.raises(LoadError, match=r"lacks \d+ tensors of MambaForCausalLM"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("stored", "cpu_flags", "free_bytes", "option", "expected", "message"),
    [
        (torch.bfloat16, "avx2 avx512_fp16", 1e9, "auto", torch.float32, "Computing in fp32"),
        (torch.float16, "avx2 avx512_bf16", 1e9, "auto", torch.float32, "Computing in fp32"),
        (torch.bfloat16, "avx2", 5e5, "auto", torch.bfloat16, "Computing in bfloat16, which is slow"),
        (torch.bfloat16, "avx2 avx512_bf16", 1e9, "auto", torch.bfloat16, None),
        (torch.bfloat16, "avx2", 1e9, "bf16", torch.bfloat16, None),
    ],
)
def test_torch_computes_in_fp32_if_the_cpu_lacks_the_stored_type_and_has_room(
    tmp_path, monkeypatch, caplog, stored, cpu_flags, free_bytes, option, expected, message
):
    caplog.set_level(logging.INFO)
    (tmp_path / "cpuinfo").write_text(f"flags : {cpu_flags}")
    monkeypatch.setattr(transformers_dtype, "CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(transformers_dtype, "available_memory", lambda: free_bytes)
    service = load(
        write_model(tmp_path / "model", KINDS["mixed windows"], stored), dtype=option, attention_backend="torch"
    )
    assert service.backend.dtype == expected
    assert caplog.text.count("Computing in") == (1 if message else 0)
    assert message is None or message in caplog.text
    assert "take turns" not in caplog.text


def test_yarn_added_as_a_model_card_says_raises_the_limit(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    folder = write_model(tmp_path, llama_config(model_type="starcoder2", max_position_embeddings=64, rope_scaling=yarn))
    service = load(folder, dtype="fp32", max_model_len=256)
    assert divergence_from(in_transformers(folder), service, [random_prompt(200)]) < 1e-8
    with pytest.raises(LoadError, match="only 256"):
        load(folder, max_model_len=257)
