"""Several models in one server. Each must answer as it does alone."""

import json
import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from handlers import LLM
from handlers.cli.options import gather_properties
from handlers.hosts import sagemaker
from handlers.hosts.model_directory import read_options
from tests.support import driving, hosts
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_classifier, write_encoder, write_llama, write_reranker
from tests.support.driving import ask, chunks_for
from tests.support.tools import djl_llm
from utilities.engine import capacity
from utilities.errors import LoadError
from utilities.settings import Settings

TEXTS = ["My garden is green", "Monday"]
CHAT = [{"role": "user", "content": "Monday?"}]
GREEDY = {"inputs": "My garden is", "parameters": {"details": True, "max_new_tokens": 20, "ignore_eos_token": True}}
EMBEDS = {"task": "text-embedding"}


@pytest.fixture(scope="module")
def folders(tiny_mpt, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    llama = write_llama(root / "llama")
    return SimpleNamespace(
        main=tiny_mpt,
        llama=llama,
        adapter=write_adapter(root / "adapter", llama),
        embedder=write_encoder(root / "embedder"),
        reranker=write_reranker(root / "reranker"),
        classifier=write_classifier(root / "classifier"),
    )


@pytest.fixture(scope="module")
def entries(folders):
    return {
        "llama": {"model_id": str(folders.llama), "max_model_len": 99, "adapters": {"tuned": str(folders.adapter)}},
        "org/embedder": {"model_id": str(folders.embedder), **EMBEDS},
        "reranker": str(folders.reranker),
        "classifier": str(folders.classifier),
    }


@pytest.fixture(scope="module")
def router(folders, entries):
    with closing(driving.load(folders.main, served_model_name="main", models=entries)) as service:
        yield service


def answered_by(service, body, route="invocations", headers=None):
    """Return the name of the model whose metrics counted a request that succeeded."""

    def counts():
        read = service.registry.get_sample_value
        names = [each.settings.model_name for each in service.services]
        return {name: read("djl_llm_requests_total", {"model_name": name}) for name in names}

    before = counts()
    (chunk,) = chunks_for(service, body, headers, route)
    assert chunk.status == 200, chunk.data
    assert "model" not in chunk.headers.get("X-Ignored-Parameters", "")
    (name,) = [name for name, count in counts().items() if count != before[name]]
    return name


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        ("invocations", {"inputs": "a", "model": "llama"}, "llama"),
        ("invocations", {"inputs": "a", "model": "tuned"}, "llama"),
        ("invocations", {"inputs": "a", "model": "org/embedder"}, "org/embedder"),
        ("invocations", {"inputs": "a", "model": "classifier"}, "classifier"),
        ("invocations", {"text_inputs": "a", "model": "llama"}, "llama"),
        ("invocations", {"inputs": "a", "adapters": ["tuned"]}, "llama"),
        ("invocations", {"inputs": "a", "parameters": {"adapter_id": "tuned"}}, "llama"),
        ("tokenize", {"inputs": "a", "model": "llama"}, "llama"),
        ("embeddings", {"input": "a", "model": "text-embedding-3-small"}, "org/embedder"),
        ("embed", {"inputs": "a"}, "org/embedder"),
        ("rerank", {"query": "a", "texts": TEXTS}, "reranker"),
        ("predict", {"inputs": "a"}, "classifier"),
        ("classify", {"input": TEXTS}, "classifier"),
        ("invocations", {"input": TEXTS}, "org/embedder"),
        ("invocations", {"input": "a", "encoding_format": "float"}, "org/embedder"),
        ("invocations", {"inputs": {"source_sentence": "a", "sentences": TEXTS}}, "org/embedder"),
        ("invocations", {"query": "a", "documents": TEXTS, "model": "my-endpoint"}, "reranker"),
        ("invocations", {"inputs": {"query": "a", "texts": TEXTS}}, "reranker"),
        ("invocations", {"inputs": "a"}, "main"),
        ("invocations", {"inputs": [CHAT], "parameters": {"max_new_tokens": 1}}, "main"),
        ("invocations", {"text_inputs": "a", "max_new_tokens": 1}, "main"),
        ("openai", {"messages": CHAT, "max_tokens": 1}, "main"),
    ],
)
def test_a_request_goes_by_its_name_or_else_its_kind_or_else_to_the_main_model(router, route, body, name):
    assert answered_by(router, body, route) == name


def test_an_adapters_header_leads_to_its_model(router):
    assert answered_by(router, {"inputs": "a"}, headers={"x-amzn-sagemaker-adapter-identifier": "tuned"}) == "llama"


def test_an_unknown_name_is_not_taken_for_the_main_model_where_it_could_be_an_adapter(router):
    (chunk,) = chunks_for(router, GREEDY | {"model": "tunde"})
    assert chunk.status == 404
    assert "The models are main, llama, tuned, org/embedder" in chunk.data


