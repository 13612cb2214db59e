"""The embedded server's routes for adapters, on its management port and on its inference port."""

import json
import shutil
import socket
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

from handlers.hosts import embedded
from handlers.hosts.addresses import Address
from handlers.hosts.model_directory import write_model_directory
from tests.support import driving
from tests.support.adapters import write_versions
from tests.support.runners import ObservedRunner
from utilities.errors import LoadError
from utilities.lora.registry import adapters_in
from utilities.system.api_key import KEY_VARIABLE

PROMPT = "My garden is large, and it has many kinds of flowers in it. " * 4  # longer than a page of the cache
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def versions(tiny_mpt, tmp_path_factory):
    return write_versions(tmp_path_factory.mktemp("versions"), tiny_mpt)


@pytest.fixture(scope="module")
def texts(tiny_mpt, versions):
    """Each adapter's reply from a server that never changes it, and caches nothing."""
    folders = {name: versions / name for name in ("one", "two")}
    with closing(driving.load(tiny_mpt, adapters=folders, enable_prefix_caching=False)) as service:
        texts = {name: driving.generate(service, PROMPT, adapters=name)["generated_text"] for name in ("", *folders)}
    assert len(set(texts.values())) == 3
    return texts


class Ports:
    """A service, and a client for each of its ports."""

    def __init__(self, service, inference, management):
        self.service, self.inference, self.management = service, inference, management

    def complete(self, model):
        body = {"model": model, "prompt": PROMPT, "temperature": 0, "max_tokens": 30}
        return self.inference.post("/v1/completions", json=body)

    def text(self, model):
        return self.complete(model).json()["choices"][0]["text"]

    def names(self, path="/adapters"):
        return [adapter["name"] for adapter in self.management.get(path).json()["adapters"]]


@contextmanager
def serving(model, **options):
    service = driving.load(model, served_model_name="org/base", **options)
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    inference, management = (httpx.Client(base_url=Address.of(each).url, trust_env=False) for each in listeners)
    server = embedded.Server(service, Address.of(listeners[1]))
    thread = threading.Thread(target=server.run, args=(listeners,))
    thread.start()
    with closing(service), inference, management:
        try:
            yield Ports(service, inference, management)
        finally:
            server.request_exit()
            thread.join()


@pytest.fixture(scope="module")
def default(tiny_mpt, versions, tmp_path_factory):
    """A server with the default settings, and a packaged adapter."""
    model_directory = tmp_path_factory.mktemp("package")
    shutil.copytree(versions / "one", model_directory / "adapters" / "packaged")
    with serving(tiny_mpt, model_dir=model_directory) as ports:
        yield ports


@pytest.fixture(scope="module")
def root(versions, tmp_path_factory):
    return shutil.copytree(versions, tmp_path_factory.mktemp("uploads") / "root")


@pytest.fixture(scope="module")
def opened(tiny_mpt, versions, root):
    """A server whose inference port manages adapters, with every option that would otherwise run their code."""
    options = {"adapters": {"own": versions / "one"}, "lmi_compat": True, "trust_remote_code": True}
    with serving(tiny_mpt, allow_runtime_lora_updating=True, adapter_root=root, **options) as ports:
        yield ports


@pytest.mark.parametrize("path", ["/adapters", "/models/model/adapters", "/models/org/base/adapters"])
def test_djls_routes(default, versions, texts, path):
    client, one, two = default.management, str(versions / "one"), str(versions / "two")
    added = client.post(path, params={"name": "a/b", "src": one, "pin": "true"})
    assert (added.json(), default.text("a/b")) == ({"status": "Adapter a/b registered"}, texts["one"])
    again = client.post(path, params={"name": "a/b", "src": two})
    assert (again.status_code, again.json()["code"], default.text("a/b")) == (409, 409, texts["one"])

    alias = {"X-Amzn-SageMaker-Adapter-Alias": "friendly"}
    updated = client.post(f"{path}/a/b/update", params={"src": two}, headers=alias)
    assert (updated.json(), default.text("a/b")) == ({"status": "Adapter friendly updated"}, texts["two"])
    entry = {"name": "a/b", "src": two, "preload": True, "pin": True}
    assert client.get(f"{path}/a/b").json() == entry
    assert client.get(path, params={"limit": 1}).json()["nextPageToken"] == "1"
    assert client.get(path, params={"next_page_token": 1}).json() == {"adapters": [entry]}

    assert client.delete(f"{path}/a/b").json() == {"status": "Adapter a/b unregistered"}
    gone = [client.get(f"{path}/a/b"), client.delete(f"{path}/a/b"), client.post(f"{path}/a/b/update")]
    assert [reply.status_code for reply in (*gone, default.complete("a/b"))] == [404] * 4


