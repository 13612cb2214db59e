"""Each limit is refused with the figure and the limit, and the manual states it."""

import asyncio
import json
import re
from functools import partial
from queue import SimpleQueue
from threading import Event

import pytest

from handlers.hosts.streaming import stream_chunks
from tests.support.driving import ask, chunks_for, load
from tests.support.tools import ROOT
from utilities.errors import LoadError
from utilities.lora.registry import Adapters
from utilities.types import RawRequest

MANUAL = (ROOT / "docs/operations.md").read_text()


def stated_figures(row):
    """Return the numbers in the one row of the manual's tables that starts with these words."""
    (figures,) = re.findall(rf"^\| {re.escape(row)}[^|]*\|(.*)", MANUAL, re.MULTILINE)
    return [int(figure.replace(",", "")) for figure in re.findall(r"\d[\d,]*", figures)]


def asking(**parameters):
    return {"inputs": "a", "parameters": parameters}


@pytest.fixture(scope="module")
def frugal(tiny_mpt):
    return load(tiny_mpt, max_request_tokens=4096)


# The first words of the manual's row, which of that row's figures is the limit, and a body with so many.
LIMITS = [
    ("Commas", 0, lambda count: {"prompt": [1] * (count + 1)}),
    ("`logit_bias`", 0, lambda count: asking(logit_bias=dict.fromkeys(range(count), 1))),
    ("JSON values", 0, lambda count: asking(**{f"k{number}": 1 for number in range(count - 2)})),
    ("Characters outside raw prompts", 0, lambda count: {"input": "a" * (count - len("input"))}),
    ("Characters of the prompts", 0, lambda count: {"prompt": "a" * count, "truncate": 1, "echo": True}),
    ("Prompts in a request", 0, lambda count: {"inputs": ["a"] * count}),
    ("Messages", 0, lambda count: {"messages": [{"role": "user"}] * count}),
    ("Tools", 0, lambda count: {"messages": [{"role": "user"}], "tools": [{"function": {"name": "f"}}] * count}),
    ("Return sequences", 0, lambda count: asking(n=count)),
    ("`num_beams`", 0, lambda count: asking(num_beams=count)),
    ("Stop strings", 0, lambda count: asking(stop=["a"] * count)),
    ("Stop strings", 1, lambda count: asking(stop="a" * count)),
    ("`stop_token_ids`", 0, lambda count: asking(stop_token_ids=[1] * count)),
    ("A schema", 0, lambda count: asking(grammar={"type": "regex", "value": "a" * (count - len("start: //"))})),
]


@pytest.mark.parametrize(("row", "place", "body_with"), LIMITS)
def test_one_more_than_the_manual_allows(mpt_service, row, place, body_with):
    limit = stated_figures(row)[place]
    (chunk,) = chunks_for(mpt_service, body_with(limit + 1))
    assert chunk.status in (400, 413)
    assert {str(limit), str(limit + 1)} <= set(re.findall(r"\d+", chunk.data))


@pytest.mark.parametrize(
    ("body", "figure", "limit"),
    [
        ({"prompt": ["z"] * 8, "n": 2, "max_tokens": 256}, 4112, 4096),
        ({"prompt": "z", "logprobs": 20, "max_tokens": 100}, 2100, 2048),
        ({"prompt": "z" * 100, "prompt_logprobs": 20}, 2100, 2048),
        ({"prompt": "z", "num_beams": 32, "max_tokens": 65}, 2080, 2048),
    ],
)
def test_what_the_fields_multiply_to_is_bounded(frugal, body, figure, limit):
    (chunk,) = chunks_for(frugal, body)
    assert chunk.status == 400
    assert re.search(f"at least {figure} .* the limit is {limit}", chunk.data)


def test_a_length_that_the_client_left_open_is_lowered_and_not_refused(frugal):
    usage = ask(frugal, {"messages": [{"role": "user", "content": "z"}], "n": 32, "ignore_eos": True})["usage"]
    assert 32 * usage["prompt_tokens"] + usage["completion_tokens"] == 4096


def test_beams_count_at_admission(tiny_mpt):
    service = load(tiny_mpt, max_rolling_batch_size=1, max_queued_requests=0)
    (chunk,) = chunks_for(service, asking(num_beams=32))
    assert (chunk.status, "needs 32 sequences, and the limit is 1" in chunk.data) == (400, True)


