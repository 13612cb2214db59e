"""An adapter's life under DJL, through its own calls and through vLLM's."""

import json
import re
import shutil
from pathlib import Path

import httpx
import pytest

from handlers.hosts.addresses import LOOPBACK, Address, bind
from handlers.hosts.djl.worker import MANAGEMENT_PORT_VARIABLE
from handlers.hosts.model_directory import write_model_directory
from tests.support import clients, driving, hosts
from tests.support.adapters import write_versions
from tests.support.tools import ROOT, python_path, variation

PROMPT = "My garden is"


@pytest.fixture(scope="module")
def versions(tiny_mpt, tmp_path_factory):
    return write_versions(tmp_path_factory.mktemp("versions"), tiny_mpt)


@pytest.fixture(scope="module")
def folders(versions):
    return {name: versions / name for name in ("one", "two")}


@pytest.fixture(scope="module")
def texts(tiny_mpt, folders):
    service = driving.load(tiny_mpt, adapters=folders)
    texts = {name: driving.generate(service, PROMPT, adapters=name)["generated_text"] for name in ("", *folders)}
    assert len(set(texts.values())) == 3
    return texts


@pytest.fixture(scope="module")
def truncated(versions):
    return versions / "truncated"


def start_without_launcher(host, model, tmp_path, mode="async", variables=None, **options):
    """Start DJL on a model directory, as its containers do, so that its own routes call the worker."""
    options |= {"checkpoint": model, "enable_lora": "true", **hosts.MODES[mode]}
    write_model_directory(tmp_path / "djl", {key: str(value) for key, value in options.items()})
    return hosts.start_on_directory(host, tmp_path / "djl", {"PYTHONPATH": python_path(ROOT), **(variables or {})})


def management_client(server):
    hosts.wait_until(lambda: "management API is at" in server.log)
    return httpx.Client(base_url=re.search(r"management API is at (\S+)", server.log)[1], trust_env=False, timeout=120)


def manage(server, action, name, src=None):
    given = {"name": name, **({"src": str(src)} if src else {})}
    if server.host == "engine":  # DJL Serving passes these as properties, and the query as content
        return server.client.post(f"/invocations?{action}_adapter", headers=given, content=name)
    if action == "register":
        return server.client.post("/adapters", params=given)
    if action == "update":
        return server.client.post(f"/adapters/{name}/update", params={"src": str(src)})
    return server.client.delete(f"/adapters/{name}")


def text_of(server, adapter):
    return server.ask({"inputs": PROMPT, "adapters": adapter})["generated_text"]


def check_packaged_adapter(server, packaged, folders, texts):
    """DJL registers each entry of `adapters/` once the model has loaded, and stops a worker that refuses one."""
    if server.host == "engine":
        for name, src in {"packaged": packaged, ".DS_Store": packaged / "adapter_config.json"}.items():
            found = server.client.post("/invocations?register_adapter", headers={"name": name, "src": str(src)})
            assert found.status_code == 200
    else:
        assert [adapter["name"] for adapter in server.client.get("/adapters").json()["adapters"]] == ["packaged"]
    assert manage(server, "register", "packaged", folders["two"]).status_code == 409
    assert text_of(server, "packaged") == texts["one"]
    assert server.log.count("Registered the adapter 'packaged'") == 1
    assert manage(server, "update", "packaged", folders["two"]).status_code == 200
    assert text_of(server, "packaged") == texts["two"]
    assert manage(server, "unregister", "packaged").status_code == 200
    assert server.post({"prompt": PROMPT, "model": "packaged"}).status_code == 404


