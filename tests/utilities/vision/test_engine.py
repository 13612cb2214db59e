"""Images in the engine: when they are encoded, what they share, and how they fail."""

import shutil
import threading
from dataclasses import replace

import peft
import pytest
import torch

from handlers.cli.diagnosis import diagnose
from tests.support.driving import divergence, load
from tests.support.saving import load_model
from tests.support.vision import Image, in_transformers, random_image, request_with, run, transformers_inputs
from utilities.engine.capacity import Footprint, Memory, leave_room_for_tower
from utilities.engine.engine import Engine
from utilities.engine.images import ImageCache
from utilities.errors import RequestError
from utilities.kernels.batch import PAGE_TOKENS
from utilities.settings import Settings
from utilities.types import Beams, Failed

CAT, DOG = random_image("llava"), random_image("llava", seed=1)
IMAGE_BYTES = 36 * 72 * 4


class WatchedTower:
    """Wraps the real tower. It lists the images that it is asked for, and encodes only while `may_run` is set."""

    def __init__(self, tower):
        self.grid_of = tower.grid_of
        self.encoded, self.cancelled = [], []
        self.has_started, self.may_run = threading.Event(), threading.Event()
        self.may_run.set()
        self._tower = tower

    def encode(self, image, cancelled):
        self.encoded.append(image)
        self.cancelled.append(cancelled)
        self.has_started.set()
        assert self.may_run.wait(60)
        return self._tower.encode(image, cancelled)


@pytest.fixture(scope="module")
def new_engine(checkpoint, cpp):
    """A function that returns a new engine with these limits, and its tower."""
    services = {}

    def new(name="llava", kept_bytes=1 << 20, **limits):
        if name not in services:
            services[name] = load(checkpoint(name), dtype="fp32")
        service = services[name]
        old, tower = service.engine, WatchedTower(service.engine.images.encoder)
        images = ImageCache(tower, old.images.inputs, kept_bytes)
        return Engine(old.runner, service.vocabulary, replace(old.capacity, **limits), 600, images=images), tower

    return new


@pytest.mark.parametrize("name", [pytest.param("llava", marks=pytest.mark.variation), "gemma3", "qwen3_5"])
def test_cached_pages_serve_the_same_image_unencoded_and_never_another(new_engine, checkpoint, name):
    engine, tower = new_engine(name, kept_bytes=0)
    requests = [request_with(3, random_image(name, seed), 45) for seed in (0, 0, 1)]
    assert requests[0].prompt == requests[2].prompt
    first, again, other = (run(engine, [request])[0] for request in requests)
    assert [each.events[0].cached_tokens for each in (first, again, other)] == [0, 64, 0]
    assert tower.encoded == [requests[0].images[0], requests[2].images[0]]
    assert torch.equal(again.logits, first.logits)
    assert divergence(first.logits[:1], other.logits[:1]) > 1e-5
    assert divergence(in_transformers(checkpoint(name))(requests[2], other.tokens), other.logits) < 1e-8


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_second_question_goes_on_from_inside_the_image(new_engine, checkpoint, name):
    engine, tower = new_engine(name)
    run(engine, [request_with(3, random_image(name), 2)])
    request = request_with(3, random_image(name), 1, 4)
    (second,) = run(engine, [request])
    assert (second.events[0].cached_tokens, len(tower.encoded)) == (32, 1)
    assert divergence(in_transformers(checkpoint(name))(request, second.tokens), second.logits) < 1e-8


def test_both_images_that_begin_in_one_page_enter_its_hash(new_engine, checkpoint):
    def small(seed):
        tokens, inputs = random_image("qwen3_vl", seed)
        pixels, grid = inputs["pixel_values"][:24], torch.tensor([[1, 4, 6]])
        return Image(tokens[:7], {"pixel_values": pixels, "image_grid_thw": grid})

    engine, _ = new_engine("qwen3_vl")
    requests = [request_with(small(first), 1, small(second), 20) for first, second in [(0, 1), (0, 2), (1, 0), (0, 1)]]
    outcomes = [run(engine, [request])[0] for request in requests]
    assert [each.events[0].cached_tokens for each in outcomes] == [0, 0, 0, 32]
    expected = in_transformers(checkpoint("qwen3_vl"))(requests[-1], outcomes[-1].tokens)
    assert divergence(expected, outcomes[-1].logits) < 1e-8


