"""A checkpoint's head for multi-token prediction computes what transformers' does, and only ever saves steps."""

import shutil
from itertools import count
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import CONFIG_MAPPING

from handlers.packaging import contents
from handlers.packaging.targets import DJL
from tests.support.adapters import write_adapter
from tests.support.driving import divergence, generate, load, random_prompt, rows_computed, trace
from tests.support.mtp import WITH_HEADS, head_in_transformers, record_guesses, write_with_good_head, write_with_head
from tests.support.ranks import on_threads
from tests.support.saving import edit_json, rewrite_tensors
from utilities.engine import capacity, draft_model
from utilities.engine.capacity import Footprint
from utilities.kernels.batch import PAGE_TOKENS
from utilities.model import weight_cache
from utilities.model.parameters import weight_bytes

LIMITS = {"max_model_len": 160, "max_rolling_batch_size": 4, "num_threads": 1}
LONG = {"max_position_embeddings": 1 << 18}


def worst_divergence(oracle, guesses):
    assert max(map(len, guesses.values())) > 1  # so some followed from the head's own hidden state
    return max(
        divergence(oracle(known, [token for token, _ in made[:-1]]), torch.cat([logits for _, logits in made]))
        for known, made in guesses.items()
    )


@pytest.mark.parametrize("family", WITH_HEADS)
def test_each_head_matches_transformers_in_chunks_and_from_cached_prefixes(cpp, tmp_path, monkeypatch, family):
    if WITH_HEADS[family][0]["model_type"] not in CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {family}")
    oracle = head_in_transformers(write_with_head(tmp_path, family), family)
    service = load(tmp_path, dtype="fp32", max_rolling_batch_prefill_tokens=40, speculative_tokens=2, **LIMITS)
    guesses = record_guesses(service, monkeypatch)
    for prompt in (random_prompt(53), random_prompt(40) + random_prompt(9, seed=1)):
        trace(service, [prompt], 6)
    assert len({known[:49] for known in guesses}) == 2
    assert worst_divergence(oracle, guesses) < 1e-7


def package(model, folder, **options):
    """Return the checkpoint that a package of this one has."""
    scratch, saved = folder / "scratch", folder / "saved"
    scratch.mkdir(), saved.mkdir()
    with mock.patch.object(contents, "_code_files", dict):  # which would compile for every processor
        files = contents.list_contents({"model_id": str(model), **options}, DJL, [], scratch)
    for name, file in files.items():
        if name.startswith(DJL.checkpoint_prefix):
            shutil.copy(file, saved)
    return saved