def test_vllms_routes(default, versions, texts):
    def load(folder, **body):
        return default.management.post(LOAD, json={"lora_name": "v", "lora_path": str(versions / folder), **body})

    assert load("one").text == "Success: LoRA adapter 'v' added successfully."
    again, missing = load("two"), load("nothing", load_inplace=True)
    assert (again.status_code, "load_inplace" in again.json()["error"]["message"]) == (400, True)
    assert (missing.status_code, default.text("v")) == (404, texts["one"])
    assert (load("two", load_inplace=True).status_code, default.text("v")) == (200, texts["two"])
    assert [model["id"] for model in default.management.get("/v1/models").json()["data"]][-1] == "v"
    first, second = (default.management.post(UNLOAD, json={"lora_name": "v"}) for _ in range(2))
    assert (first.text, second.status_code) == ("Success: LoRA adapter 'v' removed successfully.", 404)


def test_a_packaged_adapter_is_listed_and_keeps_its_weights_and_pages_until_an_update_succeeds(
    default, versions, texts
):
    def update(folder):
        return default.management.post("/adapters/packaged/update", params={"src": str(folder)})

    def text_and_cached_tokens():
        reply = default.complete("packaged").json()
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    (entry,) = default.management.get("/adapters").json()["adapters"]
    default.complete("packaged")
    refusal = update(versions / "truncated")
    assert (refusal.status_code, "adapter_model.safetensors" in refusal.json()["message"]) == (400, True)
    assert text_and_cached_tokens() == (texts["one"], True)
    assert default.management.get("/adapters/packaged").json() == entry

    config_file = Path(entry["src"], "adapter_config.json")  # the same name, folder and tensors, at another scale
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"lora_alpha": 24}))
    assert default.management.post("/adapters/packaged/update").status_code == 200
    text, was_cached = text_and_cached_tokens()
    assert (text == texts["one"], was_cached) == (False, False)


def test_a_running_request_keeps_its_weights_through_an_update_and_a_removal(default, versions, texts, monkeypatch):
    client, statuses = default.management, []
    client.post("/adapters", json={"name": "busy", "src": str(versions / "one")})  # as JSON, as vLLM's image takes it
    calls = [
        lambda: client.get("/adapters/busy"),
        lambda: client.post("/adapters/busy/update", params={"src": str(versions / "two")}),
        lambda: client.delete("/adapters/busy"),
    ]

    def make_a_call(step):
        if calls:
            statuses.append(calls.pop(0)().status_code)

    monkeypatch.setattr(default.service.engine, "runner", ObservedRunner(default.service.engine.runner, make_a_call))
    assert (default.text("busy"), statuses) == (texts["one"], [200] * 3)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/adapters?name=x", None, 400, "src"),
        ("/adapters?name=&src=x", None, 400, "1 to 256"),
        ("/adapters?name=x&src=a%00b", None, 400, "printable"),
        ("/adapters?name=x&src=~nobody-at-all/x", None, 400, "unknown user"),
        ("/adapters?name=x&src=missing", None, 400, "no folder"),
        ("/adapters?name=x&src=y&pin=perhaps", None, 400, "pin"),
        ("/adapters?name=org/base&src=x", None, 400, "base model has that name"),
        ("/models/other/adapters?name=x&src=y", None, 404, "org/base"),
        (LOAD, b'{"lora_name": "x"}', 400, "lora_path"),
        (LOAD, b'{"lora_name": "\\ud800", "lora_path": "x"}', 400, "name"),
        (LOAD, b"[]", 400, "JSON object"),
        (UNLOAD, b"{", 400, "not valid JSON"),
        ("/invocations", b"{}", 404, LOAD),
    ],
)
def test_a_bad_call_says_why_and_leaves_nothing(default, path, body, status, words):
    refusal = default.management.post(path, content=body)
    assert (refusal.status_code, words in refusal.text) == (status, True)
    assert "x" not in default.service.adapters