def test_embeddings_are_kept_by_caller_and_within_their_bound(new_engine):
    engine, tower = new_engine(kept_bytes=2 * IMAGE_BYTES, kept_pages=0)
    encodings = []
    for image, caller in [(CAT, b"a"), (CAT, b"a"), (CAT, b"b"), (CAT, b"a"), (DOG, b"a"), (CAT, b"a"), (CAT, b"b")]:
        run(engine, [request_with(image, 1, caller=caller, new_tokens=1)])
        encodings.append(len(tower.encoded))
    assert encodings == [1, 1, 2, 2, 3, 3, 4]


def test_the_latest_embeddings_are_kept_even_beyond_the_bound(new_engine):
    engine, tower = new_engine(kept_bytes=IMAGE_BYTES // 2, kept_pages=0)
    for image in (CAT, CAT, DOG, CAT):
        run(engine, [request_with(image, 1, new_tokens=1)])
    assert len(tower.encoded) == 3


def test_sequences_that_want_one_image_at_once_share_its_encoding(new_engine):
    engine, tower = new_engine(kept_bytes=0)
    first, *others = run(engine, [request_with(CAT, 2) for _ in range(3)])
    assert len(tower.encoded) == 1
    assert all(torch.equal(other.logits, first.logits) for other in others)


def test_text_is_served_while_an_image_is_encoded_and_leaving_cancels_it(new_engine):
    engine, tower = new_engine()
    tower.may_run.clear()
    waiting, events = request_with(3, CAT, 2), []
    engine.add(waiting)
    engine.add(text := request_with(40))
    while text in engine.requests:
        events += engine.step()
    assert [event.request for event in events] == 4 * [text]
    assert tower.has_started.wait(60)
    assert not tower.cancelled[0].is_set()
    engine.remove(waiting)
    assert tower.cancelled[0].is_set()
    tower.may_run.set()
    assert len(run(engine, [request_with(3, CAT, 2)])[0].tokens) == 4


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (CAT._replace(tokens=CAT.tokens[:-1]), "35 tokens of width 72 for an image, but the vision tower computes"),
        (CAT._replace(inputs={"pixel_values": torch.full((1, 3, 24, 24), torch.nan)}), "not finite"),
        (CAT._replace(inputs={"pixel_values": torch.ones(1, 3, 5, 5)}), "Internal error"),
    ],
    ids=["too few tokens", "NaN", "the tower raises"],
)
def test_a_failing_image_fails_alone(new_engine, image, message):
    engine, _ = new_engine()
    bad, good, text = run(engine, [request_with(40, image, 2), request_with(DOG, 2), request_with(5)])
    (failure,) = bad.events
    assert isinstance(failure, Failed)
    assert message in str(failure.error)
    assert (len(good.tokens), len(text.tokens), engine.scheduler.pool.free) == (4, 4, engine.scheduler.pool.size)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_preempted_sequence_gets_its_image_again(new_engine, overlaps):
    requests = [request_with(20, random_image("qwen3_vl", seed), 2, new_tokens=12) for seed in range(2)]
    expected = run(new_engine("qwen3_vl")[0], requests)
    engine, _ = new_engine("qwen3_vl", pages=4, context=96, kept_pages=0, overlaps=overlaps)
    for request in requests:  # so that both start at once
        run(engine, [replace(request, stopping=replace(request.stopping, max_new_tokens=1))])
    assert [each.tokens for each in run(engine, requests)] == [each.tokens for each in expected]
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("name", [pytest.param("gemma3", marks=pytest.mark.variation), "qwen3_5"])
def test_beams_that_go_back_into_the_image_are_those_of_transformers(new_engine, checkpoint, name):
    engine, tower = new_engine(name, kept_bytes=0)
    request, model = request_with(3, random_image(name), 2, beams=Beams(3), new_tokens=5), load_model(checkpoint(name))
    output = model.generate(**transformers_inputs(model, request), num_beams=3, max_new_tokens=5, eos_token_id=None)
    assert run(engine, [request])[0].tokens == output[0, -5:].tolist()
    assert len(tower.encoded) == 1


