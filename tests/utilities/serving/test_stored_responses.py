"""Stored responses, through OpenAI's client where it can reach them."""

import json
import math
import random
import threading
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList

from tests.support import hosts
from tests.support.chat_formats import MAY_THINK, THINK_TOKENS
from tests.support.driving import ask, chunks_for, load
from tests.support.scripted import events_in, load_chat_model, steer
from utilities.formats.callers import identify_caller
from utilities.formats.responses import RESPONSES
from utilities.serving import response_store, stored_responses
from utilities.serving.response_store import ResponseStore, StoredItem, StoredResponse
from utilities.types import RawRequest, wait_for_chunks

ASK = {"model": "m", "input": "Hi", "temperature": 0}
REPLY = "<think>Hm.</think>Hello."


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    return load_chat_model(tmp_path_factory.mktemp("stored"), MAY_THINK, added=THINK_TOKENS)


@pytest.fixture
def service(loaded):
    loaded.responses = ResponseStore(1 << 20, 100)
    steer(loaded, REPLY)
    return loaded


@pytest.fixture(scope="module")
def client(loaded):
    with (
        hosts.embedded_in_thread(loaded) as url,
        openai.OpenAI(base_url=f"{url}/invocations", api_key="first", max_retries=0) as opened,
    ):
        yield opened


@pytest.fixture
def prompts(service, monkeypatch):
    """The prompt of each request that reaches the engine."""
    seen, build = [], service._build_sequences

    def record_and_build(parsed, *rest):
        seen.append(parsed.prompts[0].text)
        steer(service, REPLY)
        return build(parsed, *rest)

    monkeypatch.setattr(service, "_build_sequences", record_and_build)
    return seen


def user(text):
    return {"role": "user", "content": text}


def references(response):
    return [{"type": "item_reference", "id": item["id"]} for item in response["output"]]


def query(service, request_type, response_id):
    (chunk,) = chunks_for(service, {"requestType": request_type, "response_id": response_id})
    return chunk.status, json.loads(chunk.data)


def test_each_way_to_go_on_makes_the_prompt_of_the_whole_conversation(service, prompts):
    first = ask(service, ASK | {"instructions": "Only for the first."})
    streamed = chunks_for(service, ASK | {"input": "And?", "previous_response_id": first["id"], "stream": True})
    second = events_in(streamed)[-1]["response"]
    third = ask(service, ASK | {"input": "So?", "previous_response_id": second["id"]})
    assert (third["store"], third["previous_response_id"]) == (True, second["id"])
    bare = [{"id": item["id"]} for item in second["output"]]
    ask(service, ASK | {"input": [user("Hi"), *references(first), user("And?"), *bare, user("So?")]})
    whole = {"input": [user("Hi"), *first["output"], user("And?"), *second["output"], user("So?")]}
    assert prompts[2:] == [RESPONSES.parse(whole, service.model_info, "responses").prompts[0].text] * 2
    assert prompts[2].count("Hello.") == 2


def test_the_client_retrieves_lists_and_deletes(prompts, client):
    first = client.responses.create(**ASK)
    second = client.responses.create(**ASK | {"input": "And?"}, previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    items = list(client.responses.input_items.list(second.id, limit=3, order="asc"))
    assert [item.content[0].text for item in items] == ["Hi", "Hm.", "Hello.", "And?"]
    newest = client.responses.input_items.with_raw_response.list(second.id, limit=3).http_response.json()
    assert [item.id for item in ResponseItemList.model_validate(newest).data] == [item.id for item in items[:0:-1]]
    with pytest.raises(openai.BadRequestError, match="stream: should be"):
        client.responses.retrieve(first.id, stream=True)

    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=f"Response with id .*{first.id}.* not found"):
        client.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(**ASK, previous_response_id=first.id)
    assert (raised.value.code, raised.value.param) == ("previous_response_not_found", "previous_response_id")
    client.responses.create(**ASK, previous_response_id=second.id, store=False)
    assert prompts[-1].count("Hello.") == 2


