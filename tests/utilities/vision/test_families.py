"""Images in each multimodal family, against transformers' class for the whole model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from handlers.services.vision import VISION_FAMILIES
from tests.support.driving import divergence, load
from tests.support.saving import edit_json
from tests.support.vision import CHECKPOINTS, in_transformers, random_image, request_with, run
from utilities.checkpoint.multimodal import is_image_tensor
from utilities.checkpoint.reader import Checkpoint
from utilities.engine.capacity import Footprint
from utilities.kernels.batch import PAGE_TOKENS
from utilities.vision.modules import load_image_modules

VARIATIONS = ("smolvlm", "qwen3_vl_moe", "qwen3_5_moe")
NAMES = [pytest.param(name, marks=[pytest.mark.variation] * (name in VARIATIONS)) for name in CHECKPOINTS]


def worst_divergence(folder, requests, outcomes):
    oracle = in_transformers(folder)
    pairs = zip(requests, outcomes, strict=True)
    return max(divergence(oracle(request, outcome.tokens), outcome.logits) for request, outcome in pairs)


def test_every_family_is_tested():
    assert {model_type for model_type, *_ in CHECKPOINTS.values()} == VISION_FAMILIES.keys()


@pytest.mark.parametrize("name", NAMES)
def test_images_give_transformers_logits_alone_and_beside_text(checkpoint, cpp, name):
    """Chunks of 20 tokens end inside the images."""
    options = {"dtype": "fp32", "max_rolling_batch_prefill_tokens": 20, "enable_prefix_caching": False}
    service = load(checkpoint(name), **options)
    first, second = random_image(name), random_image(name, seed=1)
    requests = [request_with(5, first, 3, second, 6), request_with(30), request_with(second, 2)]
    together = run(service.engine, requests)
    assert worst_divergence(checkpoint(name), requests, together) < 1e-8
    (alone,) = run(service.engine, requests[:1])
    assert torch.equal(alone.logits, together[0].logits)


@pytest.mark.parametrize("name", ["qwen3_vl", pytest.param("gemma4 31b", marks=pytest.mark.variation)])
def test_on_every_back_end(checkpoint, any_backend, no_self_check, name):
    requests = [request_with(2, random_image(name), 2, new_tokens=2), request_with(3, new_tokens=2)]
    service = load(checkpoint(name), dtype="fp32", **any_backend)
    assert worst_divergence(checkpoint(name), requests, run(service.engine, requests)) < 1e-6


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("idefics3", {}, 1e-4),
        pytest.param("qwen3_vl", {}, 1e-4, marks=pytest.mark.variation),
        ("llava", {"quantize": "int8"}, 1e-2),
    ],
)
def test_fewer_bits_stay_close(checkpoint, cpp, name, options, limit):
    requests, folder = [request_with(2, random_image(name), 2)], checkpoint(name)
    service = load(folder, **options)
    assert 1e-10 < worst_divergence(folder, requests, run(service.engine, requests)) < limit


@pytest.mark.variation
def test_on_two_ranks(checkpoint, cpp):
    requests, folder = [request_with(2, random_image("qwen3_vl"), 2), request_with(9)], checkpoint("qwen3_vl")
    service = load(folder, dtype="fp32", tensor_parallel_degree=2)
    try:
        assert worst_divergence(folder, requests, run(service.engine, requests)) < 1e-8
    finally:
        service.close()


@pytest.mark.parametrize("name", [pytest.param("qwen3_vl", marks=pytest.mark.variation), "gemma3"])
def test_text_has_the_same_bits_as_with_images_turned_off(checkpoint, cpp, name):
    services = load(checkpoint(name)), load(checkpoint(name), limit_mm_per_prompt="image=0")
    assert [service.engine.images is None for service in services] == [False, True]
    (on,), (off,) = (run(service.engine, [request_with(40)]) for service in services)
    assert torch.equal(on.logits, off.logits)


def test_loading_a_tower_leaves_the_default_type_of_other_threads_alone(checkpoint, tmp_path, monkeypatch):
    folder, defaults = shutil.copytree(checkpoint("idefics3"), tmp_path / "model"), set()
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", dtype="bfloat16", vision_config=config["vision_config"] | {"dtype": "bfloat16"})
    monkeypatch.setattr(torch, "set_default_dtype", defaults.add)
    load_image_modules(Checkpoint(folder))
    assert defaults <= {torch.float32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "has no tensor .*linear_1.weight"),
        (lambda tensors, name: tensors.update({name: tensors[name].to(torch.int8)}), "in torch.int8, but should be"),
        (lambda tensors, name: tensors.update({f"{name}_scale": torch.ones(1)}), "does not account for .*_scale"),
    ],
    ids=["missing", "quantized", "unknown"],
)
def test_a_tower_that_cannot_load_fails_only_images(checkpoint, tmp_path, change, message):
    folder = shutil.copytree(checkpoint("llava"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(checkpoint("llava") / "model.safetensors")
    change(tensors, next(name for name in tensors if name.endswith("linear_1.weight")))
    save_file(tensors, folder / "model.safetensors")
    service = load(folder)
    image, text = run(service.engine, [request_with(random_image("llava"), 2), request_with(5)])
    assert len(text.tokens) == 4
    with pytest.raises(Exception, match=f"vision tower cannot be loaded: .*{message}"):
        raise image.events[0].error


def test_a_checkpoint_without_its_tower_serves_text(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llava"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(checkpoint("llava") / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if not is_image_tensor(name)}, folder / "model.safetensors")
    service = load(folder)
    assert service.engine.images is None
    assert len(run(service.engine, [request_with(5)])[0].tokens) == 4


def test_a_kv_cache_that_leaves_no_room_for_the_tower_fails_only_images(checkpoint, monkeypatch):
    service = load(checkpoint("llava"))
    page_bytes = Footprint.of(service.spec, service.backend).page_bytes
    monkeypatch.setattr("utilities.engine.capacity.available_memory", lambda: 1000 * page_bytes)
    service = load(checkpoint("llava"), kv_cache_tokens=900 * PAGE_TOKENS)
    image, text = run(service.engine, [request_with(random_image("llava"), 2), request_with(5)])
    assert len(text.tokens) == 4
    assert "Images take 0.5 GB. Lower option.kv_cache_tokens" in str(image.events[0].error)
