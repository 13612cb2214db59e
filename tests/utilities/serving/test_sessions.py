"""The limits of sticky sessions. The contract tests open and close one on every host."""

import time
from types import SimpleNamespace

import pytest

from tests.support.driving import ask, chunks_for
from utilities.errors import RequestError
from utilities.serving import sessions
from utilities.serving.sessions import NEW_SESSION, SESSION_HEADER, Sessions


def open_one(table):
    _, headers = table.answer(NEW_SESSION, {})
    return {SESSION_HEADER.lower(): headers[SESSION_HEADER].partition(";")[0]}


def test_a_session_expires_and_so_makes_room(monkeypatch):
    clock = SimpleNamespace(time=lambda: 0, strftime=time.strftime, gmtime=time.gmtime)
    monkeypatch.setattr(sessions, "time", clock)
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 1)
    table = Sessions(are_enabled=True, lifetime_seconds=10)
    first = open_one(table)
    clock.time = lambda: 9
    table.check(first)
    with pytest.raises(RequestError, match="1 open sessions, which is its limit"):
        open_one(table)
    clock.time = lambda: 11
    with pytest.raises(RequestError, match="session not found"):
        table.check(first)
    table.check(open_one(table))


def test_sessions_that_are_turned_off_are_refused():
    table = Sessions(are_enabled=False, lifetime_seconds=10)
    table.check({})
    with pytest.raises(RequestError, match="enable_stateful_sessions"):
        open_one(table)
    with pytest.raises(RequestError, match="enable_stateful_sessions"):
        table.check({SESSION_HEADER.lower(): "any"})


def test_closing_needs_a_session_and_a_prompt_goes_before_a_request_type(mpt_service):
    (chunk,) = chunks_for(mpt_service, {"requestType": "CLOSE"})
    assert chunk.status == 400
    assert "should name the open session to close" in chunk.data
    body = {"requestType": "CLOSE", "inputs": "Hi", "parameters": {"max_new_tokens": 1}}
    assert "generated_text" in ask(mpt_service, body)
