"""Checkpoints saved by the latest transformers mean the same under the oldest that we support.

One process of that version serves them all, because its imports are slow. To check another version, set
`OLDER_PYTHON` to a Python that has it. Which checkpoints are refused then differs.
"""

import json
import os
import re
import subprocess

import pytest
import transformers
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from handlers.services.contract import Encoder
from handlers.services.discovery import import_families
from tests.support import tokenizers
from tests.support.checkpoints import (
    GPT_SIZES,
    LLAMA_DESCENDANTS,
    LONGROPE,
    NEWER_FAMILIES,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN_VISION,
    llama_config,
)
from tests.support.hybrids import HYBRIDS
from tests.support.saving import edit_json, keep_only_sentencepiece, load_model, log_probs, save_model, wrapped
from tests.support.tools import ROOT, lmi_python
from tests.support.version_worker import AWKWARD_TEXTS, TEXT, observe

THETA = {"rope_theta": 50.0}  # no family's default, so a version that missed it would give other results
SIZES = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 2}
LLAMA = llama_config(**THETA)
del LLAMA["rms_norm_eps"]  # several families lack the key, and would be warned of it
SHORT = {"factor": 4.0, "original_max_position_embeddings": 256}
YARN = {"rope_type": "yarn", **SHORT}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 16.0, **SHORT}
LINEAR = {"rope_type": "linear", "factor": 4.0}
MIXED_WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"], "pad_token_id": 0}
GEMMA3 = LLAMA_DESCENDANTS["gemma3"] | THETA | {"rope_scaling": LINEAR}
MISTRAL = LLAMA | {"model_type": "mistral", "head_dim": 16, "sliding_window": 9}
COHERE2 = LLAMA | MIXED_WINDOWS | {"model_type": "cohere2", "logit_scale": 1.0, "tie_word_embeddings": True}
GPT_OSS = LLAMA | MIXED_WINDOWS | {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 4}
PHIMOE = LLAMA | {"model_type": "phimoe", "num_local_experts": 4, "sliding_window": 1024}
PHI3_LONG = LLAMA_DESCENDANTS["phi3"] | {"original_max_position_embeddings": 128, "rope_scaling": LONGROPE}
LLAMA_LONGROPE = LONGROPE | {"factor": 32.0, "original_max_position_embeddings": 32}
GRANITE_HYBRID = llama_config(
    model_type="granitemoehybrid",
    layer_types=["mamba", "attention"],
    position_embedding_type="rope",
    mamba_n_heads=4,
    mamba_d_state=8,
    mamba_chunk_size=16,
    shared_intermediate_size=32,
    **THETA,
)
T5 = {"model_type": "t5", "d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "decoder_start_token_id": 1}


def olmo3(local, full):
    rope_parameters = {"sliding_attention": local, "full_attention": full}
    return LLAMA | MIXED_WINDOWS | {"model_type": "olmo3", "rope_parameters": rope_parameters}


TUNED = {
    **{name: config | THETA for name, config in LLAMA_DESCENDANTS.items()},
    "llama": LLAMA,
    "llama with llama3": LLAMA | {"rope_scaling": LLAMA3},
    "llama with yarn": LLAMA | {"rope_scaling": YARN},
    "llama with linear": LLAMA | {"rope_scaling": LINEAR},
    "granite with yarn": LLAMA_DESCENDANTS["granite"] | THETA | {"rope_scaling": YARN},
    "olmo2 with yarn": LLAMA_DESCENDANTS["olmo2"] | THETA | {"rope_scaling": YARN},
    "gemma3 with linear": GEMMA3,
    "phi3 with longrope": PHI3_LONG | THETA,
    "phi3 with partial rope": LLAMA_DESCENDANTS["phi3"] | {"partial_rotary_factor": 0.5},
    "llama with longrope": LLAMA | {"rope_scaling": LLAMA_LONGROPE},
    "mistral": MISTRAL,
    "olmo3": olmo3(local=THETA, full=THETA),
    "olmo3 with yarn": olmo3(local=THETA, full=THETA | YARN),
    "gpt_oss": GPT_OSS,
    "glm4_moe": NEWER_FAMILIES["glm4_moe"],
    "qwen3_vl_moe wrapper": wrapped("qwen3_vl_moe", QWEN3_VL_MOE | THETA, QWEN_VISION),
    "qwen3_vl wrapper": wrapped("qwen3_vl", QWEN3_VL | THETA, QWEN_VISION),
    "qwen2": LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 16},
    "gpt2": {"model_type": "gpt2", **GPT_SIZES},
    "gptj": {"model_type": "gptj", "rotary_dim": 8, **GPT_SIZES},
    "gpt_neox": {"model_type": "gpt_neox", "intermediate_size": 100, "rotary_pct": 0.5, "rotary_emb_base": 50, **SIZES},
    "falcon": {"model_type": "falcon", **THETA, **SIZES},
    "bloom": {"model_type": "bloom", "n_embed": 96, "n_head": 6, "n_layer": 2},
    "mpt": {"model_type": "mpt", "d_model": 96, "n_heads": 6, "n_layers": 2},
    "granitemoehybrid": GRANITE_HYBRID,
    **{name: HYBRIDS[name] for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2")},
    "gemma3 wrapper": wrapped("gemma3", GEMMA3, mm_tokens_per_image=4),
    "mistral3 wrapper": wrapped("mistral3", MISTRAL),
}
FALLBACK = {
    "starcoder2": LLAMA | {"model_type": "starcoder2", "rope_scaling": YARN},
    "stablelm": LLAMA | {"model_type": "stablelm", "partial_rotary_factor": 0.5},
    "phimoe": PHIMOE,
    "t5": T5,
    "flan-t5": T5 | {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"},
    "mt5": T5 | {"model_type": "mt5"},
    "phi with a head of its own": LLAMA | {"model_type": "phi", "tie_word_embeddings": True},
    "opt with a head of its own": {"model_type": "opt", "ffn_dim": 100, "word_embed_proj_dim": 96, **SIZES},
    "aya_vision wrapper": wrapped("aya_vision", COHERE2),
}
WITH_OWN_HEAD = ("flan-t5", "mt5", "phi with a head of its own", "opt with a head of its own")
# transformers 4 cannot say these. Each has the key that its refusal names.
REFUSED = {
    "a base for each type of layer": (olmo3(local={"rope_theta": 20.0}, full=THETA), "rope_parameters"),
    "a window that its cache gets wrong": (PHIMOE | {"sliding_window": 9}, "sliding_window"),
    "another SwiGLU": (GPT_OSS | {"swiglu_alpha": 0.5}, "swiglu_alpha"),
    "LongRoPE's own factor": (PHI3_LONG | {"rope_scaling": LONGROPE | {"attention_factor": 2.0}}, "attention_factor"),
}
# Other ways in which older versions and model cards spell the RoPE of the cases above.
RESPELLED = {
    "olmo3 as 4.57 saves it": ("olmo3 with yarn", THETA | {"rope_scaling": YARN}),
    "olmo3 as 5.5 saves it": ("olmo3", {"rope_parameters": {"rope_type": "default", **THETA}}),
    "gemma3 with a scaling named by type": (
        "gemma3 with linear",
        THETA | {"rope_local_base_freq": 100.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "granite with a scaling named by type": ("granite with yarn", THETA | {"rope_scaling": {"type": "yarn", **SHORT}}),
    "longrope as 4.57 saves it": ("llama with longrope", THETA | {"rope_scaling": LLAMA_LONGROPE}),
}
TEMPLATES = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}


def respell_rope(folder, spelling):
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | spelling))


def save_tokenizer_cases(root):
    """Save a checkpoint for each kind of tokenizer, and return a function for each that gives its right token ids."""
    oracles = {}

    folder = save_model(root / "extra special tokens", LLAMA)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=["<extra>"], chat_template=TEMPLATES)
    tokenizer.save_pretrained(folder)
    oracles[folder.name] = tokenizer.encode

    folder = save_model(root / "borrowed class", LLAMA)  # as DeepSeek's checkpoints are
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", add_bos_token=True)
    byte_level = Tokenizer.from_file(str(folder / "tokenizer.json"))
    oracles[folder.name] = lambda text: [0, *byte_level.encode(text).ids]

    folder = save_model(root / "BOS in tokenizer.json", LLAMA)
    backend, special_tokens = tokenizers.sentencepiece()
    PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens).save_pretrained(folder)
    oracles[folder.name] = lambda text: backend.encode(text).ids

    folder = save_model(root / "tokenizer.model alone", LLAMA)
    processor = keep_only_sentencepiece(folder)
    oracles[folder.name] = lambda text: processor.encode(text, add_bos=True)
    return oracles


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def tokenizer_oracles(root):
    return save_tokenizer_cases(root)


