"""Responses are written apart from the engine's thread."""

import gc
import json
import threading
from functools import partial
from queue import SimpleQueue

import pytest

from tests.support.driving import chunks_for, load
from tests.support.hosts import wait_until
from utilities.formats.outputs import Delta, SequenceOutput
from utilities.formatters.hooks import Formatters
from utilities.text.tools.calls import ToolCallDelta
from utilities.types import RawRequest, Token, wait_for_chunks

NEW_TOKENS = 20
STREAM = {"inputs": "Monday", "parameters": {"max_new_tokens": NEW_TOKENS, "ignore_eos_token": True}, "stream": True}
COMPLETION = {"prompt": "Monday", "max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def blocked(tiny_mpt):
    """A service with room for two sequences, whose output formatter waits for the event that comes with it."""
    service = load(tiny_mpt, max_rolling_batch_size=2, max_queued_requests=0)
    unblock = threading.Event()

    def wait_then_pass(record):
        unblock.wait(120)
        return record

    service.formatters = Formatters(for_output=wait_then_pass)
    yield service, unblock
    unblock.set()


def start_stream(service):
    """Submit a stream, and return once the engine has generated all of it."""
    steps, step = [], service.engine.step

    def counted_step():
        events = step()
        steps.append(events)
        return events

    service.engine.step = counted_step
    queue = SimpleQueue()
    cancel = service.submit(RawRequest(json.dumps(STREAM).encode()), queue.put)
    wait_until(lambda: sum(map(len, steps)) == NEW_TOKENS, seconds=30)
    service.engine.step = step
    return queue, cancel


def test_a_blocked_output_formatter_does_not_stop_the_engine(blocked, mpt_service):
    service, unblock = blocked
    queue, _ = start_stream(service)
    assert queue.empty()

    unblock.set()
    chunks = [queue.get(timeout=60) for _ in range(NEW_TOKENS)]
    assert [chunk.data for chunk in chunks] == [chunk.data for chunk in chunks_for(mpt_service, STREAM)]
    assert [chunk.last for chunk in chunks] == [False] * (NEW_TOKENS - 1) + [True]


def test_undelivered_sequences_count_against_the_queue_until_they_are_cancelled(blocked):
    service, unblock = blocked
    start_stream(service)
    cancelled_queue, cancel = start_stream(service)
    assert chunks_for(service, STREAM)[0].status == 429

    cancel()
    unblock.set()
    assert chunks_for(service, STREAM)[0].status == 200
    assert cancelled_queue.empty()


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_keeps_no_object_for_each_token(mpt_service, monkeypatch, stream):
    def count_deltas(record):
        if record["choices"][0]["finish_reason"]:
            counts.append(sum(type(each) is Delta for each in gc.get_objects()))
        return record

    counts = []
    monkeypatch.setattr(mpt_service, "formatters", Formatters(for_output=count_deltas))
    chunks_for(mpt_service, COMPLETION | {"stream": stream})
    assert counts == [1]


def test_a_large_reply_holds_up_no_other_and_keeps_its_order(mpt_service, monkeypatch):
    def wait_at_an_end(record):
        if "choices" in record and record["choices"][0]["finish_reason"]:
            is_waiting.set()
            assert unblock.wait(60)
        return record

    def choices(chunks):
        return [json.loads(chunk.data.removeprefix("data: "))["choices"] for chunk in chunks if not chunk.last]

    body = COMPLETION | {"n": 3, "logprobs": 1, "stream": True}
    expected = choices(chunks_for(mpt_service, body))
    is_waiting, unblock = threading.Event(), threading.Event()
    monkeypatch.setattr("utilities.formats.outputs.LARGE_REPLY_LOGPROBS", NEW_TOKENS)
    monkeypatch.setattr(mpt_service, "formatters", Formatters(for_output=wait_at_an_end))
    large = wait_for_chunks(partial(mpt_service.submit, RawRequest(json.dumps(body).encode())))
    try:
        assert is_waiting.wait(60)
        assert len(chunks_for(mpt_service, STREAM)) == NEW_TOKENS
    finally:
        unblock.set()
    assert choices(large) == expected


def test_large_replies_take_turns_in_the_pool(mpt_service, monkeypatch):
    jobs, order = SimpleQueue(), []
    monkeypatch.setattr("utilities.output_formatting._large_reply_pool", lambda: jobs)
    monkeypatch.setattr("utilities.formats.outputs.OutputCollector.is_slow", lambda *_: True)
    for name in "ab":
        mpt_service.submit(RawRequest(json.dumps(STREAM).encode()), lambda _, name=name: order.append(name))
    wait_until(lambda: jobs.qsize() == 2)
    jobs.get()()
    jobs.get()()
    assert sorted(order) == ["a", "b"]
    while len(order) < 2 * NEW_TOKENS:
        jobs.get(timeout=60)()


def test_a_token_that_ends_a_call_and_begins_a_text_adds_to_each():
    output, token = SequenceOutput(index=0, prompt="", prompt_length=1), Token(0, "", special=False)
    output.add(Delta(token, reasoning="Hm", tool_calls=[ToolCallDelta(0, "f", '{"é": 1')]))
    output.add(Delta(token, "Then", tool_calls=[ToolCallDelta(0, None, "}"), ToolCallDelta(1, "g", "{}")]))
    parts = [("thought", None, "Hm"), ("call", "f", '{"é": 1}'), ("text", None, "Then"), ("call", "g", "{}")]
    assert [(part.kind, part.name, part.text) for part in output.parts] == parts
    assert (output.tool_calls, output.reasoning_token_count) == ([("f", '{"é": 1}'), ("g", "{}")], 1)
