import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import openai
import psutil
import pytest

from handlers import create_handle
from handlers.hosts.djl.properties import without_default_batch_size
from handlers.mpt import MptService
from tests.support import driving, hosts
from tests.support.custom_model import FAILING_PROMPT_TOKENS
from tests.support.tools import QUICK_COMPILER, ROOT, SUPPORT, djl_engine, python_path, variation
from utilities.errors import LoadError

LONG_ENOUGH = "z" * 20


@pytest.fixture
def make_input(djl_python):
    def make(*bodies, **properties):
        inputs = djl_python.Input()
        inputs.properties.update(properties)
        for index, body in enumerate(bodies):
            inputs.content.add(f"batch_{index:03}.data" if "batch_size" in properties else "data", body.encode())
        return inputs

    return make


def bodies(output):
    return [json.loads(value) for value in output.content.get_values()]


def test_a_bare_handle_initialises_once_and_answers_plainly(make_input, tiny_mpt, mpt_service):
    service = MptService()
    handle = create_handle(service)
    assert handle(make_input(model_dir=str(tiny_mpt))) is None
    engine = service.engine
    assert handle(make_input()) is None
    output = handle(make_input('{"text_inputs": "Monday"}', model_dir="/nowhere"))
    assert bodies(output) == [[[{"generated_text": driving.generate(mpt_service, "Monday")["generated_text"]}]]]
    assert service.engine is engine


def test_a_notebooks_event_loop_does_not_make_a_handle_async(make_input, mpt_service):
    async def cell():
        return create_handle(mpt_service)(make_input('{"inputs": "Monday"}'))

    assert asyncio.run(cell()).code == 200


def test_a_dynamic_batch_gets_one_indexed_result_each(make_input, mpt_service):
    good, streamed = '{"inputs": "a"}', '{"inputs": "a", "stream": true, "parameters": {"max_new_tokens": 1}}'
    output = mpt_service.inference(make_input(good, "{", good, streamed, batch_size="4"))
    assert (output.code, output.content.get_keys()) == (200, [f"batch_{index}.data" for index in range(4)])
    assert [next(iter(body)) for body in bodies(output)] == ["generated_text", "code", "generated_text", "token"]


def test_a_plain_stream_ends_only_once_java_has_read_the_rest(make_input, mpt_service):
    output = create_handle(mpt_service)(make_input('{"inputs": "a", "stream": true}'))
    worker, java = socket.socketpair()
    with worker, java, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(output.send, worker)
        hosts.wait_until(lambda: b'"generated_text": "' in java.recv(1 << 20, socket.MSG_PEEK))
        assert not wait([sending], timeout=0.2).done
        java.recv(1 << 20)
        sending.result()
        assert java.recv(1 << 20) == bytes(5)  # "no more", and a length of zero


def test_a_rolling_reset_drops_what_java_has_forgotten(make_input, smollm_service):
    handle = create_handle(smollm_service)
    handle(make_input(rolling_batch="djl-llm"))
    endless = json.dumps({"inputs": "a", "parameters": {"max_new_tokens": 8000, "ignore_eos_token": True}})
    handle(make_input(endless, endless, batch_size="2"))
    output = handle(make_input("{", batch_size="1", reset_rollingbatch="true"))
    (frame,) = output.content.get_values()
    assert b"not valid JSON" in frame
    hosts.wait_until(lambda: smollm_service.engine.idle, seconds=20)


def test_two_modes_at_once_are_refused(make_input, mpt_service):
    with pytest.raises(LoadError, match="only one of"):
        create_handle(mpt_service)(make_input(rolling_batch="djl-llm", batch_size="4"))


def test_any_object_with_the_three_names_is_a_service(djl_python, make_input):
    class Shouter:
        initialized = False

        def initialize(self, properties):
            self.initialized, self.ending = True, properties["ending"]

        def inference(self, inputs):
            return djl_python.Output().add(inputs.get_as_string().upper() + self.ending)

    async def converse():
        handle = create_handle(Shouter())
        assert await handle(make_input(async_mode="true", ending="!")) is None
        return [output.content.value_at(0) async for output in await handle(make_input("hi"))]

    assert asyncio.run(converse()) == [djl_python.Output.binary_encode({"data": "HI!", "last": True})]


