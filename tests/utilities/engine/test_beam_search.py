from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import write_llama
from tests.support.driving import ask, generate, generated_by_transformers, load, rows_computed, token_ids
from tests.support.tools import variation
from utilities.types import Beams, Request, Stopping


def all_token_ids(reply):
    return [
        token_ids(reply),
        *([token["id"] for token in other["tokens"]] for other in reply["details"]["best_of_sequences"]),
    ]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), eos_token_id=2)


@pytest.fixture(scope="module")
def roomy(llama):
    return load(llama, dtype="fp32")


@pytest.fixture(scope="module")
def cramped(llama):
    """A service with fewer batch slots than beams, and too few pages for every beam to keep its own."""
    options = {"max_rolling_batch_size": 2, "max_rolling_batch_prefill_tokens": 16, "max_model_len": 96}
    return load(llama, dtype="fp32", kv_cache_tokens=96, **options)


@settings(max_examples=25)
@given(
    length=st.sampled_from([3, 29, 60]),
    search=st.fixed_dictionaries(
        {
            "num_beams": st.integers(2, 4),
            "length_penalty": st.sampled_from([1.0, 0.0, 2.0, -0.5]),
            "early_stopping": st.sampled_from([False, True, "never"]),
            "repetition_penalty": st.sampled_from([1.0, 1.4]),
            "no_repeat_ngram_size": st.sampled_from([0, 2]),
            "min_new_tokens": st.sampled_from([0, 4]),
        }
    ),
    eos_bias=st.sampled_from([0.0, 3.0, 4.5]),
)
def test_matches_transformers_with_room_and_without(llama, roomy, cramped, length, search, eos_bias):
    prompt, search = ("xyzzy" * 12)[:length], search | {"num_return_sequences": 2, "max_new_tokens": 12}
    expected = generated_by_transformers(
        llama, roomy.vocabulary.encode(prompt), sequence_bias=[[[2], eos_bias]], **search
    )
    for service in (roomy, cramped):
        assert all_token_ids(generate(service, prompt, logit_bias={2: eos_bias}, **search)) == expected


def test_searches_share_the_engine_with_other_requests(cramped):
    def run(number):
        return generate(cramped, "qz" * (5 + 4 * number), num_beams=1 + number % 3, max_new_tokens=20)

    with ThreadPoolExecutor(6) as pool:
        together = list(map(token_ids, pool.map(run, range(6))))
    assert together == [token_ids(run(number)) for number in range(6)]
    assert cramped.engine.scheduler.pool.free == cramped.engine.capacity.pages


@pytest.mark.parametrize("steps", range(1, 8))
def test_a_search_that_is_cancelled_gives_every_page_back(llama, steps):
    engine = load(llama, max_rolling_batch_size=2).engine
    request = Request((5,) * 40, Stopping(20), beams=Beams(5))
    engine.add(request)
    for _ in range(steps):
        engine.step()
    engine.remove(request)
    scheduler = engine.scheduler
    assert scheduler.pool.free == engine.capacity.pages
    assert (scheduler.running, scheduler.kv_cache.paused, list(scheduler.waiting)) == ([], [], [])


def test_beams_share_their_prompt(llama):
    service = load(llama)
    computed = rows_computed(service)
    engine = service.engine
    engine.add(Request((5,) * 320, Stopping(4), beams=Beams(4)))
    while not engine.idle:
        engine.step()
    assert sum(computed) <= 320 + 4 * (1 + 2 + 3)


def test_sampled_beams_follow_their_seed(roomy):
    def search(seed, **more):
        return token_ids(generate(roomy, "my garden", num_beams=3, max_new_tokens=8, seed=seed, **more))

    assert search(1, do_sample=True) == search(1, do_sample=True) != search(2, do_sample=True)
    assert search(1, do_sample=True, top_k=1) == token_ids(generate(roomy, "my garden", max_new_tokens=8))


@pytest.fixture(scope="module")
def gpt2_service(gpt2):
    return load(gpt2, dtype="fp32")


@pytest.mark.parametrize(
    "search",
    [
        variation({"num_beams": 3, "max_length": 40}),
        {
            "num_beams": 5,
            "max_length": 50,
            "no_repeat_ngram_size": 2,
            "early_stopping": True,
            "num_return_sequences": 3,
        },
    ],
)
def test_gpt2_gives_transformers_beam_search_text(gpt2, gpt2_service, search):
    prompt = "I enjoy walking with my cute dog"
    expected = generated_by_transformers(gpt2, gpt2_service.vocabulary.encode(prompt), **search)
    (replies,) = ask(gpt2_service, {"text_inputs": prompt, **search})
    assert [reply["generated_text"] for reply in replies] == gpt2_service.tokenizer.batch_decode(
        expected, skip_special_tokens=True
    )


def test_a_stop_string_ends_a_beam_as_in_transformers(gpt2, gpt2_service):
    prompt, tokenizer = "Monday, Tuesday,", gpt2_service.tokenizer
    stops = {"stop_strings": ["Frid"], "tokenizer": tokenizer}
    (expected,) = generated_by_transformers(gpt2, tokenizer.encode(prompt), num_beams=3, max_new_tokens=12, **stops)
    reply = generate(gpt2_service, prompt, num_beams=3, max_new_tokens=12, stop="Frid")
    assert (token_ids(reply), reply["details"]["finish_reason"]) == (expected, "stop_sequence")
    assert tokenizer.decode(expected).startswith(reply["generated_text"] + "Frid")


def test_results_that_take_several_steps_to_hand_over_are_the_same(roomy, monkeypatch):
    search = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 12}
    at_once = all_token_ids(generate(roomy, "xyzzy", **search))
    monkeypatch.setattr("utilities.engine.beam_search.MAX_EVENTS_PER_STEP", 5)
    assert all_token_ids(generate(roomy, "xyzzy", **search)) == at_once
