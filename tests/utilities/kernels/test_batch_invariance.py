"""A request's logits alone, and the same request's batched, chunked, preempted and on other thread counts."""

import pytest
import torch

from tests.gguf_files.record import HERE as GGUF_FILES
from tests.support.checkpoints import LLAMA_DESCENDANTS, write_llama, write_model, write_mpt
from tests.support.driving import divergence, load, random_prompt, trace
from tests.support.tools import variation

NEW_TOKENS = 40
PROMPTS = [
    random_prompt(length, seed=length) for length in (290, 1, 7, 31, 32, 33, 64, 95, 250, 2, 3, 5, 13, 17, 60, 40)
]
CIRCUMSTANCES = {
    "batched": {},
    "chunked": {"max_rolling_batch_prefill_tokens": 13},
    "token by token": {"max_rolling_batch_prefill_tokens": 1},
    "preempted": {"kv_cache_tokens": 416},
    "one thread": {"num_threads": 1},
    "more threads than cores": {"num_threads": 5},
}
MODELS = {
    "mpt": lambda folder: write_mpt(folder, torch.bfloat16, d_model=120, n_heads=3, attn_config={"qk_ln": True}),
    "mistral": lambda folder: write_llama(folder, torch.float16, model_type="mistral", sliding_window=50),
    "gemma2": lambda folder: write_model(folder, LLAMA_DESCENDANTS["gemma2"], torch.bfloat16),
    "granitemoe": lambda folder: write_model(folder, LLAMA_DESCENDANTS["granitemoe"], torch.bfloat16),
    "Q4_K_M": lambda _: GGUF_FILES / "q4_k_m.gguf",
}


def assert_same(backend, alone, together):
    for (tokens, logits), (other_tokens, other_logits) in zip(alone, together, strict=True):
        assert tokens == other_tokens
        if backend == "cpu":
            assert torch.equal(logits.view(torch.int32), other_logits.view(torch.int32))
        else:
            assert divergence(logits, other_logits) < 1e-8


@pytest.mark.parametrize(
    ("backend", "model", "quantize"),
    [
        *(("cpu", model, None) for model in MODELS),
        ("torch", "mistral", None),
        variation("torch", "mpt", None),
        ("cpu", "mistral", "int8"),
        ("cpu", "granitemoe", "int4"),
        variation("cpu", "mistral", "int4"),
        variation("cpu", "granitemoe", "int8"),
    ],
    indirect=["backend"],
)
def test_tiny_models(tmp_path, backend, model, quantize):
    folder, common = MODELS[model](tmp_path), {"attention_backend": backend, "quantize": quantize}
    service = load(folder, **common, enable_prefix_caching=False, speculative_tokens=0)
    alone = [trace(service, [prompt], NEW_TOKENS)[0] for prompt in PROMPTS]
    for circumstance, options in CIRCUMSTANCES.items():
        if backend == "cpu" or "num_threads" not in options:
            service = load(folder, **common, **options)
            assert_same(backend, alone, trace(service, PROMPTS, NEW_TOKENS))
            assert (service.engine.scheduler.preemptions > 0) == (circumstance == "preempted")


@pytest.mark.parametrize("backend", ["cpu", variation("torch")], indirect=True)
def test_smollm(smollm, backend):
    prompts = [random_prompt(length, seed=length) for length in (31, 60, 28, 30)]
    service = load(smollm, attention_backend=backend)
    alone = [trace(service, [prompt], 12)[0] for prompt in prompts]
    service = load(smollm, attention_backend=backend, max_rolling_batch_prefill_tokens=45, kv_cache_tokens=160)
    assert_same(backend, alone, trace(service, prompts, 12))
    assert service.engine.scheduler.preemptions > 0
