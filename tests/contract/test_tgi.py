"""TGI's format, through its own client and through huggingface_hub's."""

import re
from statistics import mean

import pytest

from tests.support import clients, driving

DAYS = "Monday, Tuesday,"


@pytest.mark.on_every_host
def test_tgis_client_works_with_no_option_set(server, reference):
    results = clients.through_tgi_client(server, DAYS)
    greedy = driving.generate(reference, DAYS, max_new_tokens=5)

    details = results["plain"]["details"]
    assert [token["id"] for token in details["prefill"]] == reference.tokenizer.encode(DAYS)[-3:]
    assert [token["logprob"] is None for token in details["prefill"]] == [True, False, False]
    assert [best["id"] for best, _ in details["top_tokens"]] == [token["id"] for token in details["tokens"]]
    assert details["seed"] is None

    best = results["best_of"]["details"]
    likelihoods = [mean(token["logprob"] for token in each["tokens"]) for each in (best, *best["best_of_sequences"])]
    assert (len(likelihoods), likelihoods) == (3, sorted(likelihoods, reverse=True))

    again = driving.generate(
        reference, DAYS, max_new_tokens=5, temperature=1.5, seed=results["warm"]["details"]["seed"]
    )
    assert results["warm"]["generated_text"] == again["generated_text"]
    assert re.fullmatch("[0-9]{4}", results["regex"]["generated_text"])

    *others, last = results["stream"]
    assert [event["token"]["id"] for event in results["stream"]] == driving.token_ids(greedy)
    assert {event["generated_text"] for event in others} == {None}
    assert (last["generated_text"], last["details"]["generated_tokens"]) == (greedy["generated_text"], len(others) + 1)

    assert results["chat"]["usage"]["completion_tokens"] <= 5
    kind, message = results["error"]
    assert "max_new_tokens is 5000" in message
    assert kind == "ValidationError" or server.djl_writes_errors


@pytest.mark.on_every_host
def test_the_hubs_client(server, reference):
    text = clients.inference_client(server).text_generation(DAYS, max_new_tokens=5)
    assert text == driving.generate(reference, DAYS, max_new_tokens=5)["generated_text"]

    client = clients.inference_client(server, clients.chat_root(server))
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "seed": 1}
    pieces = [chunk.choices[0].delta.content or "" for chunk in client.chat_completion(**request, stream=True)]
    expected = driving.ask(reference, request)["choices"][0]["message"]["content"]
    assert "".join(pieces) == client.chat_completion(**request).choices[0].message.content == expected