def test_who_may_call(default, versions, monkeypatch):
    call = {"lora_name": "x", "lora_path": str(versions / "one"), "name": "x", "src": str(versions / "one")}
    management_host = {"Host": default.management.base_url.netloc.decode()}
    refusals = [default.inference.post(path, json=call) for path in (LOAD, f"/invocations{UNLOAD}", "/adapters")]
    refusals += [default.inference.get("/adapters", headers=management_host)]
    assert {(each.status_code, "allow_runtime_lora_updating" in each.text) for each in refusals} == {(403, True)}
    assert default.management.post(LOAD, json=call, headers={"Origin": "http://page.example"}).status_code == 403

    monkeypatch.setenv(KEY_VARIABLE, "secret")
    paths, key = ("/ping", "/metrics", "/adapters"), {"Authorization": "Bearer secret"}
    assert [default.management.get(path).status_code for path in paths] == [200, 401, 401]
    assert [default.management.get(path, headers=key).status_code for path in paths] == [200] * 3
    assert "x" not in default.service.adapters


def test_the_inference_port_cannot_be_opened_without_a_folder(tiny_mpt):
    with pytest.raises(LoadError, match=r"needs option\.adapter_root"):
        driving.load(tiny_mpt, allow_runtime_lora_updating=True)


def test_once_opened_it_reads_from_that_folder(opened, root, texts):
    (root / "latest").symlink_to(root / "two")
    for path, expected in {"one": "one", str(root / "two"): "two", "two/../one": "one", "latest": "two"}.items():
        body = {"lora_name": "new", "lora_path": path, "load_inplace": True}
        assert opened.inference.post(f"/invocations{LOAD}", json=body).status_code == 200
        assert opened.text("new") == texts[expected]
    assert opened.inference.post("/adapters/own/update").status_code == 200  # from where the operator put it
    assert opened.inference.delete("/adapters/new").status_code == 200


def test_and_from_nowhere_else(opened, root, versions):
    sibling = shutil.copytree(versions / "two", root.with_name("root-2"))
    (root / "link").symlink_to(sibling)
    paths = [sibling, "../root-2", "link", "link/../root-2", "../missing"]
    (sibling / "chat_template.jinja").write_text("private")
    for file in ("adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"):
        paths.append(shutil.copytree(root / "one", root / f"linked-{file}"))
        (paths[-1] / file).unlink(missing_ok=True)
        (paths[-1] / file).symlink_to(sibling / file)
    for client in (opened.inference, opened.management):
        replies = [client.post(LOAD, json={"lora_name": "x", "lora_path": str(path)}) for path in paths]
        assert {(reply.status_code, "outside option.adapter_root" in reply.text) for reply in replies} == {(400, True)}


def test_and_runs_no_code_from_it(opened, root, tmp_path):
    folder = shutil.copytree(root / "one", root / "with-code")
    (folder / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    refusal = opened.inference.post("/adapters", params={"name": "x", "src": "with-code"})
    assert (refusal.status_code, "model.py" in refusal.text, (tmp_path / "ran").exists()) == (400, True, False)


def test_with_several_models_an_adapter_goes_to_the_one_that_is_named(tiny_mpt, versions, texts):
    with serving(tiny_mpt, models=json.dumps({"other": str(tiny_mpt)})) as ports:
        client, one, two = ports.management, str(versions / "one"), str(versions / "two")
        client.post("/adapters", params={"name": "a", "src": one})
        client.post("/models/other/adapters", params={"name": "b", "src": one})
        client.post(LOAD, json={"lora_name": "c", "lora_path": two, "base_model_name": "other"})
        client.post("/adapters/b/update", params={"src": two})
        assert [ports.text(name) for name in "abc"] == [texts["one"], texts["two"], texts["two"]]
        assert (ports.names(), ports.names("/models/other/adapters")) == (["a", "b", "c"], ["b", "c"])
        refusals = [
            client.post("/models/other/adapters", params={"name": "a", "src": one}),
            client.post("/adapters", params={"name": "other", "src": one}),
            client.delete("/models/other/adapters/a"),
        ]
        assert [refusal.status_code for refusal in refusals] == [409, 400, 404]
        assert (client.delete("/adapters/b").status_code, ports.complete("b").status_code) == (200, 404)


def test_the_launcher_shows_djl_every_models_adapters_and_loads_none_twice(versions, tmp_path):
    beside_weights = shutil.copytree(versions / "one", tmp_path / "weights" / "adapters" / "found")
    other = {"model_id": "org/other", "adapters": {"theirs": str(versions / "two"), "a/b": str(versions / "two")}}
    options = {"checkpoint": str(tmp_path / "weights"), "adapters": json.dumps({"named": str(versions / "one")})}
    write_model_directory(tmp_path / "djl", options | {"models": json.dumps({"other": other})})
    links = {link.name: link.readlink() for link in (tmp_path / "djl" / "adapters").iterdir()}
    assert links == {"found": beside_weights, "named": versions / "one", "theirs": versions / "two"}
    assert adapters_in([tmp_path / "djl"]) == {}