def test_an_inference_component_names_any_model(router):
    with hosts.embedded_in_thread(router) as url:
        for name in ("llama", "tuned", "org/embedder"):
            headers = {"X-Amzn-SageMaker-Inference-Component": name}
            reply = httpx.post(f"{url}/endpoints/any/invocations", json={"inputs": "a"}, headers=headers)
            assert reply.json() == ask(router, {"inputs": "a", "model": name}) != ask(router, {"inputs": "a"})


def test_where_several_models_could_answer_the_error_lists_them(router):
    (chunk,) = chunks_for(router, {"inputs": [TEXTS, TEXTS]})
    assert chunk.status == 400
    assert "model: should be one of reranker, classifier" in chunk.data


def test_a_main_model_that_embeds_leaves_chats_to_the_one_that_generates(folders):
    with closing(driving.load(folders.embedder, **EMBEDS, models={"chat": str(folders.main)})) as service:
        assert answered_by(service, {"messages": CHAT, "max_tokens": 1}) == "chat"
        assert answered_by(service, {"inputs": "a", "parameters": {"max_new_tokens": 1}}) == "chat"
        assert answered_by(service, {"messages": CHAT, "max_tokens": 1, "model": "my-endpoint"}) == "chat"
        assert answered_by(service, {"inputs": "a"}) == "embedder"
        first = ask(service, {"input": "a", "max_output_tokens": 1})
        assert answered_by(service, {"input": "a", "previous_response_id": first["id"], "max_tokens": 1}) == "chat"
        (chunk,) = chunks_for(service, {"query": "a", "documents": TEXTS})
        assert "cannot rerank" in chunk.data


def test_each_model_answers_as_it_does_alone_while_the_others_run(router, folders, mpt_service):
    llama = driving.load(folders.llama, adapters={"tuned": str(folders.adapter)})
    embedder = driving.load(folders.embedder, **EMBEDS)
    pairs = [
        (mpt_service, GREEDY),
        (llama, GREEDY | {"model": "llama"}),
        (llama, GREEDY | {"model": "tuned"}),
        (embedder, {"inputs": TEXTS * 100, "model": "org/embedder"}),
    ] * 3
    with ThreadPoolExecutor(len(pairs)) as pool:
        together = list(pool.map(lambda pair: ask(router, pair[1]), pairs))
    assert together == [ask(alone, body) for alone, body in pairs]
    assert together[1] != together[2]


def test_the_list_has_every_model_with_its_own_limit(router):
    listed = {model["id"]: model for model in router.list_models()["data"]}
    assert list(listed) == ["main", "llama", "tuned", "org/embedder", "reranker", "classifier"]
    assert listed["llama"]["max_model_len"] == 99 != listed["main"]["max_model_len"]


def test_all_the_models_step_on_one_thread_which_ends_with_the_server(folders):
    before = set(threading.enumerate())
    with closing(driving.load(folders.main, models={"reranker": str(folders.reranker)})):
        (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "engine"]
    assert not thread.is_alive()


def test_one_models_failure_is_the_servers(folders):
    with closing(driving.load(folders.main, models={"llama": str(folders.llama)})) as service:
        driving.fail_at_step(service.services[1], 1, for_good=True)
        assert chunks_for(service, GREEDY | {"model": "llama"})[0].status == 500
        assert service.failure.result(10).status == 503


def test_the_kv_caches_together_stay_within_the_free_memory(folders, monkeypatch):
    monkeypatch.setattr(capacity, "available_memory", lambda: 6 << 20)
    entry = {"model_id": str(folders.llama), "max_rolling_batch_size": 4096}
    models = dict.fromkeys("abc", entry)
    with closing(driving.load(folders.llama, max_rolling_batch_size=4096, models=models)) as service:
        limits = [each.engine.capacity for each in service.services]
    sizes = [each.pages * each.page_bytes for each in limits]
    assert sum(sizes) < 5 << 20  # alone, each would take 3 MiB
    assert min(sizes) > 1 << 18


def test_models_that_do_not_fit_are_listed_with_their_sizes_and_nothing_is_left_running(folders, smollm, monkeypatch):
    monkeypatch.setattr(capacity, "available_memory", lambda: 100_000_000)
    before = set(threading.enumerate())
    with pytest.raises(LoadError, match=r"not fit together in the 0.10 GB.*: chat 0.27 GB, reranker 0.00 GB\."):
        driving.load(smollm, served_model_name="chat", models={"reranker": str(folders.reranker)})
    assert not [each for each in set(threading.enumerate()) - before if each.name in ("engine", "delivery")]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("a=b", "option.models: "),
        ('["a"]', "should be an object"),
        ({"a,b": "c"}, "no comma"),
        ({"a": {"dtype": "fp32"}}, "a should be a Hub id, a folder, or an object with a model_id"),
        ({"a": {"model_id": "b", "dtype": "fp7"}}, "a: option.dtype"),
        ({"a": {"model_id": "b", "num_threads": 1}}, "a should not set num_threads"),
        ({"a": {"model_id": "b", "tensor_parallel_degree": 2}}, "only the main model"),
        ({"a": "/no/such/folder"}, "a: /no/such/folder is not a folder"),
    ],
)
def test_a_bad_entry_is_refused_by_name(tiny_mpt, models, message):
    with pytest.raises(LoadError, match=message):
        driving.load(tiny_mpt, models=models)


