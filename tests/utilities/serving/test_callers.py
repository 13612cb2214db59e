"""Only requests from one caller share pages of the prefix cache, however they arrive."""

import json
from itertools import count

import pytest

from handlers import LLM
from handlers.hosts import sagemaker
from tests.support.checkpoints import LONGROPE_AFTER, write_llama, write_longrope_phi
from tests.support.driving import ask, chunks_for, load, random_prompt
from tests.support.tools import SUPPORT
from utilities import format_djl_output, generate_text, process_input
from utilities.system.api_key import KEY_VARIABLE

ONE_TOKEN = {"max_new_tokens": 1}
BODIES = {
    "completions": lambda text, keys: {"prompt": text, "max_tokens": 1, **keys},
    "chat": lambda text, keys: {"messages": [{"role": "user", "content": text}], "max_tokens": 1, **keys},
    "messages": lambda text, keys: BODIES["chat"](text, keys) | {"anthropic_version": "1"},
    "responses": lambda text, keys: {"input": text, "max_output_tokens": 1, **keys},
    "lmi": lambda text, keys: {"inputs": text, "parameters": ONE_TOKEN, **keys},
    "lmi's parameters": lambda text, keys: {"inputs": text, "parameters": ONE_TOKEN | keys},
    "dialogs": lambda text, keys: {"inputs": [[{"role": "user", "content": text}]], "parameters": ONE_TOKEN, **keys},
    "jumpstart": lambda text, keys: {"text_inputs": text, **ONE_TOKEN, **keys},
}
KEYS = {
    "cache_salt": lambda name: {"cache_salt": name},
    "user": lambda name: {"user": name},
    "safety_identifier": lambda name: {"safety_identifier": name},
    "metadata.user_id": lambda name: {"metadata": {"user_id": name}},
    "an installation": lambda name: {"metadata": {"user_id": json.dumps({"device_id": name, "session_id": "1"})}},
}
_numbers = count()


def new_text():
    """A text of a few pages, whose first one no other test has sent."""
    return f"{next(_numbers)} " + "my PIN is 1234. " * 8


def cached_tokens(service):
    return service.metrics.registry.get_sample_value("djl_llm_cached_tokens_total")


def hits(service, send, callers):
    """Return whether each caller in turn found any of one new text in the cache."""
    text, found = new_text(), []
    for caller in callers:
        before = cached_tokens(service)
        send(text, caller)
        found.append(cached_tokens(service) > before)
    return found


def assert_kept_apart(service, send):
    first, second = f"Ann {next(_numbers)}", f"Bob {next(_numbers)}"
    assert hits(service, send, [first, second, first, second]) == [False, False, True, True]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def service(llama):
    return load(llama)


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("wire_format", BODIES)
def test_each_key_in_each_format_keeps_them_apart_and_is_not_reported(service, wire_format, key):
    def send(text, name):
        (chunk,) = chunks_for(service, BODIES[wire_format](text, KEYS[key](name)))
        assert (chunk.status, chunk.headers.get("X-Ignored-Parameters")) == (200, None)

    assert_kept_apart(service, send)


def test_the_sessions_of_one_installation_are_one_caller(service):
    def send(text, fields):
        ask(service, BODIES["messages"](text, {"metadata": {"user_id": json.dumps(fields)}}))

    first = {"device_id": "a", "account_uuid": "", "session_id": "1"}
    callers = [
        first,
        first | {"session_id": "2"},
        first | {"account_uuid": "b"},
        {"session_id": "1"},
        {"session_id": "2"},
    ]
    assert hits(service, send, callers) == [False, True, False, False, False]


def test_every_part_of_a_caller_must_be_the_same(service):
    def send(text, caller):
        keys, api_key = caller
        assert chunks_for(service, BODIES["completions"](text, keys), {"x-api-key": api_key})[0].status == 200

    both = {"cache_salt": "a", "user": "b"}
    others = [{}, {"cache_salt": "a"}, {"user": "a"}, {"user": "ab"}, {"cache_salt": "b", "user": "a"}, {"user": [1]}]
    callers = [(both, "key"), (both, "other"), (both, ""), *((keys, "key") for keys in others)]
    assert not any(hits(service, send, callers))
    respelled = {"cache_salt": "a", "safety_identifier": "b", "user": None}
    assert hits(service, send, [(both, "key"), (respelled, "key")]) == [False, True]


def test_the_rest_of_metadata_is_still_reported_or_repeated(service):
    keys = {"metadata": {"user_id": "a", "team": "b"}}
    assert chunks_for(service, BODIES["chat"]("Hi", keys))[0].headers["X-Ignored-Parameters"] == "metadata.team"
    assert ask(service, BODIES["responses"]("Hi", keys))["metadata"] == keys["metadata"]


