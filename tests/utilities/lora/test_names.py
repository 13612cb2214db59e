"""A name means one model, and a failed update leaves it meaning the same one."""

import json
import shutil
import threading
from pathlib import Path

import pytest

from handlers import LLM
from tests.support.adapters import write_adapter
from tests.support.driving import ask, chunks_for, load
from utilities.errors import LoadError, RequestError
from utilities.lora.own_template import has_other_template
from utilities.lora.registry import Adapters

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
HI = [{"role": "user", "content": "Hi"}]
PROMPT = {"prompt": "My garden is", "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def adapter(tiny_mpt, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny_mpt)


@pytest.fixture(scope="module")
def service(tiny_mpt, adapter):
    return load(tiny_mpt, served_model_name="org/base, gpt-4o", adapters={"acme": adapter})


def text(service, model):
    return ask(service, PROMPT | {"model": model})["choices"][0]["text"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("openai", PROMPT),
        ("openai", {"messages": HI, "stream": True}),
        ("responses", {"input": "Hi"}),
        ("messages", {"messages": HI, "max_tokens": 1}),
        ("count_tokens", {"messages": HI}),
        ("tokenize", PROMPT),
        ("invocations", {"inputs": "Hi"}),
        ("generate", {"inputs": "Hi"}),
    ],
)
def test_an_unknown_model_is_a_404_that_lists_the_names(service, route, body):
    (chunk,) = chunks_for(service, body | {"model": "acme-typo"}, route=route)
    assert chunk.status == 404
    assert "model: there is no model 'acme-typo'. The models are org/base, gpt-4o, acme" in chunk.data


def test_each_alias_is_the_base_model_and_is_listed(service):
    assert text(service, "org/base") == text(service, "gpt-4o") == text(service, None) != text(service, "acme")
    assert ask(service, PROMPT)["model"] == "org/base"
    listed = [(model["id"], model.get("parent")) for model in service.list_models()["data"]]
    assert listed == [("org/base", None), ("gpt-4o", None), ("acme", "org/base")]


def test_in_this_process_it_is_a_value_error(tiny_mpt, adapter):
    llm = LLM(tiny_mpt, device_id=-1, served_model_name=["one", "two"], adapters={"acme": adapter})
    with pytest.raises(ValueError, match="The models are one, two, acme"):
        llm.generate("Hi", model="three")


def test_with_no_adapter_any_name_is_the_base_model_but_a_removed_one(tiny_mpt, adapter):
    service = load(tiny_mpt)
    base = text(service, "acme")
    service.adapters.begin("acme", adapter).result()
    adapted = text(service, "acme")
    service.adapters.unregister("acme")
    assert chunks_for(service, PROMPT | {"model": "acme"})[0].status == 404
    assert text(service, "anything") == base != adapted
    service.adapters.begin("acme", adapter).result()
    assert text(service, "acme") == adapted


def test_an_adapter_cannot_take_a_name_of_the_base_model(service, adapter):
    with pytest.raises(LoadError, match="'gpt-4o' is refused: the base model has that name"):
        service.adapters.begin("gpt-4o", adapter).result()


def test_a_failed_update_keeps_the_old_weights_and_is_listed_until_one_succeeds(service, adapter, tmp_path, caplog):
    before = text(service, "acme")
    weights = shutil.copytree(adapter, tmp_path / "truncated") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    service.adapters.begin("acme", weights.parent)
    assert text(service, "acme") == before
    assert "earlier weights stay in use" in caplog.text
    update = service.list_models()["data"][-1]["update"]
    assert (update["status"], weights.name in update["error"]) == ("failed", True)
    assert service.adapters.folder("acme") == adapter
    service.adapters.begin("acme", adapter).result()
    assert "update" not in service.list_models()["data"][-1]


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_chat_is_refused_if_the_adapter_was_saved_with_another_template(tiny_mpt, adapter, service, tmp_path, file):
    served = service.model_info.chat_template.source(with_tools=False)
    templates = {"alike": "{# a trainer's copy #}" + served, "other": "### {{ messages[-1].content }}"}
    folders = {name: shutil.copytree(adapter, tmp_path / name) for name in templates}
    for name, template in templates.items():
        (folders[name] / file).write_text(json.dumps({"chat_template": template}) if "json" in file else template)
    chat, both = {"messages": HI, "max_tokens": 1}, load(tiny_mpt, adapters=folders)
    assert ask(both, chat | {"model": "alike"})["choices"]
    assert text(both, "other") == text(both, "alike")
    (refusal,) = chunks_for(both, chat | {"model": "other"})
    assert (refusal.status, "'other' was saved with another chat template" in refusal.data) == (400, True)
    assert ask(load(tiny_mpt, adapters=folders, chat_template=templates["other"]), chat | {"model": "other"})["choices"]


@pytest.mark.parametrize(
    ("saved", "differs"),
    [
        ({}, False),
        ({"eos_token": "<other>"}, True),
        ({"chat_template": TURNS.replace("m.role", "m.role | replace('system', 'S')")}, True),
    ],
)
def test_so_is_one_whose_end_token_or_system_turn_differs(service, tmp_path, saved, differs):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TURNS, **saved}))
    assert has_other_template(tmp_path, service.tokenizer, TURNS) == differs


def test_a_load_that_ends_after_its_adapter_was_removed_does_not_bring_it_back():
    may_load = threading.Event()

    def load_slowly(folder):
        may_load.wait()
        return {"good": "weights"}[folder.name]

    adapters = Adapters(load_slowly, ["base"])
    adapters.begin("acme", Path("good"))
    assert adapters.updates == {"acme": {"status": "loading"}}
    adapters.unregister("acme")
    adapters.begin("acme", Path("bad"))
    may_load.set()
    with pytest.raises(RequestError, match="'acme' is refused"):
        adapters.find("acme")