@pytest.fixture(scope="module")
def model(cpp, tmp_path_factory):
    return write_with_good_head(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(model):
    return load(model, speculative_tokens=0, **LIMITS)


@pytest.fixture(scope="module")
def drafting(model):
    return load(model, **LIMITS)


def assert_same_bits(plain, service, prompts, new_tokens, adapters=None):
    traces = (trace(each, prompts, new_tokens, adapters) for each in (plain, service))
    for (tokens, logits), (same_tokens, same_logits) in zip(*traces, strict=True):
        assert tokens == same_tokens
        assert torch.equal(logits, same_logits)


@pytest.mark.parametrize("parameters", [{}, {"temperature": 0.7, "repetition_penalty": 1.2, "seed": 1}], ids=str)
def test_by_default_the_reply_is_the_same_in_fewer_steps(plain, drafting, parameters):
    steps, parameters = rows_computed(drafting), parameters | {"max_new_tokens": 40, "min_new_tokens": 40}
    parameters["frequency_penalty"] = 2.0  # so that prompt lookup has nothing to copy
    assert generate(drafting, "a", **parameters) == generate(plain, "a", **parameters)
    assert len(steps) < 22
    pool = drafting.engine.draft_model.kv_cache.pool
    assert pool.free == pool.size


def test_the_guesses_are_the_same_bits_after_preemption_beside_an_adapter_and_a_prompt_that_starts_otherwise(
    cpp, tmp_path, monkeypatch
):
    model = write_with_head(tmp_path / "model", "glm4_moe")
    options = LIMITS | {"adapters": {"a": write_adapter(tmp_path / "adapter", model)}, "speculative_tokens": 12}
    text = random_prompt(60)
    prompts, adapters = [text, text, (0, *text[1:])], [None, "a", None]
    alone, crowded = load(model, enable_prefix_caching=False, **options), load(model, kv_cache_tokens=224, **options)
    expected, actual = record_guesses(alone, monkeypatch), record_guesses(crowded, monkeypatch)
    monkeypatch.setattr(draft_model, "FORGIVEN_MISSES", 100)
    for prompt, adapter in zip(prompts, adapters, strict=True):
        trace(alone, [prompt], 12, [adapter])
    assert_same_bits(load(model, **options | {"speculative_tokens": 0}), crowded, prompts, 12, adapters)
    assert crowded.engine.scheduler.preemptions > 0
    assert len(actual) > 20
    for known, ((_, logits), *_) in actual.items():
        assert any(torch.equal(logits, each) for _, each in expected[known])


def test_a_batch_that_would_wait_too_long_never_runs_it(drafting, monkeypatch):
    batches = []
    monkeypatch.setattr(drafting.engine.draft_model, "_forward", batches.append)
    trace(drafting, [random_prompt(5, seed) for seed in range(3)], 6)
    assert not batches


def test_it_backs_off_when_its_guesses_fail(cpp, tmp_path, monkeypatch):
    service = load(write_with_head(tmp_path, "qwen3_5"), **LIMITS)
    guesses = record_guesses(service, monkeypatch)
    trace(service, [random_prompt(5)], 100)
    assert 4 <= len(guesses) < 15


@pytest.mark.parametrize(("cost", "backs_off"), [(0.1, False), (0.7, True)])
def test_a_head_that_is_right_every_other_time_backs_off_only_if_it_is_dear(drafting, monkeypatch, cost, backs_off):
    head, turns = drafting.engine.draft_model, count()
    guess = head.guess

    def spoil_every_other(*arguments):
        result = guess(*arguments)
        return result._replace(token=result.token ^ next(turns) % 2, logprob=-9.0)

    monkeypatch.setattr(head, "cost", cost)
    monkeypatch.setattr(head, "guess", spoil_every_other)
    generate(drafting, "a", max_new_tokens=100, min_new_tokens=100, frequency_penalty=2.0)
    assert (next(turns) < 35) == backs_off


def test_on_every_back_end(model, plain, any_backend):
    service = load(model, **LIMITS | {"max_model_len": 32, "speculative_tokens": 2} | any_backend)
    assert trace(service, [(5, 6, 7)], 5)[0][0] == trace(plain, [(5, 6, 7)], 5)[0][0]
    assert service.engine.scheduler.draft_tokens.accepted > 0


def test_an_int4_package_keeps_it(model, tmp_path):
    saved = package(model, tmp_path, quantize="int4")
    service = load(saved, quantize="int4", **LIMITS)
    assert service.spec.format_of("mtp.fc.weight").bits == 4
    assert_same_bits(load(saved, quantize="int4", speculative_tokens=0, **LIMITS), service, [(5, 6, 7)], 12)
    assert service.engine.scheduler.draft_tokens.accepted > 3


def test_its_experts_may_be_stacked_where_the_models_are_not(cpp, tmp_path, monkeypatch):
    def stack(tensors):
        def take(part):
            return torch.stack([tensors.pop(f"{experts}.{number}.{part}_proj.weight") for number in range(5)])

        experts = "mtp.layers.0.mlp.experts"
        gate_up, down = torch.cat([take("gate"), take("up")], dim=1), take("down")
        return tensors | {f"{experts}.gate_up_proj": gate_up, f"{experts}.down_proj": down}

    oracle = head_in_transformers(write_with_head(tmp_path, "qwen3_next"), "qwen3_next")
    service = load(rewrite_tensors(tmp_path, stack), dtype="fp32", **LIMITS)
    guesses = record_guesses(service, monkeypatch)
    trace(service, [random_prompt(5)], 5)
    assert worst_divergence(oracle, guesses) < 1e-7


def test_its_weights_its_cache_and_the_hidden_states_count_in_the_memory_budget(model, plain, drafting, monkeypatch):
    own = sum(tensor.numel() for name, tensor in load_file(model / "model.safetensors").items() if "mtp." in name)
    assert weight_bytes(drafting.spec, 1) - weight_bytes(plain.spec, 1) == own
    without, with_head = (Footprint.of(each.spec, each.backend).page_bytes for each in (plain, drafting))
    assert with_head - without == PAGE_TOKENS * 72 * 2
    monkeypatch.setattr(capacity, "available_memory", lambda: 400 * with_head)
    engine = load(model, max_model_len=1024).engine
    head_bytes = engine.draft_model.capacity.pages * without  # it has one layer with attention, as the model has
    head_bytes += round(own * plain.backend.float_weight_bytes)
    assert engine.capacity.pages == (400 * with_head - head_bytes) // 2 // with_head


@pytest.mark.parametrize("option", ["max_model_len", "kv_cache_tokens", None])
def test_it_is_left_out_if_the_model_needs_its_memory(model, tmp_path, monkeypatch, caplog, option):
    monkeypatch.setattr(capacity, "available_memory", lambda: 2 << 20)
    folder = shutil.copytree(model, tmp_path / "long")
    edit_json(folder / "config.json", **LONG)
    alone = load(folder, speculative_tokens=0, num_threads=1).engine.capacity
    options = {"max_model_len": alone.context, "kv_cache_tokens": 2 * alone.context}
    service = load(folder, num_threads=1, **{option: options[option]} if option else {})
    assert service.engine.capacity.context >= alone.context
    assert (service.spec.mtp, service.engine.draft_model) == (None, None)
    assert "left out, since the KV cache needs the memory" in caplog.text


def test_it_says_what_it_takes_from_a_long_context(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(capacity, "available_memory", lambda: 64 << 20)
    edit_json(shutil.copytree(model, tmp_path, dirs_exist_ok=True) / "config.json", **LONG)
    alone = load(tmp_path, speculative_tokens=0, num_threads=1).engine.capacity.context
    caplog.clear()
    engine = load(tmp_path, num_threads=1).engine
    assert engine.draft_model
    assert engine.capacity.context < alone
    assert f"would allow {alone} tokens per request" in caplog.text
    assert caplog.text.count("so the limit per request is") == 1


def test_starts_with_and_without_it_share_the_rounded_weights(model, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "MIN_BYTES", 0)
    monkeypatch.setattr(weight_cache, "cache_directory", lambda: tmp_path)
    monkeypatch.setattr(weight_cache, "weight_cache_limit", lambda: 1 << 30)
    first, second = (load(model, quantize="int4", speculative_tokens=tokens, **LIMITS) for tokens in (0, 5))
    assert len(list(tmp_path.glob("weights/*.matrices"))) == 1
    assert_same_bits(first, second, [(5, 6, 7)], 12)
    assert second.engine.scheduler.draft_tokens.accepted > 3


def test_options_that_leave_it_out(model, plain, monkeypatch, caplog):
    assert (plain.spec.mtp, plain.engine.draft_model) == (None, None)
    replaced = load(model, speculative_draft_model=model, **LIMITS)
    assert (replaced.spec.mtp, type(replaced.engine.draft_model)) == (None, draft_model.DraftModel)
    assert "left out" not in caplog.text
    with on_threads(monkeypatch, model, 2) as split:
        assert trace(split, [(5, 6, 7)], 5)[0][0] == trace(plain, [(5, 6, 7)], 5)[0][0]
    assert caplog.text.count("is left out, since it does not run on several ranks") == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda name, tensor: None if "layers.2." in name else tensor, None),
        (lambda name, tensor: None if "hnorm" in name else tensor, "model.layers.2.hnorm.weight"),
        (lambda name, tensor: tensor.repeat(2, 1) if "2.mlp.gate.w" in name else tensor, "model.layers.2.mlp.gate"),
        (lambda name, tensor: tensor.to(torch.float8_e4m3fn) if "eh_proj" in name else tensor, "eh_proj.weight is"),
        (lambda name, tensor: tensor * 1e9 if "2.self_attn.k_proj.w" in name else tensor, "too large for fp16"),
    ],
    ids=["absent", "incomplete", "with more experts", "in another format", "too large"],
)
def test_a_checkpoint_loads_without_a_head_that_is(tmp_path, caplog, change, named):
    def apply(tensors):
        return {name: new for name, tensor in tensors.items() if (new := change(name, tensor)) is not None}

    folder = rewrite_tensors(write_with_head(tmp_path / "model", "glm4_moe"), apply)
    service = load(package(folder, tmp_path), **LIMITS)
    assert (service.spec.mtp, service.engine.draft_model) == (None, None)
    reasons = [message for message in caplog.messages if "left out" in message]
    assert [named in reason for reason in reasons] == ([True] if named else [])


def test_a_head_in_a_format_that_we_lack_does_not_hand_the_model_to_transformers(model, tmp_path, caplog):
    saved = shutil.copytree(model, tmp_path / "saved")
    edit_json(saved / "config.json", quantization_config={"quant_method": "compressed-tensors"})
    rewrite_tensors(saved, lambda tensors: tensors | {"mtp.fc.weight_scale": torch.ones(1)})
    assert load(saved, **LIMITS).spec.mtp is None
    assert "left out: our kernels cannot tell which of its config_groups mtp.fc is in" in caplog.text
