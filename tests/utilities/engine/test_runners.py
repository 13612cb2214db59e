"""What the engine tells a runner, seen through the transformers runner, which keeps state for each sequence."""

import weakref

import pytest

from tests.support.checkpoints import llama_config, write_model
from tests.support.driving import load, random_prompt
from utilities.model.transformers_model import TransformersModel
from utilities.types import Beams, Request, Stopping


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("mixtral"), llama_config(model_type="mixtral", num_local_experts=2))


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
def test_no_cache_outlives_its_request(mixtral, model_calls, beams, cancelled):
    engine = load(mixtral).engine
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


def test_a_preempted_sequence_gives_up_its_cache(mixtral, model_calls):
    engine = load(mixtral, kv_cache_tokens=64, max_model_len=64).engine
    for seed in range(2):
        engine.add(Request(random_prompt(30, seed), Stopping(10)))
    engine.step()
    assert count_live_caches(model_calls) == 2
    for _ in range(4):
        engine.step()
    assert engine.scheduler.preemptions == 1
    assert count_live_caches(model_calls) == 1


def test_beams_start_from_their_parents_cache_even_if_they_run_steps_later(mixtral, model_calls):
    engine = load(mixtral, max_rolling_batch_prefill_tokens=8).engine
    model_calls.new_tokens.clear()
    engine.add(Request(random_prompt(50), Stopping(4), beams=Beams(3)))
    while not engine.idle:
        engine.step()
    assert model_calls.new_tokens == [50] + [1] * 9
