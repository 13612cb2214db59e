"""A merged checkpoint against peft's unmerged model."""

import errno
import json
import logging
import os

import pytest
import torch

from tests.support.adapters import in_peft, write_adapter
from tests.support.checkpoints import GPT_SIZES, llama_config, write_llama, write_model, write_mpt
from tests.support.driving import divergence, divergence_from, generate, in_transformers, load, random_prompt, token_ids
from tests.support.tools import djl_llm
from utilities.errors import LoadError
from utilities.loading.model_source import merge

PROMPTS = [random_prompt(20)]
BASES = {
    "mpt": write_mpt,
    "llama": write_llama,
    "tied": lambda folder: write_llama(folder, tie_word_embeddings=True),
    "gpt2": lambda folder: write_model(folder, {"model_type": "gpt2", **GPT_SIZES}),
    "gemma": lambda folder: write_model(
        folder, llama_config(model_type="gemma", head_dim=16, tie_word_embeddings=True)
    ),
}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in BASES),
        ("llama", {"use_dora": True}),
        ("gpt2", {"use_dora": True}),
        ("gpt2", {"bias": "all"}),
        ("gpt2", {"lora_bias": True}),
        ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["lm_head", "model.norm"]}),
        ("tied", {"vocab_size": 320}),
        ("llama", {"vocab_size": 320, "modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
    ids=str,
)
def test_matches_peft_in_our_engine_and_in_transformers(tmp_path, monkeypatch, family, config):
    monkeypatch.setattr("utilities.checkpoint.writer.SHARD_BYTES", 100_000)
    base, merged = BASES[family](tmp_path / "base"), tmp_path / "merged"
    adapter = write_adapter(tmp_path / "adapter", base, **config)
    merge(adapter, base, merged)
    oracle = in_peft(adapter, base, config.get("vocab_size"))
    assert divergence(oracle(PROMPTS[0]), in_transformers(merged)(PROMPTS[0])) < 1e-8
    assert divergence(oracle(PROMPTS[0])[:, :307], in_transformers(base)(PROMPTS[0])) > 1e-4
    if family != "gemma":
        assert divergence_from(oracle, load(merged, dtype="fp32"), PROMPTS) < 1e-8


def test_gpt2_as_published_agrees_merged_and_unmerged(tmp_path, gpt2):
    """Its tensors lack the prefix that the adapter's names have."""
    adapter = write_adapter(tmp_path / "adapter", gpt2, target_modules=["c_attn"])
    merge(adapter, gpt2, tmp_path / "merged")
    unmerged = load(gpt2, dtype="fp32", adapters={"a": adapter})
    expected = token_ids(generate(unmerged, "My garden is", adapters="a"))
    assert token_ids(generate(load(tmp_path / "merged", dtype="fp32"), "My garden is")) == expected
    assert token_ids(generate(unmerged, "My garden is")) != expected


@pytest.fixture
def pair(tmp_path):
    base = write_llama(tmp_path / "base", torch.bfloat16)
    return write_adapter(tmp_path / "adapter", base), base


def test_the_command_keeps_the_type_and_never_overwrites_unasked(tmp_path, pair):
    out = tmp_path / "out"
    assert djl_llm("merge", pair[0], out, "--base", pair[1]).exit_code == 0
    assert load(out).backend.dtype == torch.bfloat16
    (out / "mine").touch()
    with pytest.raises(LoadError, match="--force"):
        djl_llm("merge", pair[0], out, "--base", pair[1])
    assert (out / "mine").exists()
    djl_llm("merge", pair[0], out, "--force", "--base", pair[1])
    assert not (out / "mine").exists()
    with pytest.raises(LoadError, match="in use"):
        djl_llm("merge", pair[0], pair[1], "--force", "--base", pair[1])


def test_a_failure_leaves_what_was_there(tmp_path, pair, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    merge(*pair, tmp_path / "out")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(LoadError, match="matches no tensor"):
        merge(pair[0], write_mpt(tmp_path.parent / f"{tmp_path.name}-other"), tmp_path / "new")
    monkeypatch.setattr("safetensors.torch.save_file", fill_the_disk)
    with pytest.raises(LoadError, match=r"was not written.*No space"):
        merge(*pair, tmp_path / "out", overwrite=True)
    assert sorted(tmp_path.rglob("*")) == before


def test_an_adapter_as_the_model_is_merged_once_and_again_when_it_changes(tmp_path, pair, monkeypatch, caplog):
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO)
    adapter, base = pair
    weights = adapter / "adapter_model.safetensors"

    def reply():
        return token_ids(generate(load(adapter, base_model=base, attention_backend="torch"), "hi"))

    first = reply()
    os.utime(weights, (0, 0))  # as in our own archives
    assert (reply(), caplog.text.count("Merging")) == (first, 1)
    size = weights.stat().st_size
    write_adapter(adapter, base, seed=1)
    os.utime(weights, (0, 0))
    assert weights.stat().st_size == size
    assert reply() != first


def test_the_adapters_own_template_wins_and_its_other_files_stay_behind(tmp_path, pair, monkeypatch):
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    adapter, base = pair
    (base / "chat_template.jinja").write_text("base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    (adapter / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "tuned"}))
    for content in ("[]", "[1]"):
        (adapter / "train_data.json").write_text(content)
        assert load(adapter, base_model=base, attention_backend="torch").tokenizer.chat_template == "tuned"
    (merged,) = (tmp_path / "cache/merged").glob("*/")
    assert not (merged / "train_data.json").exists()
    with pytest.raises(LoadError, match="in use"):
        djl_llm("package", adapter, adapter, "--force", f"-obase_model={base}")
