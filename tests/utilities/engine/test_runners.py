"""What the engine tells a runner, seen through the transformers runner, which keeps state for each sequence."""

import weakref

import pytest

from tests.support.checkpoints import write_model
from tests.support.driving import load, random_prompt
from utilities.fallback.model import TransformersModel
from utilities.types import Beams, Request, Stopping


@pytest.fixture(scope="module")
def xglm(tmp_path_factory):
    """A model that takes turns, because its layers do not use the attention interface."""
    config = {"model_type": "xglm", "d_model": 32, "ffn_dim": 64, "num_layers": 2, "attention_heads": 2}
    return write_model(tmp_path_factory.mktemp("xglm"), config)


class ModelCalls:
    def __init__(self):
        self.new_tokens = []  # how many tokens each call computed
        self.caches = []  # weak references


@pytest.fixture
def model_calls(monkeypatch):
    calls = ModelCalls()
    extend = TransformersModel.extend

    def extend_and_record(self, past, tokens, source, rows):
        calls.new_tokens.append(len(tokens) - (past.length if past else 0))
        past, logits = extend(self, past, tokens, source, rows)
        calls.caches.append(weakref.ref(past.cache))
        return past, logits

    monkeypatch.setattr(TransformersModel, "extend", extend_and_record)
    return calls


def count_live_caches(calls):
    return len({id(cache()) for cache in calls.caches if cache() is not None})


@pytest.mark.parametrize("beams", [None, Beams(3)])
@pytest.mark.parametrize("cancelled", [False, True])
def test_no_cache_outlives_its_request(xglm, model_calls, beams, cancelled):
    engine = load(xglm).engine
    request = Request(random_prompt(40), Stopping(5), beams=beams)
    engine.add(request)
    for _ in range(3):
        engine.step()
    assert count_live_caches(model_calls) > 0
    if cancelled:
        engine.remove(request)
    while not engine.idle:
        engine.step()
    assert count_live_caches(model_calls) == 0


def test_a_preempted_sequence_gives_up_its_cache(xglm, model_calls):
    engine = load(xglm, kv_cache_tokens=64, max_model_len=64).engine
    for seed in range(2):
        engine.add(Request(random_prompt(30, seed), Stopping(10)))
    engine.step()
    assert count_live_caches(model_calls) == 2
    for _ in range(4):
        engine.step()
    assert engine.scheduler.preemptions == 1
    assert count_live_caches(model_calls) == 1


def test_beams_start_from_their_parents_cache_even_if_they_run_steps_later(xglm, model_calls):
    engine = load(xglm, max_rolling_batch_prefill_tokens=8).engine
    model_calls.new_tokens.clear()
    engine.add(Request(random_prompt(50), Stopping(4), beams=Beams(3)))
    while not engine.idle:
        engine.step()
    assert model_calls.new_tokens == [50] + [1] * 9