@pytest.mark.parametrize("mode", ["async", variation("rolling"), variation("plain")])
def test_a_subclass_and_its_faults_under_the_real_engine(tiny_mpt, mode):
    with hosts.start("engine", tiny_mpt, mode, entryPoint=SUPPORT / "custom_model.py") as server:
        assert server.post({"inputs": LONG_ENOUGH}).headers["x-custom"] == "yes"
        assert hosts.joined(server.stream(LONG_ENOUGH)) == server.generate(LONG_ENOUGH)["generated_text"]
        assert server.post({"inputs": ""}).status_code == 400

        failing = "z" * FAILING_PROMPT_TOKENS
        response = server.post({"inputs": failing, "parameters": {"ignore_eos_token": True}})
        assert (response.status_code, response.json()["code"]) == (500, 500)
        assert "injected" in response.json()["error"]
        assert [next(iter(record)) for record in server.stream(failing, ignore_eos_token=True)] == [
            "token",
            "token",
            "code",
        ]

        assert server.post({"inputs": LONG_ENOUGH}, headers={"x-crash": "1"}).status_code == (
            424 if mode == "plain" else 500
        )
        assert server.post({"inputs": LONG_ENOUGH}).status_code == 200


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_a_fault_that_no_step_recovers_from_ends_the_worker_and_djl_starts_another(tiny_mpt, host):
    with hosts.start(host, tiny_mpt, entryPoint=SUPPORT / "custom_model.py") as server:
        expected, worker = server.generate(LONG_ENOUGH), hosts.djl_worker(server)
        assert server.post({"inputs": LONG_ENOUGH}, headers={"x-break-the-device": "1"}).status_code == 500
        hosts.wait_until(lambda: not worker.is_running())
        hosts.wait_until(lambda: server.log.count("CustomService loaded") == 2)
        hosts.wait_until(lambda: server.post({"inputs": LONG_ENOUGH}).status_code == 200)
        assert server.generate(LONG_ENOUGH) == expected
        assert "The model fails at every step (injected fault)" in server.log


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_abandoned_chats_hold_nobody_up_and_a_killed_worker_ends_a_stream_with_an_error(tiny_mpt, host):
    chat = {"model": "tiny", "messages": [{"role": "user", "content": "z"}], "stream": True}
    with hosts.start(host, tiny_mpt, max_model_len=100_000) as server:
        client = openai.OpenAI(base_url=f"{server.url}/invocations", api_key="none", max_retries=0)
        for _ in range(32):
            client.chat.completions.create(**chat, extra_body={"ignore_eos": True}).close()
        assert server.generate("Monday", max_new_tokens=2)
        assert re.findall(r"request id=.* generated_tokens=(\d+)", server.log) in ([], ["2"])

        stream = client.chat.completions.create(**chat, extra_body={"ignore_eos": True})
        next(stream)
        hosts.djl_worker(server).kill()
        with pytest.raises(openai.APIError, match="worker died"):
            list(stream)


@pytest.mark.parametrize(
    ("line", "mode", "is_kept"),
    [("", "disable", False), ("option.max_rolling_batch_size = 32", "disable", True), ("", "djl-llm", True)],
)
def test_the_batch_size_that_djl_fills_in_is_not_taken_for_the_users(tmp_path, line, mode, is_kept):
    (tmp_path / "serving.properties").write_text(line)
    properties = {"model_dir": str(tmp_path), "max_rolling_batch_size": "32", "rolling_batch": mode}
    assert ("max_rolling_batch_size" in without_default_batch_size(properties)) == is_kept