def test_draft_tokens_after_an_image_change_nothing(new_engine):
    request = request_with(3, random_image("qwen3_vl"), 2, new_tokens=60)
    (plain,) = run(new_engine("qwen3_vl", draft_tokens=0)[0], [request])
    engine, _ = new_engine("qwen3_vl", draft_tokens=4)
    engine.add(request)
    engine.scheduler.waiting[0].proposer.propose = lambda tokens, *_: tuple(
        plain.tokens[len(tokens) - len(request.prompt) : -1][:3]
    )
    steps = []
    while not engine.idle:
        steps.append([event.token.id for event in engine.step()])
    assert [token for step in steps for token in step] == plain.tokens
    assert max(map(len, steps)) == 4


def test_an_adapter_of_the_text_model_is_served_and_one_of_the_tower_takes_no_images(checkpoint, cpp, tmp_path):
    folder, request = checkpoint("llava"), request_with(3, CAT, 2, new_tokens=1)
    for name, modules in {"both": ["down_proj", "fc1"], "text": ["down_proj"]}.items():
        config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
        model = peft.get_peft_model(load_model(folder), config).eval()
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
    service = load(folder, dtype="fp32", adapters={name: tmp_path / name for name in ("text", "both")})
    (outcome,) = run(service.engine, [replace(request, adapter=service.adapters.find("text"))])
    assert divergence(model(**transformers_inputs(model, request)).logits[0, -1:].detach(), outcome.logits) < 1e-8
    with pytest.raises(RequestError, match=r"also changes the vision tower.*djl-llm merge"):
        service.engine.add(replace(request, adapter=service.adapters.find("both")))


@pytest.mark.parametrize(
    ("options", "free_mib", "has_room"),
    [
        ({}, 4096, True),
        ({}, 2048, False),
        ({}, 512, False),
        ({"max_model_len": 50_000}, 4096, False),
        ({"kv_cache_tokens": 100_000}, 4096, False),
    ],
)
def test_the_tower_gets_only_memory_that_text_can_do_without(options, free_mib, has_room, caplog):
    """A MiB holds 32 tokens, and the KV cache takes half of the memory unless its size is given."""
    model = Footprint(torch.device("cpu"), 1 << 17, 1 << 17, 1 << 20, 0, 0, vision_bytes=1 << 30)
    memory = Memory(free_mib << 20, total=0)
    rest = leave_room_for_tower(Settings(**options), model, memory)
    assert memory.free - rest.free == (1 << 30 if has_room else 0)
    assert ("Images may fail" in caplog.text) != has_room


@pytest.mark.parametrize("name", ["llava", pytest.param("qwen3_vl", marks=pytest.mark.variation)])
def test_doctor_sets_aside_what_a_load_does_from_the_config_alone(checkpoint, cpp, tmp_path, monkeypatch, name):
    monkeypatch.setattr("utilities.engine.capacity.available_memory", lambda: 1 << 30)
    shutil.copy(checkpoint(name) / "config.json", tmp_path)
    options = {"max_rolling_batch_size": 1 << 12, "max_model_len": 256}
    service = load(checkpoint(name), **options)
    properties = {key: str(value) for key, value in (options | {"model_id": tmp_path}).items()}
    report, off = (diagnose(properties | each)["model"] for each in ({}, {"limit_mm_per_prompt": "image=0"}))
    assert report["vision_reserve_bytes"] == service.spec.images.reserved_bytes > 768 << 20
    assert report["kv_cache_tokens"] == pytest.approx(service.engine.capacity.pages * PAGE_TOKENS, rel=0.01)
    assert report["kv_cache_tokens"] < off["kv_cache_tokens"]


def test_what_the_engine_cannot_run_is_refused(new_engine, mpt_service):
    gemma, image = new_engine("gemma3")[0], random_image("gemma3")
    for engine, request, message in [
        (mpt_service.engine, request_with(CAT, 2), "takes no images"),
        (gemma, request_with(2, image), "should end with text"),
        (gemma, request_with(image._replace(tokens=2 * image.tokens), 2), "at most 36 tokens"),
        (new_engine("gemma3", pages=4, context=150)[0], request_with(image, 2), "no room for an image of 36 tokens"),
        (gemma, request_with(image, 2, scores_prompt=True), "log-probabilities of a prompt"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.add(request)
        assert engine.idle