def test_another_key_finds_nothing(service, client):
    mine = client.responses.create(**ASK)
    other = client.with_options(api_key="second").responses
    for attempt in (other.retrieve, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(mine.id)
    with pytest.raises(openai.BadRequestError, match="previous_response_not_found"):
        other.create(**ASK, previous_response_id=mine.id)
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        other.create(model="m", input=[{"type": "item_reference", "id": mine.output[0].id}])
    assert client.responses.retrieve(mine.id) == mine


def test_a_client_cannot_choose_an_id(service):
    body = ASK | {"input": [user("Hi") | {"id": "msg_chosen"}]}
    (chunk,) = chunks_for(service, body, {"x-request-id": "chosen"})
    assert "chosen" not in chunk.data
    assert chunks_for(service, ASK | {"input": [{"id": "msg_chosen"}]})[0].status == 404


def test_nothing_is_kept_of_what_is_not_stored_or_is_deleted(service):
    assert ask(service, ASK | {"store": False})["store"] is False
    batch = chunks_for(service, f"{json.dumps(ASK)}\n".encode() * 2, {"content-type": "application/jsonlines"})
    assert "".join(chunk.data for chunk in batch).count('"store": false') == 2
    assert len(service.responses) == 0
    assert query(service, "DELETE_RESPONSE", ask(service, ASK)["id"])[1]["deleted"]
    assert (len(service.responses), service.responses.used_bytes) == (0, 0)


@pytest.mark.parametrize(("max_bytes", "header"), [(0, "store"), (100, "store"), (1000, None)])
def test_a_response_with_no_room_says_so(service, max_bytes, header):
    service.responses = ResponseStore(max_bytes, 100)
    (chunk,) = chunks_for(service, ASK | {"store": True})
    assert (json.loads(chunk.data)["store"], chunk.headers.get("X-Ignored-Parameters")) == (False, header)
    assert service.responses.used_bytes == 0


def test_the_items_of_a_stream_that_was_stopped_can_be_referred_to(service, prompts):
    body = json.dumps(ASK | {"stream": True, "ignore_eos": True}).encode()
    chunks = wait_for_chunks(lambda send: service.submit(RawRequest(body), send))
    created, _, added = events_in([next(chunks) for _ in range(3)])
    chunks.close()
    assert query(service, "GET_RESPONSE", created["response"]["id"])[1]["status"] == "cancelled"
    assert ask(service, ASK | {"input": [user("Hi"), {"id": added["item"]["id"]}, user("And?")]})["store"]


def test_a_stream_can_be_continued_and_deleted_while_it_is_written(service):
    """DJL never says that a client has stopped a stream. Here the client is so slow that it holds the reply up."""
    events, go_on, has_ended = SimpleQueue(), threading.Event(), threading.Event()

    def send(chunk):
        events.put(chunk)
        if "output_item.added" in chunk.data:
            go_on.wait(60)
        if chunk.last:
            has_ended.set()

    service.submit(RawRequest(json.dumps(ASK | {"stream": True}).encode()), send)
    try:
        created, _, added = events_in([events.get(timeout=60) for _ in range(3)])
        response_id, owner = created["response"]["id"], identify_caller({})
        assert service.responses.find_item(owner, added["item"]["id"])
        assert query(service, "GET_RESPONSE", response_id)[1]["status"] == "in_progress"
        assert query(service, "DELETE_RESPONSE", response_id)[0] == 200
    finally:
        go_on.set()
    assert has_ended.wait(60)
    assert (query(service, "GET_RESPONSE", response_id)[0], service.responses.used_bytes) == (404, 0)


def test_an_item_that_the_conversation_has_already_is_refused(service):
    first = ask(service, ASK)
    for again in (first["output"], references(first)):
        (chunk,) = chunks_for(service, ASK | {"input": again, "previous_response_id": first["id"]})
        assert "is in the conversation twice" in chunk.data


def test_neither_settings_nor_what_a_compaction_stands_for_carry_over(service, prompts):
    update = {"type": "configuration_update", "reasoning": {"effort": "low"}}
    first = ask(service, ASK | {"input": [user("Hello there"), update]})
    second = ask(service, ASK | {"previous_response_id": first["id"], "reasoning": {"effort": "high"}})
    assert second["reasoning"]["effort"] == "high"
    summary = ask(service, ASK | {"previous_response_id": second["id"], "input": [{"type": "compaction_trigger"}]})
    ask(service, ASK | {"previous_response_id": summary["id"]})
    assert ["Hello there" in prompt for prompt in prompts] == [True, True, True, False]


def test_what_an_input_formatter_adds_is_neither_repeated_nor_revealed(service, prompts, monkeypatch):
    def add_policy(body):
        return body | {"input": [{"role": "system", "content": "POLICY"}, user(body["input"])]}

    with monkeypatch.context() as patch:
        patch.setattr(service, "formatters", replace(service.formatters, for_input=add_policy))
        second = ask(service, ASK | {"previous_response_id": ask(service, ASK)["id"]})
    third = ask(service, ASK | {"previous_response_id": second["id"]})
    assert [prompt.count("POLICY") for prompt in prompts] == [1, 1, 1]
    assert query(service, "LIST_INPUT_ITEMS", third["id"])[0] == 403


def test_nothing_is_encoded_past_an_output_formatter(service, monkeypatch):
    monkeypatch.setattr(service, "formatters", replace(service.formatters, for_output=dict))
    thought, _ = ask(service, ASK | {"store": False})["output"]
    assert "encrypted_content" not in thought
    assert chunks_for(service, ASK | {"input": [user("Hi"), {"type": "compaction_trigger"}]})[0].status == 403


def test_references_cannot_pass_the_limits_of_a_body(service, monkeypatch):
    monkeypatch.setattr(stored_responses, "MAX_RECALLED_BYTES", 1000)
    (chunk,) = chunks_for(service, ASK | {"input": references(ask(service, ASK)) * 10})
    assert chunk.status == 400
    assert "bytes, and the limit is 1000" in chunk.data


def test_retrieval_does_not_bypass_a_formatter(service, monkeypatch):
    def redact(response):
        return response | {"output": []}

    monkeypatch.setattr(service, "formatters", replace(service.formatters, for_output=redact))
    response = ask(service, ASK)
    assert [query(service, kind, response["id"])[0] for kind in stored_responses.RESPONSE_QUERIES] == [403, 403, 200]


def test_any_request_frees_what_has_expired(service, monkeypatch):
    ask(service, ASK)
    monkeypatch.setattr(response_store, "time", SimpleNamespace(monotonic=lambda: math.inf))
    ask(service, {"inputs": "Hi", "parameters": {"max_new_tokens": 1}})
    assert service.responses.used_bytes == 0


def test_a_batch_cannot_multiply_a_stored_response(service):
    line = json.dumps({"requestType": "GET_RESPONSE", "response_id": ask(service, ASK)["id"]})
    chunks = chunks_for(service, f"{line}\n{line}".encode(), {"content-type": "application/jsonlines"})
    assert "".join(chunk.data for chunk in chunks).count("The body has no prompt") == 2


def test_a_conversation_can_change_model(tiny_mpt):
    options = {"served_model_name": "main", "models": {"other": str(tiny_mpt)}, "max_model_len": 256}
    with closing(load(tiny_mpt, **options)) as router:
        first = ask(router, ASK | {"model": "other", "max_output_tokens": 2})
        second = ask(router, ASK | {"model": "main", "max_output_tokens": 2, "previous_response_id": first["id"]})
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
        assert query(router, "GET_RESPONSE", first["id"]) == (200, first)
        assert len(router.responses) == 2


def stored(name, earlier=(), length=0):
    head, item = (StoredItem.of(b"", {"id": each, "text": "z" * length}) for each in (name, f"item {name}"))
    return StoredResponse(head, list(earlier), [item], last_use=response_store.time.monotonic())


def test_the_least_recently_used_go_first_and_the_idle_expire(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(response_store, "time", clock)
    store = ResponseStore(2500, max_idle_seconds=10)
    for name in "ab":
        store.add(stored(name))
    store.find(b"", "a")
    store.add(stored("c"))
    assert [bool(store.find_item(b"", f"item {name}")) for name in "abc"] == [True, False, True]
    clock.monotonic = lambda: 9
    store.find(b"", "c")
    clock.monotonic = lambda: 11
    assert [bool(store.find(b"", name)) for name in "ac"] == [False, True]


def test_shared_items_count_once_and_the_bound_always_holds():
    store, choose, added = ResponseStore(20_000, 1e6), random.Random(0), [stored("root")]
    for number in range(300):
        added.append(stored(str(number), choose.choice(added[-5:]).items[-6:], choose.randrange(1000)))
        assert store.add(added[-1])
        store.delete(b"", str(choose.randrange(2 * number + 1)))
        held = list(store._responses.values())
        items = {item.id: item for response in held for item in response.items}
        assert store._items == items
        expected = sum(response.own_size for response in held) + sum(item.size for item in items.values())
        assert store.used_bytes == expected <= 20_000
