"""Replies under a schema or a regular expression, judged by jsonschema and re."""

import json
import re

import jsonschema
import pytest

from tests.support.checkpoints import write_llama
from tests.support.driving import ask, chunks_for, generate, load
from utilities.errors import RequestError
from utilities.text.grammar import trial as grammar_trial
from utilities.text.grammar.trial import GrammarTrials

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}-\\d$"}, {"type": "null"}]},
    },
    "$defs": {"pet": {"enum": ["cat", "dog", "🦊"]}},
    "required": ["name", "age", "pets", "code"],
    "additionalProperties": False,
}
ASK = [{"role": "user", "content": "Invent a person."}]


def test_fifty_sampled_replies_all_validate(smollm_service):
    asked = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    choices = ask(smollm_service, {"messages": ASK, "n": 50, "seed": 0, "temperature": 1.2, "response_format": asked})[
        "choices"
    ]
    texts = [choice["message"]["content"] for choice in choices]
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)
    assert len(texts) == 50
    assert len(set(texts)) > 40


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": PERSON},
        {"type": "json", "value": json.dumps(PERSON)},
        {"type": "json_schema", "value": {"name": "person", "schema": PERSON}},
        {"type": "json_object", "schema": PERSON},
        {"type": "json_schema", "value": {key: PERSON[key] for key in PERSON if key != "type"}},  # as in TGI's guide
    ],
)
def test_a_random_sentencepiece_model_follows_each_spelling_of_a_schema(tmp_path, grammar):
    reply = generate(load(write_llama(tmp_path)), "hi", grammar=grammar, do_sample=True, seed=1, max_new_tokens=300)
    jsonschema.validate(json.loads(reply["generated_text"]), PERSON)


@pytest.mark.parametrize("pattern", [r"(yes|no)/\d\d", r"^\w{3}\.$", "a\nb\\\\"])
def test_a_regular_expression(mpt_service, pattern):
    reply = generate(mpt_service, "Monday", grammar={"type": "regex", "value": pattern}, do_sample=True, seed=2)
    assert re.fullmatch(pattern, reply["generated_text"], re.ASCII)
    assert reply["details"]["finish_reason"] == "eos_token"


def test_any_end_token_may_end_it_but_none_early(mpt_service):
    reply = generate(mpt_service, "Monday", grammar={"type": "regex", "value": "abc"}, logit_bias={1: 100})
    assert (reply["generated_text"], reply["details"]["tokens"][-1]["id"]) == ("abc", 1)


def test_a_stop_string_cannot_cut_it_and_is_reported(mpt_service):
    (chunk,) = chunks_for(
        mpt_service, {"prompt": "a", "response_format": {"type": "regex", "value": "a,b"}, "stop": ","}
    )
    assert (json.loads(chunk.data)["choices"][0]["text"], chunk.headers["X-Ignored-Parameters"]) == ("a,b", "stop")


@pytest.mark.parametrize("city", [r"Montr\u00e9al", r"Z\u00fcrich"])
def test_a_real_model_copies_an_escape_under_a_schema(smollm_service, city):
    text = f'{{"city": "{city}"}}'
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "additionalProperties": False}
    reply = generate(smollm_service, f"{text}\n" * 3, grammar={"type": "json", "value": schema}, max_new_tokens=30)
    assert reply["generated_text"] == text


def test_a_grammar_is_tried_again_if_its_trial_is_killed(monkeypatch):
    trials, kills_left = GrammarTrials(1, {0: "<end>"}), 3
    ask_worker = grammar_trial._ask

    def kill_and_ask(worker, question):
        nonlocal kills_left
        if isinstance(question, str) and kills_left:
            kills_left -= 1
            worker.kill()
        return ask_worker(worker, question)

    monkeypatch.setattr(grammar_trial, "_ask", kill_and_ask)
    with pytest.raises(RequestError, match="was killed") as refusal:
        trials.find_problem('start: "a"')
    assert refusal.value.status == 503  # only a 400 makes a loose tool go unenforced
    assert (trials.find_problem('start: "a"'), kills_left) == ("", 0)


def test_json_object_needs_no_schema(smollm_service):
    body = {
        "messages": [{"role": "user", "content": 'Repeat this JSON: {"name": "Ann", "age": 30}'}],
        "temperature": 0,
        "max_tokens": 99,
    }
    (choice,) = ask(smollm_service, body | {"response_format": {"type": "json_object"}})["choices"]
    assert isinstance(json.loads(choice["message"]["content"]), dict)


@pytest.mark.parametrize(
    ("asked", "more", "complaint"),
    [
        ({"type": "yaml"}, {}, "response_format.type"),
        ({"type": "json_schema"}, {}, "should hold a JSON schema"),
        ({"type": "json", "value": "{"}, {}, "not valid JSON"),
        ({"type": "json", "value": {"type": "array", "uniqueItems": True}}, {}, "uniqueItems"),
        ({"type": "json", "value": {"$ref": "http://127.0.0.1:9/schema"}}, {}, "cannot be enforced"),
        ({"type": "regex", "value": "("}, {}, "cannot be enforced"),
        ({"type": "regex", "value": "a" * 2**20}, {}, "limit is 1048576"),
        ({"type": "regex", "value": "a"}, {"num_beams": 2}, "num_beams"),
        ({"type": "regex", "value": "a"}, {"min_tokens": 5}, "no token"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused(mpt_service, asked, more, complaint):
    (chunk,) = chunks_for(mpt_service, {"messages": ASK, "response_format": asked, **more})
    assert (chunk.status, complaint in chunk.data) == (400, True), chunk.data
