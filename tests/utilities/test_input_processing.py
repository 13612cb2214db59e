import codecs
import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.driving import ask, chunks_for, load
from utilities.errors import RequestError
from utilities.formats.chat import ChatParameters
from utilities.formats.completions import CompletionParameters
from utilities.formats.lmi import LmiParameters
from utilities.formats.registry import ROUTE_RENDERERS
from utilities.input_processing import read_body
from utilities.types import RawRequest

BODY = '{"inputs": "café"}'
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.integers(-2, 40)
    | st.floats()
    | st.floats(0, 2)
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["0", "5", "999", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)
NAMES = {*LmiParameters.model_fields, *ChatParameters.model_fields, *CompletionParameters.model_fields}
PARAMETERS = st.dictionaries(st.sampled_from([*sorted(NAMES), *ChatParameters.SYNONYMS, "é\n"]), VALUES, max_size=3)
MESSAGES = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant", "tool"])},
        optional={"content": st.just("Hi") | VALUES, "tool_calls": VALUES, "name": VALUES},
    ),
    max_size=2,
)
PROMPTS = st.just("Monday") | st.just(["a", "b"]) | VALUES
BODIES = (
    st.fixed_dictionaries({"inputs": PROMPTS, "parameters": PARAMETERS | VALUES}, optional={"stream": VALUES})
    | st.builds(lambda prompt, parameters: {"text_inputs": prompt, **parameters}, PROMPTS, PARAMETERS)
    | st.builds(lambda prompt, parameters: {"prompt": prompt, **parameters}, PROMPTS, PARAMETERS)
    | st.builds(lambda turns, parameters: {"messages": turns, "max_tokens": 5, **parameters}, MESSAGES, PARAMETERS)
    | st.fixed_dictionaries({"inputs": MESSAGES | st.lists(MESSAGES, max_size=2), "parameters": PARAMETERS})
    | st.binary(max_size=20)
)


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (BODY.encode(), None),
        (BODY.encode(), "Application/JSON; charset=UTF-8"),
        (BODY.encode(), "application/x-www-form-urlencoded"),
        (BODY.encode(), "text/plain;charset=ISO-8859-1"),
        (codecs.BOM_UTF8 + BODY.encode() + b"\r\n", "application/json"),
        (BODY.encode("utf-16"), "application/json"),
        (BODY.encode("utf-16-le"), "application/json; charset=utf-16le"),
        ("café".encode(), "application/x-text"),
        ("café".encode("utf-8-sig"), "text/plain"),
        ("café".encode("utf-16"), "application/x-text; charset=utf-16"),
    ],
)
def test_ordinary_bodies_read_the_same(body, content_type):
    raw_request = RawRequest(body, {"content-type": content_type} if content_type else {})
    assert read_body(raw_request) in ("café", {"inputs": "café"})


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (BODY.encode("latin-1"), "application/json; charset=iso-8859-1"),
        ("café".encode("cp1252"), "text/plain"),
        ("你好".encode("utf-16-le"), "application/x-text; charset=utf-16le"),  # these bytes are valid UTF-8 too
    ],
)
def test_a_body_that_could_be_misread_is_refused_with_the_remedy(body, content_type):
    with pytest.raises(RequestError, match="Send UTF-8") as refusal:
        read_body(RawRequest(body, {"content-type": content_type}))
    assert refusal.value.status == 400


@pytest.mark.parametrize("piece", ["a,", '{"'])
def test_a_huge_prompts_punctuation_is_only_text(mpt_service, piece):
    parameters = {"truncate": 8, "max_new_tokens": 2}
    huge, short = ({"inputs": piece * count, "parameters": parameters} for count in (2_200_000, 100))
    assert ask(mpt_service, huge) == ask(mpt_service, short)


@given(st.lists(st.text('\\",n', max_size=6), min_size=2, max_size=5), st.integers(1, 8))
def test_no_escape_hides_a_comma_or_shows_one(texts, block_bytes):
    def read(limit):
        limits = {"SEPARATOR_LIMITS": {"commas": (b",", limit)}, "BLOCK_BYTES": block_bytes}
        with patch.multiple("utilities.input_processing", **limits):
            return read_body(RawRequest(json.dumps({"inputs": texts}).encode()))

    assert read(len(texts) - 1) == {"inputs": texts}
    with pytest.raises(RequestError, match="commas outside its strings"):
        read(len(texts) - 2)


@settings(max_examples=1000)
@given(body=BODIES, route=st.sampled_from(list(ROUTE_RENDERERS)))
def test_no_body_gets_a_5xx_or_a_broken_reply(mpt_service, body, route):
    for chunk in chunks_for(mpt_service, body, route=route):
        assert chunk.status in (200, 400, 422), chunk.data
        assert chunk.data.endswith("\n")
        assert "Internal error" not in chunk.data
        json.loads(chunk.data.removeprefix("data: ").replace("[DONE]", "[]").encode())


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({}, 0),
        ({"top_p": 1, "top_k": 0, "seed": 3, "typical_p": None}, 0),
        ({"temperature": 0, "do_sample": True}, 0),
        ({"temperature": 1e-30}, 0),
        ({"temperature": 1.4, "top_k": 5, "do_sample": False}, 0),
        ({"temperature": 1.4}, 1.4),
        *(
            ({key: value}, 1)
            for key, value in [("top_k", 5), ("top_p", 0.9), ("min_p", 0.1), ("typical_p", 0.5), ("n", 2)]
        ),
        ({"do_sample": True}, 1),
    ],
)
def test_when_sampling_is_on(parameters, temperature):
    assert LmiParameters.parse(parameters).sampling(0).temperature == temperature


def test_every_parameter_reaches_the_sampler():
    given_values = {
        "temperature": 0.7,
        "top_k": 4,
        "top_p": 0.8,
        "min_p": 0.1,
        "typical_p": 0.9,
        "logit_bias": {5: 1.0},
    }
    given_values |= {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": 0.3,
        "no_repeat_ngram_size": 2,
    }
    sampling = LmiParameters.parse({**given_values, "seed": 7}).sampling(3, banned_sequences=((4, 2),))
    assert vars(sampling) == {**given_values, "seed": (7, 3), "banned_sequences": ((4, 2),)}


def test_jumpstarts_other_reply_shape(tiny_mpt, mpt_service):
    service, body = load(tiny_mpt, jumpstart_reply="generated_texts"), {"text_inputs": ["a", "b"], "n": 2, "seed": 1}
    nested, flat = (json.loads(chunks_for(host, body)[0].data) for host in (mpt_service, service))
    assert flat == {"generated_texts": [sequence["generated_text"] for prompt in nested for sequence in prompt]}
    (bare,) = chunks_for(service, b"a", {"content-type": "application/x-text"})
    assert list(json.loads(bare.data)) == ["generated_text"]