def test_two_models_or_adapters_may_not_have_one_name(folders, tmp_path):
    with pytest.raises(LoadError, match="have the name 'a'"):
        gather_properties(str(folders.main), ["served_model_name=a"], models=[f"a={folders.llama}"])
    shutil.copytree(folders.adapter, tmp_path / "adapters/a")
    with pytest.raises(LoadError, match="have the name 'a'"):
        driving.load(folders.llama, model_dir=tmp_path, models={"a": str(folders.reranker)})


def test_an_entry_takes_the_options_in_its_folder(folders, tmp_path):
    write_llama(tmp_path / "checkpoint")
    (tmp_path / "serving.properties").write_text(
        "option.checkpoint=checkpoint\noption.max_model_len=50\noption.num_threads=1"
    )
    taken = json.loads(gather_properties(str(folders.main), [], models=[f"a={tmp_path}"])["models"])
    assert taken == {"a": {"model_id": str(tmp_path / "checkpoint"), "max_model_len": "50"}}


def test_a_package_does_not_replace_the_adapter_that_an_entry_is_merged_from(folders, tmp_path):
    shutil.copytree(folders.adapter, tmp_path / "mine")
    models = json.dumps({"a": {"model_id": str(tmp_path / "mine"), "base_model": str(folders.llama)}})
    with pytest.raises(LoadError, match="mine"):
        djl_llm("package", folders.main, tmp_path, "--force", f"-omodels={models}")
    assert (tmp_path / "mine/adapter_config.json").is_file()


def test_an_entry_gets_the_servers_options_but_not_the_main_models():
    properties = {"model_id": "a", "quantize": "int4", "trust_remote_code": True, "request_timeout": 5}
    models = {"b": {"model_id": "org/b", "max_queued_requests": 7}}
    main = Settings.from_properties(properties | {"max_queued_requests": 1, "device_id": -1, "models": models})
    other = Settings.from_properties(main.other_models()["b"])
    assert (other.request_timeout, other.device_id, other.max_queued_requests) == (5, -1, 7)
    assert (other.quantize, other.trust_remote_code, other.model_names) == (None, False, ("b",))


def test_llm_says_that_it_loads_no_other_model(tiny_mpt, caplog):
    with caplog.at_level(logging.WARNING):
        LLM(tiny_mpt, models={"a": "/no/such/folder"})
    assert "option.models has no effect" in caplog.text


def test_a_folders_own_entries_may_not_run_code_or_leave_the_folder(folders, tmp_path, caplog):
    write_reranker(tmp_path / "inner")
    write_llama(tmp_path)
    entry = {"model_id": "inner", "trust_remote_code": True, "formatters": "inner/code.py", "max_model_len": 9}
    (tmp_path / "serving.properties").write_text(f"option.models={json.dumps({'a': entry})}")
    taken = json.loads(gather_properties(str(tmp_path), [])["models"])
    assert taken == {"a": {"model_id": str(tmp_path / "inner"), "max_model_len": "9"}}
    assert "a's trust_remote_code, a's formatters" in caplog.text
    (tmp_path / "serving.properties").write_text(f"option.models={json.dumps({'a': str(folders.reranker)})}")
    with pytest.raises(LoadError, match="sets model_id"):
        gather_properties(str(tmp_path), [])


def test_a_package_carries_every_model_with_its_options_and_adapters(cpp, router, folders, entries, tmp_path):
    package = tmp_path / "package"
    kept = {name: entry for name, entry in entries.items() if name != "reranker"}
    flags = [f"-omodels={json.dumps(kept)}", f"--model=reranker={folders.reranker}", "--target=jumpstart"]
    djl_llm("package", folders.main, package, *flags)
    assert str(folders.llama.parent) not in (package / "serving.properties").read_text()
    (package / "code/serving.properties").write_text((package / "serving.properties").read_text())
    with closing(sagemaker.model_fn(str(package))) as packaged:
        for body in (GREEDY, GREEDY | {"model": "tuned"}, {"inputs": TEXTS, "model": "org/embedder"}):
            assert sagemaker.predict_fn(body, packaged) == ask(router, body)
        assert answered_by(packaged, {"query": "a", "documents": TEXTS}) == "reranker"

    folder = json.loads(read_options(package / "serving.properties")["models"])["reranker"]["model_id"]
    weights = package / folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    with pytest.raises(LoadError, match=r"reranker: .* is damaged"):
        gather_properties(str(package), [])


def test_the_doctor_counts_the_other_models(folders):
    report = json.loads(djl_llm("doctor", folders.main, f"--model=ranks={folders.reranker}", "--json").stdout)
    assert report["other_models"]["ranks_bytes"] > 0
    assert report["model"]["fits"]
