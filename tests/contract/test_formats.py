import json
import re

import httpx
import pytest

from tests.support import driving
from tests.support.hosts import joined
from utilities.system.machine import default_threads

DAYS, GARDEN = "Monday, Tuesday,", "My garden is"


def text(service, prompt, **parameters):
    return driving.generate(service, prompt, **parameters)["generated_text"]


@pytest.mark.on_every_host
def test_the_log_names_the_cpp_back_end_on_all_our_cores(cpp, server):
    assert "C++ back end" in server.log
    assert f"{default_threads()} thread" in server.log
    assert "no effect" not in server.log.partition("C++ back end")[0]


@pytest.mark.on_every_host
def test_the_log_says_where_the_start_spent_its_time(server):
    assert re.search(r"Started in \d+\.\d s: imports \d+\.\d s", server.log)


@pytest.mark.on_every_host
def test_lmi_reply(server, reference):
    response = server.post({"inputs": DAYS})
    assert response.json() == {"generated_text": text(reference, DAYS, max_new_tokens=30)}
    assert response.headers["content-type"] == "application/json"
    assert response.text.endswith("\n")


def test_lmi_details(server, reference):
    parameters = {"max_new_tokens": 4, "ignore_eos_token": True, "details": True, "top_n_tokens": 2}
    reply = server.generate(DAYS, **parameters)
    assert reply == driving.generate(reference, DAYS, **parameters)
    details = reply["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["inputs"]) == ("length", 4, DAYS)
    assert "".join(token["text"] for token in details["tokens"]) == reply["generated_text"]
    for token, (best, second) in zip(details["tokens"], details["top_tokens"], strict=True):
        assert list(token) == ["id", "text", "log_prob", "special_token"]
        assert token["id"] == best["id"]
        assert 0 >= token["log_prob"] == best["log_prob"] > second["log_prob"]


def test_lmi_list_and_prompt_echo(server, reference):
    replies = server.generate([DAYS, GARDEN], max_new_tokens=3, return_full_text=True)
    assert replies == [{"generated_text": each + text(reference, each, max_new_tokens=3)} for each in (DAYS, GARDEN)]


def test_lmi_return_sequences(server):
    reply = server.generate(GARDEN, n=3, seed=1, temperature=1.5, max_new_tokens=8)
    others = [other["generated_text"] for other in reply["details"]["best_of_sequences"]]
    assert len({reply["generated_text"], *others}) == 3


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.2, "seed": 4}])
@pytest.mark.on_every_host
def test_the_joined_stream_equals_the_plain_reply(server, sampling):
    parameters = {"max_new_tokens": 20, "details": True, **sampling}
    plain, records = server.generate(DAYS, **parameters), server.stream(DAYS, **parameters)
    assert joined(records) == records[-1]["generated_text"] == plain["generated_text"]
    assert [record["token"] for record in records] == plain["details"].pop("tokens")
    assert records[-1]["details"] == plain["details"]
    assert all(list(record) == ["token"] for record in records[:-1])


@pytest.mark.on_every_host
def test_a_stream_is_one_ascii_record_per_write(server):
    with server.open_stream("🦊 🦊", max_new_tokens=50, ignore_eos_token=True) as response:
        writes = list(response.iter_raw())
    assert response.headers["content-type"] == "application/jsonlines"
    assert len(writes) == 50
    assert all(write.isascii() and write.endswith(b"\n") and "token" in json.loads(write) for write in writes)
    # SageMaker merges and splits the writes anywhere, and readers decode each part before they look for lines.
    body = b"".join(writes)
    for size in (1, 7, 300):
        parts = [body[start : start + size] for start in range(0, len(body), size)]
        lines = httpx.Response(200, content=(part.decode().encode() for part in parts)).iter_lines()
        assert list(map(json.loads, lines)) == list(map(json.loads, writes))


def test_jumpstart_is_nested_even_for_one_prompt(server, reference):
    reply = server.ask({"text_inputs": DAYS, "max_new_tokens": 5, "do_sample": False, "top_k": 50, "top_p": 0.95})
    assert reply == [[{"generated_text": text(reference, DAYS, max_new_tokens=5)}]]


def test_jumpstart_has_one_inner_list_per_prompt(server):
    parameters = {"num_return_sequences": 3, "do_sample": True, "seed": 5, "max_new_tokens": 8, "temperature": 1.5}
    together = server.ask({"text_inputs": [DAYS, GARDEN], **parameters})
    assert together == [server.ask({"text_inputs": prompt, **parameters})[0] for prompt in (DAYS, GARDEN)]
    assert [len({sequence["generated_text"] for sequence in prompt}) for prompt in together] == [3, 3]


def test_jumpstart_max_length_counts_the_prompt(server, reference):
    length = len(reference.tokenizer.encode(DAYS)) + 3
    assert server.ask({"text_inputs": DAYS, "max_length": length}) == [
        [{"generated_text": text(reference, DAYS, max_new_tokens=3)}]
    ]


@pytest.mark.on_every_host
def test_jumpstart_bare_text(server, reference):
    response = server.post("Le café est".encode(), content_type="application/x-text")
    assert response.json() == [{"generated_text": text(reference, "Le café est")}]


def test_the_tgi_clients_null_and_neutral_values_count_as_absent(server):
    neutral = {"watermark": False, "stop": [], "seed": None, "best_of": None, "grammar": None, "truncate": None}
    response = server.post({"inputs": DAYS, "stream": None, "parameters": {**neutral, "max_new_tokens": 3}})
    assert response.json() == server.generate(DAYS, max_new_tokens=3)
    assert "x-ignored-parameters" not in response.headers


@pytest.mark.on_every_host
def test_what_has_no_effect_is_reported(server):
    response = server.post({"inputs": DAYS, "model": "prod-ep-7", "parameters": {"model_id": "x", "max_new_tokens": 1}})
    assert (response.status_code, response.headers["x-ignored-parameters"]) == (200, "model, model_id")
    response = server.post({"text_inputs": DAYS, "early_stopping": True, "max_new_tokens": 1})
    assert (response.status_code, response.headers["x-ignored-parameters"]) == (200, "early_stopping")


@pytest.mark.on_every_host
def test_headers_are_not_settings(server):
    headers = {
        "jumpstart_reply": "generated_texts",
        "X-Amzn-SageMaker-Custom-Attributes": "accept_eula=true;batch_size=4",
    }
    response = server.post({"text_inputs": DAYS, "max_new_tokens": 1}, headers=headers)
    assert isinstance(response.json(), list)
