"""The text model inside a multimodal checkpoint, against transformers' class for the whole model."""

import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import CONFIG_MAPPING, AutoTokenizer

from tests.support.checkpoints import (
    GEMMA_4_LARGE,
    LLAMA_DESCENDANTS,
    NEWER_FAMILIES,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN_VISION,
    llama_config,
)
from tests.support.driving import divergence, divergence_from, generate, load, random_prompt, trace
from tests.support.hybrids import HYBRIDS
from tests.support.saving import edit_json, load_model, log_probs, save_model, wrapped
from utilities.checkpoint.multimodal import WRAPPERS
from utilities.checkpoint.reader import Checkpoint
from utilities.checkpoint.tokenizer import load_tokenizer
from utilities.errors import LoadError
from utilities.loading.model_source import merge

PROMPTS = [random_prompt(20)]
TEXT_MODELS = {
    "gemma3_text": LLAMA_DESCENDANTS["gemma3"],
    "cohere2": llama_config(model_type="cohere2", sliding_window=9, sliding_window_pattern=2, tie_word_embeddings=True),
    "lfm2": llama_config(model_type="lfm2", layer_types=["conv", "full_attention"], tie_word_embeddings=True),
    "gemma4_text": NEWER_FAMILIES["gemma4 e2b"],
    "gemma4_unified_text": GEMMA_4_LARGE | {"model_type": "gemma4_unified_text"},
    "qwen3_5_text": HYBRIDS["qwen3_5"],
    "qwen3_5_moe_text": HYBRIDS["qwen3_5_moe"],
    "qwen3_vl_text": QWEN3_VL,
    "qwen3_vl_moe_text": QWEN3_VL_MOE,
}
VISION_MODELS = {
    "gemma4": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "position_embedding_size": 16}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4},
    "gemma4_unified": {"patch_size": 4, "mm_embed_dim": 72, "mm_posemb_size": 16, "output_proj_dims": 72},
    "qwen3_5": QWEN_VISION,
    "qwen3_5_moe": QWEN_VISION,
    "qwen3_vl": QWEN_VISION,
    "qwen3_vl_moe": QWEN_VISION,
}


def save_wrapper(folder, model_type, **changes):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {model_type}")
    text_type = WRAPPERS[model_type]
    text_config = TEXT_MODELS.get(text_type) or llama_config(model_type=text_type)
    config = wrapped(model_type, text_config | {"pad_token_id": 0}, VISION_MODELS.get(model_type), **changes)
    return save_model(folder, config)


def logits_of(model):
    return torch.no_grad()(lambda tokens: model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0])


