import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import write_llama
from tests.support.driving import divergence, divergence_from, generate, in_transformers, load, random_prompt
from tests.support.weight_formats import BF16_BUILDS
from utilities.errors import LoadError

PROMPTS = [random_prompt(length, seed=length) for length in (1, 31, 300)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}

# These leave the tensors as they are, so each can also be shown to matter.
BEHAVIOURS = {
    "rope_theta": {"rope_theta": 500000.0},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": {**LLAMA3, **ORIGINAL}},
    "yarn": {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, **ORIGINAL}},
    "short window": {"model_type": "mistral", "sliding_window": 5},
    "window across pages": {"model_type": "mistral", "sliding_window": 70},
    "gelu": {"hidden_act": "gelu_pytorch_tanh"},
}
SHAPES = {
    "plain": {},
    "dynamic rope": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "no window": {"model_type": "mistral", "sliding_window": None},
    "a window that Llama does not have": {"sliding_window": 5},
    "llama 2": {"num_key_value_heads": 6},
    "one kv head": {"num_key_value_heads": 1},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "head_dim": {"head_dim": 112},
}
ENGLISH = [
    "The capital of France is",
    "<|im_start|>user\nWrite a haiku about the sea.<|im_end|>\n<|im_start|>assistant\n",
    "def fibonacci(n):\n",
    " ".join(f"On day {day} the ship sailed {day * 7 % 31} miles further from the harbour." for day in range(40)),
]


@pytest.mark.parametrize("variation", BEHAVIOURS | SHAPES)
def test_matches_transformers(tmp_path, backend, variation):
    folder = write_llama(tmp_path, **(BEHAVIOURS | SHAPES)[variation])
    service = load(folder, attention_backend=backend, dtype="fp32", max_rolling_batch_prefill_tokens=100)
    assert divergence_from(in_transformers(folder), service, PROMPTS) < 1e-8


@pytest.mark.parametrize("variation", BEHAVIOURS)
def test_dropping_an_option_would_be_caught(tmp_path, variation):
    right = in_transformers(write_llama(tmp_path / "with", **BEHAVIOURS[variation]))(PROMPTS[-1])
    wrong = in_transformers(write_llama(tmp_path / "without"))(PROMPTS[-1])
    assert divergence(right[-8:], wrong[-8:]) > 1e-3


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.variation)], indirect=True)
def test_smollm_matches_transformers_fp32(smollm, backend):
    service = load(smollm, attention_backend=backend)
    worst = divergence_from(
        in_transformers(smollm), service, list(map(service.vocabulary.encode, ENGLISH)), new_tokens=24
    )
    print(f"KL divergence on the {service.backend.description}: {worst:.1e}")
    multiplies_in_bf16 = any(name in service.backend.description for name in BF16_BUILDS)
    assert worst < (2e-3 if multiplies_in_bf16 else 1e-4)


@pytest.mark.variation  # of the comparison of logits
def test_smollm_in_fp32_gives_transformers_greedy_text(smollm):
    service, model = load(smollm, dtype="fp32"), AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    for prompt, penalties in zip(ENGLISH, [{}, {"repetition_penalty": 1.3}, {"no_repeat_ngram_size": 2}], strict=False):
        inputs = service.tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=32, **penalties)[
            0, inputs.input_ids.shape[1] :
        ]
        expected = service.tokenizer.decode(tokens, skip_special_tokens=True)
        assert generate(service, prompt, max_new_tokens=32, **penalties)["generated_text"] == expected


def test_longrope_with_its_original_length_in_its_own_section(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6, "factor": 8.0, **ORIGINAL}
    folder = write_llama(tmp_path, rope_scaling={"rope_type": "longrope", **factors})
    rope = load(folder).spec.ropes[0]
    assert rope.long_after == ORIGINAL["original_max_position_embeddings"]
    assert torch.allclose(rope.long_frequencies * 2, rope.frequencies)


def test_max_model_len_cannot_pass_the_trained_positions(tmp_path):
    with pytest.raises(LoadError, match=r"max_model_len is 2000.*1024"):
        load(write_llama(tmp_path), max_model_len=2000)


def test_linear_rope_reaches_its_scaled_length(tmp_path):
    folder = write_llama(tmp_path, max_position_embeddings=128, **BEHAVIOURS["linear rope"])
    assert divergence_from(in_transformers(folder), load(folder, dtype="fp32", max_model_len=512), PROMPTS) < 1e-8
    with pytest.raises(LoadError, match="only 512"):
        load(folder, max_model_len=513)