@pytest.mark.parametrize(
    ("variable", "offered", "status"),
    [("a, b", "a", 200), ("a, b", "b", 200), ("a, b", "a, b", 401), ("a,", "", 401), (",", "", 401), (",", ",", 401)],
)
def test_any_one_of_the_keys_gets_an_answer(service, monkeypatch, variable, offered, status):
    monkeypatch.setenv(KEY_VARIABLE, variable)
    assert chunks_for(service, BODIES["lmi"]("Hi", {}), {"authorization": f"Bearer {offered}"})[0].status == status


@pytest.mark.parametrize("media_type", ["application/x-text", "application/jsonlines"])
def test_the_api_key_counts_for_a_bare_prompt_and_for_each_record(service, media_type):
    def send(text, name):
        records = "\n".join(json.dumps(BODIES["lmi"](each, {})) for each in ("Hi", text))
        body = text if media_type == "application/x-text" else records
        chunks_for(service, body.encode(), {"content-type": media_type, "authorization": f"Bearer {name}"})

    assert_kept_apart(service, send)


def test_each_record_in_the_toolkit_has_its_own_caller(service):
    def send(text, name):
        lines = "\n".join(json.dumps(body) for body in [BODIES["lmi"]("Hi", {}), BODIES["lmi"](text, {"user": name})])
        sagemaker.predict_fn(sagemaker.input_fn(lines, "application/jsonlines"), service)

    assert_kept_apart(service, send)


def test_an_input_formatter_cannot_drop_the_caller(llama):
    service = load(llama, formatters=SUPPORT / "formatted_model.py")
    assert_kept_apart(service, lambda text, name: ask(service, {"question": text, "user": name}))


def test_in_this_process(llama):
    llm = LLM(llama, device_id=-1)
    assert_kept_apart(llm._service, lambda text, name: llm.generate(text, max_tokens=1, cache_salt=name))


def test_a_script_keeps_them_apart_or_else_shares_nothing(service, djl_python):
    def to_input(text, name):
        inputs = djl_python.Input()
        inputs.content.add("data", json.dumps(BODIES["lmi's parameters"](text, {}) | {"user": name}).encode())
        return inputs

    def inference(inputs, also_read=None):
        prompts, model_kwargs = process_input(inputs, use_parameters_key=True)
        assert model_kwargs == ONE_TOKEN
        if also_read:
            process_input(also_read, use_parameters_key=True)
        return generate_text(service, None, prompts, model_kwargs)

    def send(text, names):
        first, *later = (to_input(text, name) for name in names.split(" and "))
        assert format_djl_output(inference)(inputs=first, also_read=later and later[0]).code == 200

    assert_kept_apart(service, send)
    assert not any(hits(service, send, ["Ann and Bob", "Ann", "Bob"]))
    reads_by_itself = format_djl_output(lambda inputs: generate_text(service, None, inputs.get_as_json()["inputs"], {}))
    assert not any(hits(service, lambda text, name: reads_by_itself(to_input(text, name)), ["Ann", "Bob"]))


def test_an_inference_of_ones_own_gets_no_prompt_without_the_key(djl_python, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "a")
    inputs, inference = djl_python.Input(), format_djl_output(process_input)
    inputs.content.add("data", b'{"text_inputs": "Hi"}')
    assert inference(inputs).code == 401
    inputs.properties["X-Api-Key"] = "a"
    assert inference(inputs).code == 200


def pages_kept_after_each(pool, service, body):
    """Return how many pages a request added to the cache, for a first caller, another, and the first again."""
    added = []
    for name in ("Ann", "Bob", "Ann"):
        before = pool.kept
        ask(service, body | {"user": name})
        added.append(pool.kept - before)
    return added


@pytest.mark.parametrize("parameters", [{"num_beams": 2}, {"n": 2, "temperature": 1, "seed": 1}], ids=str)
def test_no_page_of_a_beam_or_a_further_sequence_is_shared(service, parameters):
    body = {"prompt": random_prompt(60, next(_numbers)), "max_tokens": 40, "ignore_eos": True, **parameters}
    first, other, again = pages_kept_after_each(service.engine.scheduler.pool, service, body)
    assert first == other > 2 > again


def test_nor_one_with_longropes_long_frequencies(tmp_path):
    service = load(write_longrope_phi(tmp_path))
    body = {"prompt": random_prompt(LONGROPE_AFTER - 3), "max_tokens": 8, "ignore_eos": True}
    first, other, again = pages_kept_after_each(service.engine.scheduler.pool, service, body)
    assert first == other > again == 0


def test_nor_one_of_the_draft_models(cpp, llama):
    service = load(llama, speculative_draft_model=llama)
    body = {"prompt": random_prompt(70), "max_tokens": 10, "temperature": 0, "ignore_eos": True}
    assert pages_kept_after_each(service.engine.draft_model.kv_cache.pool, service, body) == [2, 2, 0]
