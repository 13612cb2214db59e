"""MPT beside transformers, and as a service. test_mpt_options.py compares each of its options with llm-foundry."""

import json

import pytest
from transformers import MptConfig, MptForCausalLM

from handlers.mpt import MptService
from tests.support import tokenizers
from tests.support.checkpoints import VOCAB_SIZE, randomised, write_mpt
from tests.support.driving import chunks_for, divergence_from, generate, in_transformers, load, random_prompt
from utilities.errors import LoadError
from utilities.model.positions import alibi_slopes

PROMPTS = [random_prompt(length, seed=length) for length in (1, 31, 300)]


@pytest.mark.parametrize(
    "changes",
    [{}, {"d_model": 60, "n_heads": 6}, {"attn_config": {"clip_qkv": 1.0}}, {"attn_config": {"softmax_scale": 0.6}}],
)
def test_matches_transformers_where_its_class_is_right(tmp_path, backend, changes):
    folder = write_mpt(tmp_path, **changes)
    service = load(folder, attention_backend=backend, dtype="fp32")
    assert divergence_from(in_transformers(folder), service, PROMPTS) < 1e-9


def test_loads_what_transformers_saves(tmp_path):
    model = MptForCausalLM(MptConfig(d_model=64, n_heads=4, n_layers=2, vocab_size=VOCAB_SIZE))
    model.load_state_dict(randomised({name: each.shape for name, each in model.named_parameters()}), strict=False)
    model.save_pretrained(tmp_path)
    tokenizers.save(tokenizers.byte_level, tmp_path)
    assert divergence_from(in_transformers(tmp_path), load(tmp_path, dtype="fp32"), PROMPTS) < 1e-9


def test_the_keys_that_older_transformers_saved_in_attn_config_are_named_and_passed_over(tmp_path, caplog):
    added = {"model_type": "", "_name_or_path": "", "return_dict": True, "long_forgotten": 1}
    service = load(write_mpt(tmp_path / "saved", attn_config=added), dtype="fp32")
    assert "they have no effect: long_forgotten." in caplog.text
    assert divergence_from(in_transformers(write_mpt(tmp_path / "plain")), service, PROMPTS) < 1e-9


def test_slopes_for_six_heads():
    assert alibi_slopes(6, 8).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]


def test_the_environment_extends_alibi_past_max_seq_len(tmp_path, monkeypatch):
    monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", "400")
    service = load(write_mpt(tmp_path / "short", max_seq_len=64), dtype="fp32")
    assert divergence_from(in_transformers(write_mpt(tmp_path / "long", max_seq_len=400)), service, PROMPTS) < 1e-9
    (chunk,) = chunks_for(service, {"inputs": "a", "parameters": {"max_new_tokens": 400}})
    assert "limit is 400" in chunk.data


def test_the_environment_can_only_shorten_learned_positions(tmp_path, monkeypatch):
    folder = write_mpt(tmp_path, attn_config={"alibi": False}, max_seq_len=64)
    monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", "40")
    assert load(folder).engine.capacity.context == 40
    for value, complaint in [("65", "only 64 learned positions"), ("many", "integer")]:
        monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", value)
        with pytest.raises(LoadError, match=f"MAXIMUM_INPUT_SEQUENCE_LENGTH.*{complaint}"):
            load(folder)


def test_the_environment_extends_rope_only_as_far_as_its_scaling(tmp_path, monkeypatch):
    rope = {"rope": True, "rope_impl": "hf", "rope_hf_config": {"type": "linear", "factor": 2.0}}
    folder = write_mpt(tmp_path, attn_config=rope, max_seq_len=64)
    monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", "128")
    assert load(folder).engine.capacity.context == 128
    monkeypatch.setenv("MAXIMUM_INPUT_SEQUENCE_LENGTH", "129")
    with pytest.raises(LoadError, match="only 128 RoPE positions"):
        load(folder)


def test_pad_falls_back_to_eos(mpt_service):
    assert mpt_service.tokenizer.pad_token == "<|endoftext|>"


def test_the_end_of_a_chat_turn_ends_generation(mpt_service):
    end_of_turn = mpt_service.tokenizer.convert_tokens_to_ids("<|im_end|>")
    details = generate(mpt_service, "Monday", logit_bias={end_of_turn: 100})["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("eos_token", 1)


def test_loads_from_the_model_directory_without_its_code_or_the_network(tmp_path, monkeypatch):
    folder = write_mpt(tmp_path)
    for module in ("configuration_mpt", "modeling_mpt", "tokenization_mpt"):
        (folder / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tokenizer_config = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer_config["auto_map"] = {"AutoTokenizer": ["tokenization_mpt.Tokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("the network was used"))
    service = MptService()
    service.initialize({"model_dir": str(folder)})
    assert generate(service, "Monday", max_new_tokens=3, ignore_eos_token=True)["details"]["generated_tokens"] == 3
    assert not (tmp_path / "ran").exists()
