"""Overlapping steps, and taking turns, change when a request's events come, and nothing about them."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import LLAMA_DESCENDANTS, write_llama
from tests.support.driving import load, random_prompt
from tests.support.runners import ObservedRunner
from utilities.engine import waiting
from utilities.engine.engine import Engine
from utilities.formats.registry import detect_format
from utilities.serving.request_building import build_requests

CONTEXT = 160
STOPS = list("abcdefgh")
OPTIONS = [
    {},
    {"stop": STOPS},
    {"stop_token_ids": list(range(40, 70))},
    {"temperature": 1.3, "top_p": 0.9, "stop": STOPS[:3]},
    {"temperature": 1, "n": 3},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "logprobs": 2},
    {"no_repeat_ngram_size": 2, "bad_words": ["ab"], "min_tokens": 1},
    {"guided_regex": "[a-f]{2,12}!", "temperature": 1},
    {"num_beams": 3},
    {"echo": True, "logprobs": 1},
]
JOB = st.fixed_dictionaries(
    {
        "prompt": st.sampled_from([1, 7, 30, 31, 32, 33, 64, 90]),
        "max_tokens": st.integers(1, 45),
        "options": st.sampled_from(OPTIONS),
        "arrives": st.integers(0, 30),
        "cancelled_after": st.none() | st.none() | st.integers(0, 30),
    }
)
MODELS = {
    "whole": {"model_type": "mistral", "sliding_window": None},
    "window": {"model_type": "mistral", "sliding_window": 40},
    "groups": LLAMA_DESCENDANTS["gemma3"],
}


@pytest.fixture(scope="module", params=MODELS)
def service(request, cpp, tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("model"), **MODELS[request.param])
    return load(folder, max_model_len=CONTEXT, kv_cache_tokens=1024)


def requests_for(service, job):
    body = {"prompt": list(random_prompt(job["prompt"])), "max_tokens": job["max_tokens"], "temperature": 0, "seed": 1}
    body |= job["options"]
    parsed = detect_format(body, "openai", service.settings).parse(body, service.model_info, "openai")
    return build_requests(parsed, service.model_info, CONTEXT, ())


def run(service, jobs, **limits):
    """Return each sequence's events, and how many steps were launched with a token still pending."""
    pending_steps = []
    runner = ObservedRunner(
        service.engine.runner,
        lambda step: pending_steps.append(any(each.sequence.pending_row is not None for each in step)),
    )
    engine = Engine(runner, service.vocabulary, replace(service.engine.capacity, **limits), timeout=600)
    groups = [requests_for(service, job) for job in jobs]
    events = defaultdict(list)
    for now in count():
        for job, requests in zip(jobs, groups, strict=True):
            for request in requests:
                if now == job["arrives"]:
                    engine.add(request)
                if now - job["arrives"] == job["cancelled_after"]:
                    engine.remove(request)
        for event in [] if engine.idle else engine.step():
            events[event.request].append(event._replace(request=None, cached_tokens=0))
        if engine.idle and now >= max(job["arrives"] for job in jobs):
            break
        assert now < 5000
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
    return [[events[request] for request in requests] for requests in groups], sum(pending_steps)


@settings(max_examples=60)
@given(
    jobs=st.lists(JOB, min_size=1, max_size=7),
    limits=st.fixed_dictionaries(
        {
            "pages": st.sampled_from([5, 7, 32]),
            "sequences": st.sampled_from([1, 3, 8]),
            "prefill_tokens": st.sampled_from([20, 64]),
            "draft_tokens": st.sampled_from([0, 0, 3]),
        }
    ),
    turn_steps=st.sampled_from([4, 128]),
)
def test_the_events_are_the_same_with_overlap_on_and_off(service, jobs, limits, turn_steps):
    alone = [run(service, [job | {"arrives": 0, "cancelled_after": None}], overlaps=False)[0][0] for job in jobs]
    for overlaps in (False, True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(waiting, "TURN_STEPS", turn_steps)
            patch.setattr(waiting, "STEPS_BETWEEN_ROTATIONS", 3)
            together, _ = run(service, jobs, overlaps=overlaps, **limits)
        for job, actual_group, expected_group in zip(jobs, together, alone, strict=True):
            for actual, expected in zip(actual_group, expected_group, strict=True):
                assert actual == (expected if job["cancelled_after"] is None else expected[: len(actual)])


@pytest.mark.parametrize("options", [{}, OPTIONS[5], {"guided_regex": "[a-f]{40}"}])
def test_every_step_but_the_first_is_launched_before_its_token_is_known(service, options):
    job = {"prompt": 7, "max_tokens": 20, "options": options, "arrives": 0, "cancelled_after": None}
    ((events,),), pending_steps = run(service, [job], overlaps=True, draft_tokens=0)
    assert (len(events), pending_steps) == (20, 19)