@pytest.mark.parametrize("host", [variation("embedded"), "engine", "serving"])
def test_past_the_limit_requests_get_a_429_and_admitted_work_completes(smollm, host):
    with hosts.start(host, smollm, max_rolling_batch_size=2, max_queued_requests=2) as server:
        body = {"inputs": "Monday,", "parameters": {"max_new_tokens": 100, "ignore_eos_token": True}}
        with ThreadPoolExecutor(40) as pool:
            responses = list(pool.map(server.post, [body] * 40))
        assert {response.status_code for response in responses} == {200, 429}
        admitted = [response.json() for response in responses if response.status_code == 200]
        assert len(admitted) >= 4
        assert admitted == [server.ask(body)] * len(admitted)


def test_a_bare_model_directory_holds_the_weights_and_builds_the_kernels(cpp, tmp_path, tiny_mpt):
    folder = shutil.copytree(tiny_mpt, tmp_path / "model")
    for package in ("handlers", "utilities"):
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("model.py", "serving.properties"):
        shutil.copy(ROOT / name, folder)
    variables = {"DJL_LLM_CACHE": str(tmp_path / "cache"), "CXX": QUICK_COMPILER}
    with hosts.start_on_directory("engine", folder, variables) as server:
        assert server.post({"inputs": "Monday"}).status_code == 200
        assert "Building the C++ kernels" in server.log
        assert "C++ back end" in server.log


def test_djl_serving_loads_the_repository_root_and_survives_its_worker(tiny_mpt):
    variables = {"OPTION_MODEL_ID": str(tiny_mpt), "OPTION_ASYNC_MODE": "false"}
    with hosts.start_on_directory("serving", ROOT, variables) as server:
        expected = server.generate("Monday")
        assert "OPTION_ASYNC_MODE has no effect" in server.log
        (worker,) = psutil.Process(server.process.pid).children()
        worker.kill()
        hosts.wait_until(lambda: server.log.count("MptService loaded") == 2)
        hosts.wait_until(lambda: server.post({"inputs": "Monday"}).status_code == 200)
        assert server.generate("Monday") == expected


@pytest.mark.parametrize("mode", ["async", variation("rolling"), variation("plain")])
def test_a_reply_beyond_djls_limit_for_one_piece_arrives_whole(tiny_mpt, mode):
    with hosts.start("engine", tiny_mpt, mode, max_request_tokens=1 << 24) as server:
        parameters = {"n": 32, "top_n_tokens": 20, "max_new_tokens": 450, "ignore_eos_token": True}
        response = server.post({"inputs": "Monday", "parameters": parameters})
    assert len(response.content) > 20 << 20
    assert len(response.json()["details"]["best_of_sequences"]) == 31


def test_in_a_dynamic_batch_such_a_reply_fails_alone(make_input, mpt_service, monkeypatch):
    monkeypatch.setattr("utilities.serving.djl_messages.MAX_CHUNK_LENGTH", 500)
    small, large = '{"inputs": "a"}', '{"inputs": "a", "parameters": {"top_n_tokens": 20}}'
    served, refused = bodies(mpt_service.inference(make_input(small, large, batch_size="2")))
    assert "generated_text" in served
    assert "limit in a dynamic batch is 500" in refused["error"]


PROGRAM_WHOSE_RANK_DIES = """
import sys
import psutil
from djl_python import Input
from handlers import create_handle
from handlers.mpt import MptService

service = MptService()
handle, inputs = create_handle(service), Input()
inputs.properties.update(model_id=sys.argv[1], device_id="-1", tensor_parallel_degree="2")
handle(inputs)
for rank in psutil.Process().children():
    rank.kill()
service.failure.result(timeout=60)
inputs.content.add("data", b'{"inputs": "Monday"}')
print(handle(inputs).code)
"""


def test_a_rank_that_dies_does_not_end_a_program_that_calls_handle_itself(tiny_mpt):
    environment = os.environ | {"PYTHONPATH": python_path(djl_engine() / "python")}
    command = [sys.executable, "-c", PROGRAM_WHOSE_RANK_DIES, tiny_mpt]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "503\n"), result.stderr