@pytest.fixture(scope="module")
def observed(root, tokenizer_oracles):
    """What the older transformers made of each checkpoint."""
    for name, config in (TUNED | FALLBACK).items():
        save_model(root / name, config, has_own_head=name in WITH_OWN_HEAD)
    for name, (config, _) in REFUSED.items():
        save_model(root / name, config)
    edit_json(save_model(root / "added yarn", TUNED["qwen3"]) / "config.json", rope_scaling=YARN)
    save_model(root / "saved yarn", TUNED["qwen3"] | {"rope_scaling": YARN})
    for name, (saved, spelling) in RESPELLED.items():
        respell_rope(save_model(root / name, (TUNED | FALLBACK)[saved]), spelling)
    edit_json(save_model(root / "unknown key", FALLBACK["stablelm"]) / "config.json", novel_setting=2)
    edit_json(save_model(root / "newer type", LLAMA) / "config.json", model_type="novel")
    save_model(root / "newer tensors", LLAMA | {"model_type": "cohere", "use_qk_norm": True})
    edit_json(root / "newer tensors/config.json", use_qk_norm=False)

    python = os.environ.get("OLDER_PYTHON") or lmi_python()
    subprocess.run([python, "-m", "tests.support.version_worker", root], cwd=ROOT, check=True)
    return {folder.name: json.loads((folder / "observed.json").read_text()) for folder in root.iterdir()}


