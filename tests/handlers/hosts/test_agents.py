"""Real agent clients on every host, given nothing but a base URL. A scripted model makes a call and then answers."""

import anthropic
import httpx
import openai
import pytest

from tests.support import hosts
from tests.support.agents import QUESTION, REPORT, run_anthropic_agent, run_openai_agent
from tests.support.scripted import write_scripted_model

# The prompt is long only once the question, the tool, the past call and its result have all reached the template.
TEMPLATE = (
    '{# <tool_call> "arguments" tool_calls </think> #}'
    "{% set seen %}{{ tools | map(attribute='function.name') | join }}{% for m in messages %}{{ m.content }}"
    "{{ m.tool_calls | map(attribute='function.arguments') | join }}{% endfor %}{% endset %}"
    f"{{{{ seen | center(200 if tools and '{QUESTION}' in seen and 'city' in seen and '{REPORT}' in seen else 100) }}}}"
)
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
HI = [{"role": "user", "content": "Hi"}]
LONG = "Q" * 3000
TGI_WORDS = "`inputs` tokens + `max_new_tokens` must be <= 2048"


@pytest.fixture(scope="module", params=["thread", "engine", "serving"])
def base_url(request, tmp_path_factory):
    model = write_scripted_model(tmp_path_factory.mktemp("agent"), TEMPLATE, {100: CALL, 200: "It is sunny."})
    with hosts.start(request.param, model, served_model_name="org/agent") as server:
        yield f"{server.url}/invocations"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("run_agent", [run_openai_agent, run_anthropic_agent])
def test_an_agent_finishes_its_tool_loop(base_url, run_agent, streamed):
    assert run_agent(base_url, streamed) == (["Paris"], "It is sunny.")


def test_the_other_routes_need_only_the_base_url(base_url):
    with openai.OpenAI(base_url=base_url, api_key="-", max_retries=0) as client:
        assert client.chat.completions.create(model="m", messages=HI).choices[0].message.content == CALL
        assert client.completions.create(model="m", prompt="Q" * 100, max_tokens=3).choices[0].text == CALL[:3]
        assert [type(model).model_validate(model.to_dict()).id for model in client.models.list()] == ["org/agent"]
        with pytest.raises(openai.BadRequestError) as raised:
            client.embeddings.create(model="m", input="Hi")
        assert "org/agent generates text" in str(raised.value.body)
    with anthropic.Anthropic(base_url=base_url, api_key="-", max_retries=0) as client:
        assert client.messages.count_tokens(model="m", messages=HI).input_tokens == 100
        assert [type(model).model_validate(model.to_dict()).id for model in client.models.list()] == ["org/agent"]


@pytest.mark.parametrize(
    ("text", "max_tokens"), [(LONG, 10), (LONG * 20, 10), ("Hi", 2000)], ids=["long", "huge", "budget"]
)
def test_an_overflow_has_the_words_that_openais_clients_look_for(base_url, text, max_tokens):
    """LangChain and Strands search the exception's text, since DJL passes on no code."""
    messages = [{"role": "user", "content": text}]
    with openai.OpenAI(base_url=base_url, api_key="-", max_retries=0) as client:
        for create, arguments in (
            (client.chat.completions.create, {"messages": messages, "max_tokens": max_tokens, "stream": True}),
            (client.completions.create, {"prompt": text.ljust(100), "max_tokens": max_tokens}),
            (client.responses.create, {"input": text, "max_output_tokens": max_tokens}),
        ):
            with pytest.raises(openai.BadRequestError) as raised:
                create(model="m", **arguments)
            for words in ("context_length_exceeded", "This model's maximum context length is 2048 tokens", TGI_WORDS):
                assert words in str(raised.value)


@pytest.mark.parametrize(
    ("text", "max_tokens", "words"),
    [
        (LONG, 10, "prompt is too long: 3000 tokens > 2048 maximum"),
        ("Q" * 2048, 10, "prompt is too long: 2048 tokens > 2047 maximum"),
        ("Hi", 2000, r"input length and `max_tokens` exceed context limit: 100 \+ 2000 > 2048.*prompt is too long:"),
    ],
    ids=["past the context", "filling it", "the budget"],
)
def test_an_overflow_has_the_words_that_anthropics_clients_look_for(base_url, text, max_tokens, words):
    with (
        anthropic.Anthropic(base_url=base_url, api_key="-", max_retries=0) as client,
        pytest.raises(anthropic.BadRequestError, match=words),
    ):
        client.messages.create(model="m", messages=[{"role": "user", "content": text}], max_tokens=max_tokens)


def test_an_overflow_of_inputs_has_tgis_words(base_url):
    response = httpx.post(base_url, json={"inputs": LONG}, trust_env=False)
    assert response.status_code == 400
    assert TGI_WORDS in response.json()["error"]
