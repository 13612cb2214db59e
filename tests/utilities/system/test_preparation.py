"""Slow preparation keeps to the deadline, ends when its client leaves, and shows in the metrics."""

import json
import math
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import psutil
import pytest

from tests.support.driving import ask, chunks_for, load
from tests.support.hosts import is_alive, wait_until
from utilities.errors import RequestError
from utilities.system.preparation import Deadline, Slots, preparing, without_slots
from utilities.text.chat.conversation import Conversation
from utilities.text.chat.templates import PLAIN, ChatTemplate
from utilities.types import RawRequest

LOOPS = "{% for a in messages %}{% for b in messages %}{% for c in messages %}WORK" + "{% endfor %}" * 3
ENDLESS_TEMPLATE = LOOPS.replace("WORK", "{{ c.content }}")
LONG_CHAT = {"messages": [{"role": "user", "content": ""}] * 5000}
COSTLY_SCHEMA = {"prompt": "z", "guided_json": {"type": "integer", "multipleOf": 1000003}}


@pytest.fixture(scope="module")
def service(tiny_mpt):
    return load(tiny_mpt, chat_template=ENDLESS_TEMPLATE)


def test_a_template_keeps_to_the_deadline(tiny_mpt):
    (chunk,) = chunks_for(load(tiny_mpt, chat_template=ENDLESS_TEMPLATE, request_timeout=0.2), LONG_CHAT)
    assert (chunk.status, "option.request_timeout" in chunk.data) == (504, True)


def test_so_it_does_for_a_host_that_decodes_the_body_itself(tiny_mpt):
    replies = []
    service = load(tiny_mpt, chat_template=ENDLESS_TEMPLATE, request_timeout=0.2)
    service.submit_body(LONG_CHAT, replies.append)
    assert [chunk.status for chunk in replies] == [504]


@pytest.mark.parametrize(
    "work", ["{% set x = c.role %}", "{% set x = c['role'] %}", "{% set x = range(1) %}", "{{ c }}"]
)
def test_however_a_template_does_its_work_it_can_be_interrupted(service, work):
    template = ChatTemplate(service.tokenizer, PLAIN, LOOPS.replace("WORK", work))
    conversation = Conversation([{"role": "user", "content": ""}])
    template.render(conversation)  # with no deadline
    with preparing(Deadline(-math.inf, 1, Event())), pytest.raises(RequestError, match="request_timeout"):
        template.render(conversation)


@pytest.mark.parametrize("body", [LONG_CHAT, COSTLY_SCHEMA])
def test_it_is_counted_and_ends_when_the_client_leaves(service, body):
    read = service.metrics.registry.get_sample_value
    request, replies = RawRequest(json.dumps(body).encode()), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(service.submit, request, replies.append)
        wait_until(lambda: read("djl_llm_preparing_requests") == 1)
        ask(service, {"prompt": "z"})
        request.client_left.set()
    assert [chunk.status for chunk in replies] == [499]
    assert read("djl_llm_preparing_requests") == 0
    assert read("djl_llm_preparation_seconds_sum") > 0


def test_a_grammar_that_takes_too_much_is_refused_and_its_process_ends(service):
    others = set(psutil.Process().children())
    (chunk,) = chunks_for(service, COSTLY_SCHEMA)
    assert (chunk.status, "more than the limit of 2 s or 160 MiB" in chunk.data) == (400, True)
    assert not any(map(is_alive, set(psutil.Process().children()) - others))
    assert ask(service, {"prompt": "z", "guided_regex": "yes"})["choices"][0]["text"] == "yes"


def test_only_so_many_requests_wait_for_a_slot(monkeypatch):
    monkeypatch.setattr("utilities.system.preparation.MAX_WAITING", 0)
    slots = Slots(1, "be served")
    for _ in range(2):  # the place is given back
        with slots.holding(), pytest.raises(RequestError, match="waiting to be served"), slots.holding():
            pass


def test_a_slot_is_lent_to_others_during_slow_work_and_then_taken_back():
    slots = Slots(1, "work")

    def take_a_slot():
        with preparing(Deadline(time.monotonic(), 0.5, Event())), slots.holding():
            return True

    with ThreadPoolExecutor(1) as another, slots.holding():
        with without_slots():
            assert another.submit(take_a_slot).result()
        with pytest.raises(RequestError, match="request_timeout"):
            another.submit(take_a_slot).result()