def check_vllms_routes(server, outside, texts):
    def call(route, **body):
        return server.client.post(f"/invocations/v1/{route}_lora_adapter", json={"lora_name": "theirs", **body})

    assert call("load", lora_path="one").text == "Success: LoRA adapter 'theirs' added successfully."
    assert call("load", lora_path="two").status_code == 400
    for path, reason in {"truncated": "adapter_model.safetensors", str(outside): "outside option.adapter_root"}.items():
        refusal = call("load", lora_path=path, load_inplace=True)
        assert (refusal.status_code, reason in refusal.text) == (400, True)
    assert text_of(server, "theirs") == texts["one"]
    assert call("load", lora_path="two", load_inplace=True).status_code == 200
    assert text_of(server, "theirs") == texts["two"]
    assert [call("unload").status_code, call("unload").status_code] == [200, 404]


@pytest.mark.parametrize("mode", ["async", variation("rolling"), variation("plain")])
@pytest.mark.parametrize("host", ["engine", "serving"])
def test_registered_used_replaced_refused_and_removed(
    tiny_mpt, tmp_path, versions, folders, truncated, texts, host, mode
):
    packaged = shutil.copytree(folders["one"], tmp_path / "packaged")
    options = {"adapters": json.dumps({"packaged": str(packaged)}), "adapter_root": versions}
    with start_without_launcher(
        host, tiny_mpt, tmp_path, mode, allow_runtime_lora_updating="true", **options
    ) as server:
        check_packaged_adapter(server, packaged, folders, texts)
        check_vllms_routes(server, tmp_path, texts)
        assert manage(server, "register", "mine", folders["one"]).status_code == 200
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["one"]
        assert server.ask({"inputs": PROMPT})["generated_text"] == texts[""]
        assert manage(server, "register", "mine", folders["two"]).status_code == 409
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["one"]
        assert manage(server, "update", "mine", folders["two"]).status_code == 200
        header = {"X-Amzn-SageMaker-Adapter-Identifier": "mine"}
        assert server.post({"inputs": PROMPT}, headers=header).json()["generated_text"] == texts["two"]

        refusals = [manage(server, "update", "mine", truncated), manage(server, "register", "empty", versions)]
        answers = {(refusal.status_code, "is refused" in refusal.text) for refusal in refusals}
        if (host, mode) == ("serving", "async"):  # DJL may answer before the load ends, so the cause must be logged
            answers.discard((200, False))
            hosts.wait_until(lambda: all(f"'{name}' is refused" in server.log for name in ("mine", "empty")))
        assert answers <= {(400, True)}
        assert server.ask({"inputs": PROMPT, "adapters": "mine"})["generated_text"] == texts["two"]
        (_, mine) = server.client.get("/invocations").json()["data"]
        assert (mine["update"]["status"], "adapter_model.safetensors" in mine["update"]["error"]) == ("failed", True)
        response = server.post({"inputs": PROMPT, "adapters": "empty"})
        reason = "adapter_config.json" if mode == "async" else "no adapter 'empty'"  # there its caller knows already
        assert (response.status_code, reason in response.json()["error"]) == (400, True)

        assert manage(server, "unregister", "mine").status_code == 200
        response = server.post({"inputs": PROMPT, "adapters": "mine"})
        assert (response.status_code, "no adapter 'mine'" in response.json()["error"]) == (400, True)
        assert server.post({"prompt": PROMPT, "model": "mine"}).status_code == 404