def test_a_stream_that_is_not_read_is_ended(mpt_service, monkeypatch):
    monkeypatch.setattr("handlers.hosts.streaming.MAX_UNREAD_CHARACTERS", 1000)
    monkeypatch.setattr("handlers.hosts.streaming.GRACE_SECONDS", 0)
    body = json.dumps({"prompt": "z", "n": 8, "max_tokens": 2000, "ignore_eos": True, "stream": True}).encode()

    async def read_late():
        stream = stream_chunks(partial(mpt_service.submit, RawRequest(body)))
        await anext(stream)
        while not mpt_service.engine.idle:
            await asyncio.sleep(0.01)
        return [chunk async for chunks in stream for chunk in chunks]

    assert "unread, and the limit is 1000" in asyncio.run(read_late())[-1].data


def test_nesting(mpt_service):
    def nested(depth):
        return (
            json.dumps(asking(max_new_tokens=1))[:-1].encode() + b', "x": ' + b"[" * depth + b"0" + b"]" * depth + b"}"
        )

    limit = stated_figures("JSON nesting")[0]
    assert chunks_for(mpt_service, nested(limit - 1))[0].status == 200
    assert re.search(
        f"recursion limit .* nested more than {limit} deep", chunks_for(mpt_service, nested(limit))[0].data
    )


def test_a_huge_prompt_is_judged_by_a_little_of_it(mpt_service, monkeypatch):
    encode, lengths = mpt_service.vocabulary.encode, []
    monkeypatch.setattr(mpt_service.vocabulary, "encode", lambda text: lengths.append(len(text)) or encode(text))
    (chunk,) = chunks_for(mpt_service, {"inputs": "word " * 4_000_000})
    assert (chunk.status, "20000000 characters, and the limit is 2048" in chunk.data) == (400, True)
    assert sum(lengths) < 100_000


def test_streams_go_on_while_a_prompt_is_tokenized(mpt_service, monkeypatch):
    encode, released = mpt_service.vocabulary.encode, Event()
    monkeypatch.setattr(
        mpt_service.vocabulary,
        "encode",
        lambda text, **how: (text != "slow" or released.wait(60)) and encode(text, **how),
    )

    async def status(prompt):
        raw_request = RawRequest(json.dumps({"inputs": prompt}).encode())
        return [chunks[0].status async for chunks in stream_chunks(partial(mpt_service.submit, raw_request))]

    async def one_beside_the_other():
        slow = asyncio.ensure_future(status("slow"))
        assert (await status("quick"), slow.done()) == ([200], False)
        released.set()
        await slow

    asyncio.run(one_beside_the_other())


def test_a_full_queue_refuses_at_once_and_what_it_admitted_completes(tiny_mpt, monkeypatch):
    service, paused, replies = load(tiny_mpt, max_rolling_batch_size=1, max_queued_requests=1), Event(), SimpleQueue()
    step = service.engine.step
    monkeypatch.setattr(service.engine, "step", lambda: paused.wait() and step())
    for _ in range(2):
        service.submit(RawRequest(b'{"inputs": "a"}'), replies.put)
    monkeypatch.setattr(service.vocabulary, "encode", None)  # nothing is spent on it
    (chunk,) = chunks_for(service, asking())
    paused.set()
    assert (chunk.status, "has 2 sequences, and its limit is 2" in chunk.data) == (429, True)
    assert [replies.get(timeout=60).status for _ in range(2)] == [200, 200]


def test_one_request_cannot_fill_the_queue(tiny_mpt, monkeypatch):
    service, paused, replies = load(tiny_mpt, max_rolling_batch_size=2, max_queued_requests=2), Event(), SimpleQueue()
    step = service.engine.step
    monkeypatch.setattr(service.engine, "step", lambda: paused.wait() and step())
    for sequences in (4, 4, 1, 1, 1):
        service.submit(RawRequest(json.dumps({"prompt": "a", "n": sequences}).encode()), replies.put)
    paused.set()
    assert [replies.get(timeout=60).status for _ in range(5)] == [429, 429, 200, 200, 200]


def test_token_ids_are_refused_before_they_are_decoded_into_a_huge_text(mpt_service, monkeypatch):
    monkeypatch.setattr("utilities.formats.completions.MAX_DECODED_CHARACTERS", 99)
    (chunk,) = chunks_for(mpt_service, {"prompt": [list(mpt_service.vocabulary.encode("z" * 50))] * 2})
    assert (chunk.status, "100 characters, and the limit is 99" in chunk.data) == (400, True)


def test_adapters():
    adapters = Adapters(load=lambda folder: folder)
    for number in range(1024):
        adapters.begin(str(number), ROOT).result()
    with pytest.raises(LoadError, match="the limit is 1024"):
        adapters.begin("another", ROOT).result()
