"""Clients that keep the embedded server waiting cannot keep others out."""

import json
import resource
import select
import socket
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from handlers.hosts import embedded, uploads
from handlers.hosts.embedded import connections
from tests.support import driving, hosts
from utilities.types import Chunk

BODY = {"inputs": "Hi", "parameters": {"max_new_tokens": 1}}


def upload(length, sent=0):
    return f"POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode() + b" " * sent


def is_closed(client):
    """Read whatever has come, and return whether the connection then ends."""
    try:
        while select.select([client], [], [], 0)[0]:
            if not client.recv(1 << 20):
                return True
    except ConnectionResetError:
        return True
    return False


class Served:
    """The real server on a thread of this process."""

    def __init__(self, service, stack):
        self.server = embedded.Server(service)
        self.stack = stack
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = listener.getsockname()
        thread = threading.Thread(target=self.server.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(self.server.request_exit)
        self.client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{self.address[1]}", trust_env=False))

    def connect(self, data=b""):
        client = self.stack.enter_context(socket.create_connection(self.address, timeout=30))
        client.sendall(data)
        return client


@pytest.fixture
def serve(mpt_service):
    with ExitStack() as stack:
        yield lambda service=mpt_service: Served(service, stack)


@pytest.fixture
def held_replies(mpt_service, monkeypatch):
    """The functions that send each request's reply, which the test then writes."""
    senders = []
    monkeypatch.setattr(mpt_service, "submit", lambda _, send: senders.append(send) or (lambda: None))
    return senders


def test_a_request_that_stalls_anywhere_times_out_and_one_that_waits_for_us_does_not(serve, held_replies, monkeypatch):
    served = serve()
    patient = served.connect(upload(0))
    hosts.wait_until(lambda: held_replies)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    after_a_reply = b"GET /ping HTTP/1.1\r\nHost: a\r\n\r\nGET /pi"
    stalled = [served.connect(data) for data in (b"", b"POST /invoc", upload(10, 5), after_a_reply)]
    trickling = served.connect(b"GET /")

    def all_are_closed():
        with suppress(OSError):
            trickling.sendall(b"a")
        return all(map(is_closed, [*stalled, trickling]))

    hosts.wait_until(all_are_closed, seconds=20)
    held_replies[0](Chunk("late"))
    assert patient.recv(1000).startswith(b"HTTP/1.1 200")


def test_a_reply_that_is_never_read_times_out(serve, tiny_mpt, monkeypatch):
    service, cancelled = driving.load(tiny_mpt, request_timeout=0.5), threading.Event()
    monkeypatch.setattr(service, "submit", lambda _, send: send(Chunk("a" * (32 << 20))) or cancelled.set)
    serve(service).connect(upload(0))
    assert cancelled.wait(20)


def test_at_the_limit_the_longest_waiting_make_room_and_further_replies_are_refused(serve, held_replies, monkeypatch):
    monkeypatch.setattr(connections, "connection_limit", lambda _: 8)
    served = serve()
    answered = [served.connect(upload(0)) for _ in range(6)]
    hosts.wait_until(lambda: len(held_replies) == 6)
    silent = [served.connect() for _ in range(20)]
    assert served.client.get("/ping").status_code == 200
    assert [is_closed(client) for client in silent] == [True] * 19 + [False]
    refusal = served.client.post("/invocations", json=BODY)
    assert (refusal.status_code, "6 open replies" in refusal.text) == (429, True)
    for send in held_replies:
        send(Chunk("done"))
    assert all(client.recv(1000).startswith(b"HTTP/1.1 200") for client in answered)
    served.connect(upload(0))
    hosts.wait_until(lambda: len(held_replies) == 7, seconds=20)


def test_stalled_uploads_make_room_for_one_that_is_arriving(serve, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_UNFINISHED_BYTES", 2500)
    served, stalled = serve(), []
    for _ in range(2):
        stalled.append(served.connect(upload(2000, 1000)))
        served.client.get("/ping")  # by its answer, the server has read that much
    for _ in range(3):  # a body that has arrived no longer counts
        assert served.client.post("/invocations", content=json.dumps(BODY).ljust(1000)).status_code == 200
    assert stalled[0].recv(1000).startswith(b"HTTP/1.1 429")
    stalled[1].sendall(json.dumps(BODY).ljust(1000).encode())
    assert stalled[1].recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("files", "raised_to", "limit"), [((1024, 1024), 1024, 768), ((1024, 9999), 1380, 1124)])
def test_the_limit_follows_that_on_open_files(monkeypatch, files, raised_to, limit):
    requested = []
    monkeypatch.setattr(resource, "getrlimit", lambda _: files)
    monkeypatch.setattr(resource, "setrlimit", lambda _, limits: requested.append(limits))
    assert (connections.connection_limit(100), requested) == (limit, [(raised_to, files[1])])


def test_ping_answers_beside_more_silent_connections_than_the_server_may_open_files(tiny_mpt):
    port = hosts.free_port()
    command = [*hosts.DJL_LLM, "serve", tiny_mpt, "--server=embedded", f"--port={port}"]
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *command]
    with hosts.running(limited, port) as server, ExitStack() as stack:
        for _ in range(600):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert server.client.get("/ping", timeout=20).status_code == 200
        assert server.post(BODY).status_code == 200
        assert "Traceback" not in server.log
