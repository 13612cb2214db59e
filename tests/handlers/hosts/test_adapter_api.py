"""An adapter's life through DJL's own calls."""

import re
import shutil

import httpx
import pytest

from tests.support import clients, driving, hosts
from tests.support.adapters import write_adapter
from tests.support.tools import variation

PROMPT = "My garden is"


@pytest.fixture(scope="module")
def folders(tiny_mpt, tmp_path_factory):
    return {
        name: write_adapter(tmp_path_factory.mktemp(name), tiny_mpt, seed) for seed, name in enumerate(["one", "two"])
    }


@pytest.fixture(scope="module")
def texts(tiny_mpt, folders):
    service = driving.load(tiny_mpt, adapters=folders)
    texts = {name: driving.generate(service, PROMPT, adapters=name)["generated_text"] for name in ("", *folders)}
    assert len(set(texts.values())) == 3
    return texts


@pytest.fixture(scope="module")
def truncated(folders, tmp_path_factory):
    folder = shutil.copytree(folders["one"], tmp_path_factory.mktemp("truncated") / "adapter")
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return folder


def manage(server, action, name, src=None):
    given = {"name": name, **({"src": str(src)} if src else {})}
    if server.host == "engine":  # DJL Serving also passes these as properties
        return server.client.post(f"/invocations?{action}_adapter", headers=given)
    hosts.wait_until(lambda: "management API is at" in server.log)
    url = re.search(r"management API is at (\S+)", server.log)[1] + "/adapters"
    if action == "register":
        return httpx.post(url, params=given, trust_env=False)
    if action == "update":
        return httpx.post(f"{url}/{name}/update", params={"src": str(src)}, trust_env=False)
    return httpx.delete(f"{url}/{name}", trust_env=False)


@pytest.mark.parametrize("mode", ["async", variation("rolling"), variation("plain")])
@pytest.mark.parametrize("host", ["engine", "serving"])
def test_registered_used_replaced_refused_and_removed(tiny_mpt, tmp_path, folders, truncated, texts, host, mode):
    with hosts.start(host, tiny_mpt, mode) as server:
        if host == "serving":  # on loopback and with no key
            assert server.client.get("/models").status_code == 404
            assert server.client.post("/adapters", params={"name": "a", "src": str(tmp_path)}).status_code == 404
        assert manage(server, "register", "mine", folders["one"]).status_code == 200
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["one"]
        assert server.ask({"inputs": PROMPT})["generated_text"] == texts[""]
        assert manage(server, "register", "mine", folders["two"]).status_code == 409
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["one"]
        assert manage(server, "update", "mine", folders["two"]).status_code == 200
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "mine"}
        assert server.post({"inputs": PROMPT}, headers=header).json()["generated_text"] == texts["two"]

        refusals = [manage(server, "update", "mine", truncated), manage(server, "register", "empty", tmp_path)]
        answers = {(refusal.status_code, "is refused" in refusal.text) for refusal in refusals}
        if (host, mode) == ("serving", "async"):  # DJL may answer before the load ends, so the cause must be logged
            answers.discard((200, False))
            hosts.wait_until(lambda: all(f"'{name}' is refused" in server.log for name in ("mine", "empty")))
        assert answers <= {(400, True)}
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["two"]
        (_, mine) = server.client.get("/invocations").json()["data"]
        assert (mine["update"]["status"], "adapter_model.safetensors" in mine["update"]["error"]) == ("failed", True)
        response = server.post({"inputs": PROMPT, "adapters": "empty"})
        assert (response.status_code, "adapter_config.json" in response.text) == (400, True)

        assert manage(server, "unregister", "mine").status_code == 200
        response = server.post({"inputs": PROMPT, "adapters": "mine"})
        assert (response.status_code, "no adapter 'mine'" in response.json()["error"]) == (400, True)
        assert server.post({"prompt": PROMPT, "model": "mine"}).status_code == 404


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_a_worker_that_is_killed_busy_or_idle_comes_back_with_them(tiny_mpt, folders, truncated, texts, host):
    def kill_and_wait():
        loads = server.log.count("MptService loaded")
        hosts.djl_worker(server).kill()
        hosts.wait_until(lambda: server.log.count("MptService loaded") > loads)
        hosts.wait_until(lambda: server.post({"inputs": PROMPT}).status_code == 200)

    with hosts.start(host, tiny_mpt, max_model_len=50_000) as server:
        for name in ("mine", "removed"):
            manage(server, "register", name, folders["one"])
        manage(server, "unregister", "removed")
        with server.open_stream(PROMPT, max_new_tokens=49_000, ignore_eos_token=True) as stream:
            kill_and_wait()
            assert b'"code": 503' in stream.read()[-500:]
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["one"]
        manage(server, "update", "mine", folders["two"])
        manage(server, "update", "mine", truncated)
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["two"]

        kill_and_wait()
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["two"]
        assert server.post({"prompt": PROMPT, "model": "removed"}).status_code == 404


@pytest.mark.parametrize("server_name", ["embedded", "djl"])
def test_the_command_line_registers_them(tiny_mpt, folders, texts, server_name):
    if server_name == "djl":
        hosts.require_djl_serving()
    port, flags = hosts.free_port(), [f"--adapter={name}={folder}" for name, folder in folders.items()]
    flags.append("-oserved_model_name=base,alias")
    with hosts.running(
        [*hosts.DJL_LLM, "serve", tiny_mpt, "--port", port, "--server", server_name, *flags], port
    ) as server:
        reply = server.ask({"model": "two", "prompt": PROMPT, "temperature": 0, "max_tokens": 30})
        assert reply["choices"][0]["text"] == texts["two"]
        statuses = [server.post({"model": name, "prompt": PROMPT}).status_code for name in ("alias", "tow")]
        assert statuses == [200, 404]
        if server_name == "embedded":
            assert [model.id for model in clients.openai_client(server).models.list()][2:] == ["one", "two"]