def write_adapter(folder, base, target_modules):
    """Save a random adapter of the whole model, and return the function that gives its logits in peft."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=target_modules, init_lora_weights=False)
    model = peft.get_peft_model(load_model(base), config).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits_of(model)


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_is_served(tmp_path, caplog, model_type):
    service = load(save_wrapper(tmp_path, model_type), dtype="fp32")
    assert (service.spec is None) == (model_type == "aya_vision")
    details = generate(service, "My garden is green. " * 3, max_new_tokens=3, decoder_input_details=True)["details"]
    tokens = details["prefill"] + details["tokens"]
    expected = log_probs(load_model(tmp_path), [token["id"] for token in tokens])
    assert [token["log_prob"] for token in tokens[1:]] == pytest.approx(expected, abs=1e-4)
    is_text_only = f"Only the text model of this {model_type} checkpoint is served" in caplog.text
    assert is_text_only == (service.engine.images is None)


def test_it_loads_under_the_names_that_transformers_has_in_memory(tmp_path):
    model = load_model(save_wrapper(tmp_path, "mistral3"))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (tmp_path / "model.safetensors").unlink()  # transformers may still have it mapped
    save_file(tensors, tmp_path / "model.safetensors")
    assert divergence_from(logits_of(model), load(tmp_path, dtype="fp32"), PROMPTS) < 1e-8


@pytest.mark.parametrize("transposed", [True, False], ids=["as published", "as in memory"])
def test_qwen3_vls_experts_load_either_way_round(tmp_path, transposed):
    model = load_model(save_wrapper(tmp_path, "qwen3_vl_moe"))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name in (name for name in tensors if ".experts." in name):
        if (tensors[name].shape[1] == 72) != (transposed == name.endswith("gate_up_proj")):
            tensors[name] = tensors[name].mT.contiguous()
    (tmp_path / "model.safetensors").unlink()  # transformers may still have it mapped
    save_file(tensors, tmp_path / "model.safetensors")
    service = load(tmp_path, dtype="fp32")
    assert service.spec.blocks[0][1].transposed == transposed
    assert divergence_from(logits_of(model), service, PROMPTS) < 1e-8


def test_a_tokenizer_that_names_no_class_has_the_defaults_of_the_wrappers(tmp_path):
    """transformers has no tokenizer for `qwen3_vl_text`."""
    (save_wrapper(tmp_path, "qwen3_vl") / "tokenizer_config.json").write_text("{}")
    for tokenizer in (AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(Checkpoint(tmp_path))):
        assert tokenizer.eos_token == "<|endoftext|>"


def test_the_wrappers_end_tokens_hold(tmp_path):
    edit_json(save_wrapper(tmp_path, "gemma3") / "config.json", eos_token_id=[5, 6])
    assert {5, 6} <= load(tmp_path).vocabulary.end_ids


def test_an_adapter_that_also_covers_the_vision_tower_is_served_and_merged(tmp_path):
    base, adapter = save_wrapper(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    oracle = write_adapter(adapter, base, ["q_proj", "down_proj"])
    assert divergence(oracle(PROMPTS[0]), logits_of(load_model(base))(PROMPTS[0])) > 1e-4

    ((tokens, logits),) = trace(load(base, dtype="fp32", adapters={"mine": adapter}), PROMPTS, 2, ["mine"])
    assert divergence(oracle(tokens[:-1])[-2:], logits) < 1e-8

    merge(adapter, base, tmp_path / "merged")
    expected = peft.PeftModel.from_pretrained(load_model(base), adapter).merge_and_unload()
    torch.testing.assert_close(load_model(tmp_path / "merged").state_dict(), expected.state_dict())


def test_a_merge_keeps_the_towers_layers_that_are_numbered_like_those_with_a_shared_cache(tmp_path, monkeypatch):
    monkeypatch.setitem(VISION_MODELS["gemma4"], "num_hidden_layers", 3)  # the text model's cache is shared from 2 on
    base, adapter = save_wrapper(tmp_path / "base", "gemma4"), tmp_path / "adapter"
    write_adapter(adapter, base, ["k_proj.linear", "v_proj.linear"])
    merge(adapter, base, tmp_path / "merged")
    expected = peft.PeftModel.from_pretrained(load_model(base), adapter).merge_and_unload()
    torch.testing.assert_close(load_model(tmp_path / "merged").state_dict(), expected.state_dict())


def test_an_adapter_of_a_tied_embedding_is_merged(tmp_path):
    base = save_model(tmp_path / "base", wrapped("llava", llama_config(tie_word_embeddings=True)))
    oracle = write_adapter(tmp_path / "adapter", base, ["embed_tokens"])
    merge(tmp_path / "adapter", base, tmp_path / "merged")
    assert divergence_from(oracle, load(tmp_path / "merged", dtype="fp32"), PROMPTS) < 1e-8
    assert divergence(oracle(PROMPTS[0]), logits_of(load_model(tmp_path / "merged"))(PROMPTS[0])) < 1e-8


def test_an_adapter_of_the_vision_tower_alone_is_refused(tmp_path):
    base = save_wrapper(tmp_path / "base", "gemma3")
    write_adapter(tmp_path / "adapter", base, ["fc1"])
    with pytest.raises(LoadError, match="only the layers that read images"):
        load(base, adapters={"mine": tmp_path / "adapter"})


def test_a_wrapper_that_changes_how_text_is_read_is_refused(tmp_path):
    save_model(tmp_path, wrapped("paligemma", llama_config(model_type="gemma", head_dim=16)))
    with pytest.raises(LoadError, match=r"model_type 'paligemma'.*gemma3"):
        load(tmp_path)
