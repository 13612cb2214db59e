import httpx
import huggingface_hub.errors
import openai
import pytest

from tests.support import clients, driving, hosts

ENDLESS = {"max_new_tokens": 8000, "ignore_eos_token": True}


@pytest.fixture(scope="module")
def one_slot(smollm):
    with hosts.start("thread", smollm, max_rolling_batch_size=1, max_queued_requests=0) as server:
        yield server


def is_free(server):
    return server.post({"inputs": "Monday", "parameters": {"max_new_tokens": 1}}).status_code == 200


def test_hanging_up_on_a_stream_frees_its_slot(one_slot):
    with one_slot.open_stream("Monday", **ENDLESS) as response:
        lines = response.iter_lines()
        next(lines)
        assert not is_free(one_slot)
    hosts.wait_until(lambda: is_free(one_slot), seconds=10)


def test_hanging_up_on_a_plain_request_frees_its_slot(one_slot, caplog):
    with pytest.raises(httpx.ReadTimeout):
        one_slot.client.post("/invocations", json={"inputs": "Monday", "parameters": ENDLESS}, timeout=1)
    hosts.wait_until(lambda: is_free(one_slot), seconds=10)
    assert "Traceback" not in caplog.text


def test_other_routes_say_which_exist(one_slot):
    for response, status in [(one_slot.client.post("/nowhere"), 404), (one_slot.client.get("/invocations"), 405)]:
        assert response.status_code == response.json()["code"] == status
        assert "POST /invocations" in response.json()["error"]


def test_a_huge_body_is_refused_with_the_limit(one_slot):
    response = one_slot.post(b" " * (2**26 + 1))
    assert response.status_code == 413
    assert str(2**26) in response.text


def test_the_routes_that_djl_lacks(tiny_mpt, mpt_service):
    text = driving.generate(mpt_service, "Monday", max_new_tokens=4)["generated_text"]
    body = {"inputs": "Monday", "parameters": {"max_new_tokens": 4}}
    with hosts.start("thread", tiny_mpt) as server:
        assert [model.id for model in clients.openai_client(server).models.list()] == [tiny_mpt.name]
        assert server.client.post("/", json=body).json() == [{"generated_text": text}]
        assert server.client.post("/generate", json=body).json() == {"generated_text": text}
        for path in ("", "/generate_stream"):
            client = clients.inference_client(server, path)
            assert "".join(client.text_generation("Monday", max_new_tokens=4, stream=True)) == text
        assert server.client.post("/generate_stream", json=body).text.count("data: ") == 4

        client = clients.inference_client(server, "", provider="hf-inference")
        assert client.health_check()
        assert client.get_endpoint_info()["max_total_tokens"] == 2048
        with pytest.raises(huggingface_hub.errors.ValidationError, match="top_p"):
            client.text_generation("Monday", top_p=7)
        assert server.client.post("/generate", content="{").json()["error_type"] == "validation"
        assert "not valid JSON" in server.client.post("/v1/completions", content="{").json()["error"]["message"]


def test_one_model_by_its_id(tiny_mpt):
    with hosts.embedded_in_thread(driving.load(tiny_mpt, served_model_name="org/tiny")) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        assert client.models.retrieve("org/tiny").max_model_len == 2048
        with pytest.raises(openai.NotFoundError, match="The models are org/tiny"):
            client.models.retrieve("other")


def test_tokenize_in_vllms_form_and_in_tgis(smollm_service):
    tokenizer, messages = smollm_service.tokenizer, [{"role": "user", "content": "Hi"}]
    with hosts.embedded_in_thread(smollm_service) as url:

        def tokenize(**body):
            return httpx.post(f"{url}/tokenize", json=body, trust_env=False).json()

        expected = {
            "count": 2,
            "max_model_len": 8192,
            "tokens": tokenizer.encode("Hi there"),
            "token_strs": ["Hi", "Ġthere"],
        }
        assert tokenize(prompt="Hi there", return_token_strs=True) == expected
        assert tokenize(inputs="Hi there")[1] == {"id": expected["tokens"][1], "text": " there", "start": 2, "stop": 8}
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        assert tokenize(messages=messages)["tokens"] == chat["input_ids"]
        assert "the limit is 524288" in tokenize(prompt="a" * 600_000)["error"]["message"]