@pytest.mark.parametrize("host", ["engine", "serving"])
def test_a_worker_that_is_killed_busy_or_idle_comes_back_with_them(tiny_mpt, tmp_path, folders, truncated, texts, host):
    def kill_and_wait():
        loads = server.log.count("MptService loaded")
        hosts.djl_worker(server).kill()
        hosts.wait_until(lambda: server.log.count("MptService loaded") > loads)
        hosts.wait_until(lambda: server.post({"inputs": PROMPT}).status_code == 200)

    stale = shutil.copytree(folders["two"], tmp_path / "stale")
    packaged = json.dumps(dict.fromkeys(["kept", "updated", "stale", "dropped"], str(folders["one"])))
    port = hosts.free_port()
    silent = bind(LOOPBACK, 0)  # the engine alone has no API to pass calls on to
    variables = {MANAGEMENT_PORT_VARIABLE: str(port), "SERVING_MANAGEMENT_ADDRESS": Address.of(silent).url}
    if host == "serving":
        del variables["SERVING_MANAGEMENT_ADDRESS"]
    options = {"variables": variables, "max_model_len": 50_000, "adapters": packaged}
    management = httpx.Client(base_url=Address(LOOPBACK, port).url, trust_env=False, headers={"Connection": "close"})
    with silent, management, start_without_launcher(host, tiny_mpt, tmp_path, **options) as server:
        added = management.post("/adapters", params={"name": "by-port", "src": str(folders["two"])})
        assert (added.status_code, management.get("/models").status_code) == (200, 502 if host == "engine" else 200)
        assert server.post({"lora_name": "kept"}).status_code == 403  # vLLM's call to unload it
        manage(server, "update", "updated", folders["two"])
        manage(server, "update", "stale", stale)
        manage(server, "unregister", "dropped")
        assert text_of(server, "stale") == texts["two"]
        shutil.rmtree(stale)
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
        assert [text_of(server, "kept"), text_of(server, "updated")] == [texts["one"], texts["two"]]
        assert text_of(server, "by-port") == texts["two"]
        assert management.get("/adapters/by-port").json()["src"] == str(folders["two"])
        replies = [server.post({"prompt": PROMPT, "model": name}) for name in ("removed", "dropped", "stale")]
        assert [reply.status_code for reply in replies] == [404, 404, 400]


@pytest.mark.parametrize(
    ("server_name", "mode"),
    [("embedded", "async"), ("djl", "async"), variation("djl", "rolling"), variation("djl", "plain")],
)
def test_the_command_line_registers_them_and_has_one_management_port_on_both_servers(
    tiny_mpt, folders, truncated, texts, server_name, mode
):
    if server_name == "djl":
        hosts.require_djl_serving()
    port, flags = hosts.free_port(), [f"--adapter={name}={folder}" for name, folder in folders.items()]
    flags += ["-oserved_model_name=base,alias", *(f"-o{key}={value}" for key, value in hosts.MODES[mode].items())]
    command = [*hosts.DJL_LLM, "serve", tiny_mpt, "--port", port, "--server", server_name, *flags]
    with hosts.running(command, port) as server, management_client(server) as management:
        reply = server.ask({"model": "two", "prompt": PROMPT, "temperature": 0, "max_tokens": 30})
        assert reply["choices"][0]["text"] == texts["two"]
        statuses = [server.post({"model": name, "prompt": PROMPT}).status_code for name in ("alias", "tow")]
        assert statuses == [200, 404]
        if server_name == "embedded":
            assert [model.id for model in clients.openai_client(server).models.list()][2:] == ["one", "two"]

        listed = management.get("/adapters").json()["adapters"]
        assert {adapter["name"]: Path(adapter["src"]) for adapter in listed} == folders
        assert management.post("/adapters/one/update", params={"src": str(truncated)}).status_code == 400
        call = {"lora_name": "new", "lora_path": str(folders["two"])}
        assert server.client.post("/invocations/v1/load_lora_adapter", json=call).status_code == 403
        assert server.client.get("/adapters").status_code == (404 if server_name == "djl" else 403)
        assert management.post("/v1/load_lora_adapter", json=call).status_code == 200
        assert [text_of(server, "one"), text_of(server, "new")] == [texts["one"], texts["two"]]
        assert (management.get("/ping").status_code, "djl_llm_" in management.get("/metrics").text) == (200, True)
        if server_name == "djl":
            assert management.get("/models").json()["models"][0]["modelName"] == "model"
        if server_name == "djl" and mode != "rolling":  # DJL checks this parameter against its own list
            replies = [
                server.client.post(f"/invocations?adapter={name}", json={"inputs": PROMPT}) for name in ("one", "new")
            ]
            assert [reply.json()["generated_text"] for reply in replies] == [texts["one"], texts["two"]]
