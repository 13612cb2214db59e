import json

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from handlers.hosts import sagemaker
from tests.support.batches import CHAT, CHAT_URL, batch_line
from tests.support.checkpoints import write_encoder
from tests.support.driving import ask, chunks_for, load
from tests.utilities.serving.test_batch_transform import JSON_LINES, results
from utilities.formatters.hooks import Formatters


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def expected_text(mpt_service):
    return ask(mpt_service, CHAT)["choices"][0]["message"]["content"]


def test_each_url_is_answered_by_its_model_as_openais_library_expects(tmp_path, tiny_mpt, expected_text):
    embedder = {"model_id": str(write_encoder(tmp_path)), "task": "text-embedding"}
    service = load(tiny_mpt, models=json.dumps({"embedder": embedder}))
    completion = {"prompt": "Monday", "max_tokens": 3, "temperature": 0}
    lines = [
        batch_line("chat", CHAT | {"stream": True}),
        batch_line("completion", completion, "/v1/completions"),
        batch_line("response", {"input": "Monday", "max_output_tokens": 4, "temperature": 0}, "/v1/responses"),
        batch_line("embedding", {"input": "Monday"}, "/v1/embeddings"),
        batch_line("claude", CHAT, "/v1/messages"),
        batch_line(7, CHAT, "/chat/completions"),
    ]
    found = results(service, "\n".join(lines), JSON_LINES)
    assert [result["custom_id"] for result in found] == ["chat", "completion", "response", "embedding", "claude", 7]
    assert {(result["response"]["status_code"], result["error"]) for result in found} == {(200, None)}
    assert len({result["id"] for result in found} | {result["response"]["request_id"] for result in found}) == 12
    chat, completed, response, embedding, claude, _ = (result["response"]["body"] for result in found)
    assert ChatCompletion.model_validate(chat).choices[0].message.content == expected_text == text_of(found[-1])
    assert Response.model_validate(response).output_text == expected_text == claude["content"][0]["text"]
    assert Completion.model_validate(completed).choices[0].text == ask(service, completion)["choices"][0]["text"]
    (vector,) = CreateEmbeddingResponse.model_validate(embedding).data
    assert vector.embedding == ask(service, {"model": "embedder", "input": ["Monday"]})["data"][0]["embedding"]


def test_a_line_that_holds_no_request_fails_alone_and_keeps_its_id(mpt_service, expected_text):
    good = json.loads(batch_line("a", CHAT))
    complaints = {
        json.dumps(good)[:30]: ("a", "Record 1: not JSON"),
        json.dumps(good | {"url": "/v1/images/generations"}): ("a", "Record 2: url: should be one of"),
        json.dumps(good | {"method": "GET"}): ("a", "Record 3: method: should be 'POST'"),
        json.dumps(good | {"body": json.dumps(CHAT)}): ("a", "Record 4: body: should be"),
        json.dumps({"custom_id": "a", "url": CHAT_URL}): ("a", "Record 5: body: "),
        json.dumps(good | {"custom_id": None}): (None, "Record 6: custom_id: should be a string"),
        "[1]": (None, "Record 7: should be an object"),
    }
    *bad, last = results(mpt_service, "\n".join([*complaints, json.dumps(good)]), JSON_LINES)
    for result, (custom_id, complaint) in zip(bad, complaints.values(), strict=True):
        assert (result["custom_id"], result["response"]) == (custom_id, None)
        assert result["error"]["message"].startswith(complaint)
    assert text_of(last) == expected_text


def test_a_line_that_overflows_fails_whichever_client_sent_the_batch(mpt_service):
    line = batch_line("a", {"input": "Monday", "max_output_tokens": 10**5, "stream": True}, "/v1/responses")
    (chunk,) = chunks_for(mpt_service, line.encode(), {"originator": "codex_exec"})
    response = json.loads(chunk.data)["response"]
    assert (response["status_code"], response["body"]["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("content_type", [JSON_LINES, "application/json"])
def test_a_lone_line_gets_its_result_line_even_if_it_fails(mpt_service, expected_text, content_type):
    (good,) = results(mpt_service, batch_line("a", CHAT), content_type)
    (bad,) = results(mpt_service, batch_line('"body": null', CHAT | {"max_tokens": -1}), content_type)
    (alone,) = chunks_for(mpt_service, CHAT | {"max_tokens": -1}, route="openai")
    assert (text_of(good), bad["custom_id"], bad["error"]) == (expected_text, '"body": null', None)
    assert (bad["response"]["status_code"], bad["response"]["body"]) == (400, json.loads(alone.data))


def test_a_lone_line_that_is_cut_short_keeps_its_id(mpt_service):
    (result,) = results(mpt_service, batch_line("a", CHAT)[:-9], JSON_LINES)
    assert (result["custom_id"], result["error"]["code"]) == ("a", "invalid_request")


def test_a_record_with_a_prompt_of_its_own_is_not_a_batch_line(mpt_service):
    record = json.dumps({"custom_id": "a", "url": "b", "body": "c", "inputs": "Monday"})
    assert results(mpt_service, f"{record}\n{record}", JSON_LINES) == [ask(mpt_service, {"inputs": "Monday"})] * 2


@pytest.mark.parametrize(("text", "body"), [("{not\nJSON", "{not\nJSON"), ('{\r\n"a": 1}', {"a": 1})])
def test_a_formatters_text_leaves_the_result_line_whole(mpt_service, monkeypatch, text, body):
    monkeypatch.setattr(mpt_service, "formatters", Formatters(for_output=lambda _: text))
    (result,) = results(mpt_service, batch_line("a", CHAT), JSON_LINES)
    assert result["response"]["body"] == body


@pytest.mark.parametrize("count", [1, 2])
def test_the_toolkit_answers_batch_lines_too(mpt_service, expected_text, count):
    data = sagemaker.input_fn(f"{batch_line('a', CHAT)}\n" * count, JSON_LINES)
    reply = sagemaker.output_fn(sagemaker.predict_fn(data, mpt_service), JSON_LINES)
    assert [text_of(json.loads(line)) for line in reply.removesuffix("\n").split("\n")] == [expected_text] * count
