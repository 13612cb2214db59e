import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.hosts import joined

DAYS = "Monday, Tuesday,"
DIALOG = [{"role": "user", "content": "Hi"}]


def lmi(**parameters):
    return {"inputs": DAYS, "parameters": parameters}


BAD = [
    (b"", ["empty"]),
    (b'{"inputs": "a",', ["not valid JSON"]),
    (b'{"inputs": "\\ud800"}', ["not valid JSON"]),
    (b'{"inputs": "\xff"}', ["UTF-8"]),
    (b"[" * 5000, ["nested more than 200"]),
    (["a"], ["not an object"]),
    ({"question": DAYS}, ["messages", "prompt", "inputs", "text_inputs"]),
    ({"inputs": ""}, ["inputs", "at least 1"]),
    ({"inputs": []}, ["inputs", "1 to 1024"]),
    ({"inputs": 5}, ["inputs", "string"]),
    ({"inputs": [[DAYS]]}, ["inputs", "string"]),
    ({"inputs": [DIALOG, DAYS]}, ["inputs.1", "list"]),
    ({"inputs": [{"role": "robot", "content": "Hi"}]}, ["inputs.0.role", "'user'"]),
    ({"messages": []}, ["messages", "required"]),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, ["messages.0.content", "base64"]),
    ({"messages": DIALOG, "tool_choice": "required"}, ["tool_choice", "tools"]),
    ({"messages": DIALOG, "tools": [{"function": {"name": "a b"}}]}, ["tools.0.function.name"]),
    ({"messages": DIALOG, "best_of": 2, "stream": True}, ["best_of"]),
    ({"prompt": [5, 999999]}, ["prompt", "token ids"]),
    ({"prompt": DAYS, "suffix": "Friday"}, ["suffix"]),
    ({"inputs": DAYS, "parameters": "fast"}, ["parameters"]),
    ({"inputs": [DAYS, DAYS], "stream": True}, ["stream", "1 sequence"]),
    ({"inputs": DAYS, "stream": True, "parameters": {"top_p": 7}}, ["parameters.top_p", "1", "7"]),
    ({"inputs": DAYS, "adapters": "nope"}, ["no adapter", "nope"]),
    (lmi(adapter_id="nope"), ["no adapter", "nope"]),
    (lmi(temperature=-1), ["parameters.temperature", "0"]),
    (lmi(temperature="hot\r\n🦊"), ["parameters.temperature", "number"]),
    (lmi(temperature=float("nan")), ["parameters.temperature", "finite"]),
    (lmi(max_tokens=3, max_new_tokens=4), ["max_tokens", "max_new_tokens", "differ"]),
    ({"inputs": " cat" * 1_000_000}, ["inputs", "over 2048 tokens", "1024"]),
    ({"inputs": [DAYS] * 1024, "parameters": {"n": 128}}, ["131072 sequences", "1056"]),
    (lmi(max_tokens=0), ["parameters.max_tokens", "1"]),
    (lmi(max_new_tokens=True), ["parameters.max_new_tokens", "number"]),
    (lmi(min_new_tokens=9, max_new_tokens=5), ["min_new_tokens", "9", "5"]),
    (lmi(logit_bias={"999999": 1}), ["logit_bias", "999999"]),
    (lmi(stop=[5]), ["parameters.stop", "string"]),
    (lmi(num_beams=2, n=3), ["num_beams", "3"]),
    ({"text_inputs": DAYS, "max_lenght": 9}, ["max_lenght", "max_length"]),
    ({"text_inputs": DAYS, "max_length": 1}, ["max_length", "counts the prompt"]),
    ({"text_inputs": [DAYS, None]}, ["text_inputs", "null"]),
]


def refusal(response):
    """The message, from DJL's form of an error or from OpenAI's."""
    body = response.json()
    error = body["error"] if isinstance(body["error"], dict) else {"code": body["code"], "message": body["error"]}
    assert response.status_code == error["code"] == 400, response.text
    return error["message"]


@pytest.mark.on_every_host
def test_bad_requests_get_a_400_that_names_the_field_and_the_limit(server):
    for body, words in BAD:
        message = refusal(server.post(body))
        assert all(word in message for word in words), (body, message)


def test_an_over_long_prompt_is_refused_with_its_count_and_the_limit(server, reference):
    def prompt(tokens):
        text = "<|endoftext|>" * tokens
        assert len(reference.tokenizer.encode(text)) == tokens
        return text

    for tokens, parameters in [(1100, {}), (1020, {"max_new_tokens": 50})]:
        message = refusal(server.post({"inputs": prompt(tokens), "parameters": parameters}))
        assert f"{tokens} tokens" in message
        assert "limit is 1024" in message
    assert server.generate(prompt(1020), ignore_eos_token=True, details=True)["details"]["generated_tokens"] == 4


@pytest.mark.on_every_host
def test_error_bodies_that_we_write_end_with_a_newline(server):
    assert server.post({"inputs": ""}).text.endswith("\n") != server.djl_writes_errors


@pytest.mark.on_every_host
def test_a_form_body_is_served_or_told_which_header_to_send(server):
    response = server.post(lmi(max_new_tokens=2), content_type="application/x-www-form-urlencoded")
    if server.host == "embedded":
        assert response.json() == server.generate(DAYS, max_new_tokens=2)
    else:
        assert "Content-Type: application/json" in refusal(response)


@pytest.mark.on_every_host
def test_a_bad_request_leaves_a_running_stream_intact(server):
    parameters = {"max_new_tokens": 100, "ignore_eos_token": True}
    with server.open_stream(DAYS, **parameters) as response:
        lines = response.iter_lines()
        first = next(lines)
        refusal(server.post({"inputs": ""}))
        records = [json.loads(line) for line in (first, *lines)]
    assert joined(records) == server.generate(DAYS, **parameters)["generated_text"]


@pytest.mark.parametrize("bad_one", [0, 2])
@pytest.mark.on_every_host
def test_of_four_callers_only_the_bad_one_fails(server, bad_one):
    bodies = [lmi(max_new_tokens=number + 2) for number in range(4)]
    expected = [server.ask(body) for body in bodies]
    bodies[bad_one] = b"{broken"
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(server.post, bodies))
    failed = responses.pop(bad_one)
    del expected[bad_one]
    assert [response.json() for response in responses] == expected
    assert failed.json()["code"] == 400
    assert failed.status_code == 400 or server.mode == "dynamic"  # a dynamic batch shares one status


@pytest.mark.parametrize(
    "body",
    [{"inputs": "café"}, {"text_inputs": "café"}, {"inputs": [DIALOG]}, {"prompt": "café"}, {"messages": DIALOG}],
    ids=str,
)
@pytest.mark.on_every_host
def test_an_ordinary_body_reads_the_same_in_every_format(server, body):
    def reply(content, headers):
        response = server.client.post("/invocations", content=content, headers=headers)
        assert response.status_code == 200, response.text
        return re.sub(r'"(id|created)": [^,]*', "", response.text)

    parameters = {"max_new_tokens": 2, "seed": 1}
    text = json.dumps(body | ({"parameters": parameters} if "inputs" in body else parameters), ensure_ascii=False)
    expected = reply(text, {"Content-Type": "application/json"})
    assert reply(text.encode("utf-8-sig"), {"Content-Type": "application/json"}) == expected
    assert reply(text, {"CONTENT-TYPE": "Application/JSON; Charset=UTF-8"}) == expected
    assert reply(text, {"content-type": "text/plain"}) == expected
    assert reply(text, {}) == expected
