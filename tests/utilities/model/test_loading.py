import json
import os

import pytest
import torch
from safetensors.torch import save_file

from handlers.llama import LlamaService
from tests.support.checkpoints import mpt_config, mpt_weights, write, write_llama, write_mpt
from tests.support.driving import load, random_prompt, trace
from utilities.errors import LoadError


def logits_of(folder):
    return trace(load(folder), [random_prompt(20)], 2)[0][1]


def write_shards(folder, weights, name, save):
    (folder / "model.safetensors").unlink()
    stem, suffix = name.split(".")
    files = {tensor: f"{stem}-0000{number % 2 + 1}-of-00002.{suffix}" for number, tensor in enumerate(weights)}
    for file in set(files.values()):
        save({tensor: weights[tensor] for tensor in weights if files[tensor] == file}, folder / file)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    return folder / files["transformer.wte.weight"]


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards_load_like_one_file_and_damage_is_named(tmp_path, name, save):
    expected = logits_of(write_mpt(tmp_path))
    shard = write_shards(tmp_path, mpt_weights(mpt_config()), name, save)
    assert torch.equal(logits_of(tmp_path), expected)

    os.truncate(shard, shard.stat().st_size // 2)
    with pytest.raises(LoadError, match=f"{shard.name} is damaged"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(LoadError, match=f"lacks {shard.name}"):
        load(tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_mpt(tmp_path) / "model.safetensors").unlink()
    torch.save({"transformer.wte.weight": MakesAFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="more than tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("said", "stored", "complaint"),
    [
        ({"expansion_ratio": 2}, {}, r"up_proj.weight has shape \[256, 64\].*\[128, 64\]"),
        ({"no_bias": False}, {}, "no tensor .*bias"),
        ({}, {"no_bias": False}, "does not account for .*bias"),
        ({"n_layers": 1}, {}, "does not account for .*blocks.1"),
        ({"model_type": "novel"}, {}, "needs the Python code that it ships"),
    ],
)
def test_a_config_that_disagrees_with_the_tensors_is_refused(tmp_path, said, stored, complaint):
    with pytest.raises(LoadError, match=complaint):
        load(write(tmp_path, mpt_config(**said), mpt_weights(mpt_config(**stored))))


def test_weights_beyond_fp16_are_not_packed_to_it(tmp_path):
    weights = mpt_weights(mpt_config())
    weights["transformer.wte.weight"][3, 3] = -1e6
    with pytest.raises(LoadError, match=r"wte.*too large for fp16"):
        load(write(tmp_path, mpt_config(), weights), dtype="fp16")


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        ("config.json", "no config.json"),
        ("model.safetensors", "no weights"),
        ("tokenizer.json", "Add a tokenizer.json"),
    ],
)
def test_a_missing_file_is_named(tmp_path, file, complaint):
    (write_mpt(tmp_path) / file).unlink()
    with pytest.raises(LoadError, match=complaint):
        load(tmp_path)


def test_a_service_refuses_another_family(tiny_mpt):
    with pytest.raises(LoadError, match="LlamaService loads model_type llama or mistral"):
        LlamaService().initialize({"model_id": tiny_mpt})


def test_a_templated_prompt_gets_one_bos(tmp_path):
    vocabulary = load(write_llama(tmp_path)).vocabulary
    assert [prompt.count(1) for prompt in map(vocabulary.encode, ["hi", "<s>hi", "<s><s>hi"])] == [1, 1, 2]


def test_a_tied_table_loads_under_either_name_and_is_untied_if_they_differ(tmp_path, caplog):
    tied, untied = mpt_config(), mpt_config(tie_word_embeddings=False)
    weights = mpt_weights(tied)
    expected = logits_of(write(tmp_path, tied, weights))
    weights["lm_head.weight"] = weights["transformer.wte.weight"].clone()
    assert load(write(tmp_path, tied, weights)).spec.tied_head
    del weights["transformer.wte.weight"]
    assert torch.equal(logits_of(write(tmp_path, tied, weights)), expected)

    weights = mpt_weights(tied) | {"lm_head.weight": weights["lm_head.weight"].flip(0)}
    expected = logits_of(write(tmp_path, untied, weights))
    assert torch.equal(logits_of(write(tmp_path, tied, weights)), expected)
    assert "both are used" in caplog.text


def test_tokenizer_json_serves_where_the_config_names_a_class_of_its_own(tmp_path):
    file = write_mpt(tmp_path) / "tokenizer_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "tokenizer_class": "ReplitLMTokenizer"}))
    assert load(tmp_path).tokenizer.eos_token_id == 0