def largest_difference(folder, seen):
    """Compare what the older version served with the latest transformers' own model, on the same tokens."""
    assert "error" not in seen, seen["error"]
    expected = log_probs(load_model(folder), seen["ids"], source=seen["encoded"][0])
    return max(abs(ours - theirs) for ours, theirs in zip(seen["log_probs"], expected, strict=True))


def test_every_tuned_family_is_covered():
    not_in_the_older = {"litgpt", "lfm2_moe", "nemotron_h"}
    not_in_the_older |= {"gemma4_text", "gemma4_unified_text", "mellum", "minimax_m2", "ministral3"}
    covered = {config.get("text_config", config)["model_type"] for config in TUNED.values()}
    generating = {model_type for model_type, family in import_families().items() if not issubclass(family, Encoder)}
    assert generating - not_in_the_older <= covered


@pytest.mark.parametrize("name", TUNED | FALLBACK)
def test_the_log_probabilities_are_those_of_the_latest(root, observed, record_property, name):
    difference = largest_difference(root / name, observed[name])
    record_property("largest_difference", difference)
    assert difference < 1e-4
    assert observed[name]["is_tuned"] == (name in TUNED)
    assert "does not know" not in observed[name]["log"]


def test_yarn_added_beside_rope_parameters_keeps_their_base(root, observed):
    assert largest_difference(root / "saved yarn", observed["added yarn"]) < 1e-4


@pytest.mark.parametrize("name", RESPELLED)
def test_an_older_spelling_of_rope_means_the_same_under_both_versions(root, observed, name):
    saved, _ = RESPELLED[name]
    assert largest_difference(root / saved, observed[name]) < 1e-4
    assert largest_difference(root / saved, observe(root / name)) < 1e-4


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_older_version_cannot_say_is_refused_by_name(observed, name):
    assert re.match(rf"config\.json \w+ [\w ]*{REFUSED[name][1]}.*Install a newer", observed[name]["error"])


def test_tensors_that_the_older_version_would_drop_are_refused(observed):
    assert "k_norm.weight, which transformers" in observed["newer tensors"]["error"]


def test_a_failure_names_the_version_that_saved_the_checkpoint(observed):
    assert f"transformers {transformers.__version__} saved it" in observed["newer type"]["error"]


def test_a_key_that_the_older_version_does_not_know_is_named(observed):
    assert "novel_setting" in observed["unknown key"]["log"]


@pytest.mark.parametrize(
    "name", ["extra special tokens", "borrowed class", "BOS in tokenizer.json", "tokenizer.model alone"]
)
def test_the_tokens_are_those_that_the_files_describe(observed, tokenizer_oracles, name):
    assert observed[name]["encoded"] == [tokenizer_oracles[name](text) for text in AWKWARD_TEXTS]
    assert observed[name]["decoded"] == TEXT


def test_extra_special_tokens_and_named_templates_are_kept(observed):
    assert "<extra>" in observed["extra special tokens"]["special_tokens"]
    assert observed["extra special tokens"]["templates"] == list(TEMPLATES.values())
