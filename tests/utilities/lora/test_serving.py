"""Adapters served unmerged, against peft."""

import gc
import json
import shutil
import weakref
from queue import SimpleQueue

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import driving
from tests.support.adapters import in_peft, write_adapter
from tests.support.checkpoints import GPT_SIZES, LLAMA_DESCENDANTS, llama_config, write_llama, write_model, write_mpt
from tests.support.driving import ask, chunks_for, divergence, generate, load, random_prompt, token_ids, trace
from utilities.errors import LoadError
from utilities.types import ADAPTER_HEADER, RawRequest

PROMPTS = [random_prompt(length, seed=length) for length in (40, 1, 17, 5, 33)]
BASES = {
    "mpt": (write_mpt, ["Wqkv"]),
    "llama": (write_llama, ["q_proj", "v_proj", "up_proj"]),
    "gpt2": (lambda folder: write_model(folder, {"model_type": "gpt2", **GPT_SIZES}), ["c_attn"]),
    "gptj": (lambda folder: write_model(folder, {"model_type": "gptj", "rotary_dim": 8, **GPT_SIZES}), ["k_proj"]),
    "bloom": (lambda folder: write_model(folder, {"model_type": "bloom", "n_layer": 2}), ["query_key_value"]),
}


@pytest.mark.parametrize("family", BASES)
def test_a_batch_of_several_adapters_and_the_base_matches_peft(tmp_path, any_backend, family):
    write, few = BASES[family]
    base = write(tmp_path / "base")
    patterns = {"rank_pattern": {r"\d*0\..*": 40}, "alpha_pattern": {few[0]: 3}, "use_rslora": True}
    folders = {
        "all": write_adapter(tmp_path / "all", base, **patterns),
        "few": write_adapter(tmp_path / "few", base, seed=1, target_modules=few, lora_alpha=20),
    }
    oracles = {None: driving.in_transformers(base)} | {name: in_peft(folder, base) for name, folder in folders.items()}
    limits = {"max_rolling_batch_prefill_tokens": 30, "max_rolling_batch_size": 5, "max_model_len": 64}
    service = load(base, dtype="fp32", adapters=folders, **any_backend, **limits)
    names = ["all", None, "few", "few", "all"]
    for name, (tokens, logits) in zip(names, trace(service, PROMPTS, 3, names), strict=True):
        errors = {other: divergence(oracle(tokens[:-1])[-3:], logits) for other, oracle in oracles.items()}
        assert errors.pop(name) < 1e-8
        assert min(errors.values()) > 1e-5


@pytest.mark.parametrize("family", LLAMA_DESCENDANTS)
def test_llamas_descendants_match_peft(tmp_path, backend, family):
    base = write_model(tmp_path / "base", LLAMA_DESCENDANTS[family])
    adapter = write_adapter(tmp_path / "adapter", base)
    service = load(base, dtype="fp32", adapters={"a": adapter}, attention_backend=backend)
    ((tokens, logits),) = trace(service, PROMPTS[:1], 3, ["a"])
    assert divergence(in_peft(adapter, base)(tokens[:-1])[-3:], logits) < 1e-8
    assert divergence(driving.in_transformers(base)(tokens[:-1])[-3:], logits) > 1e-5


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("base"), torch.bfloat16)


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    return {name: write_adapter(tmp_path_factory.mktemp(name), base, seed) for seed, name in enumerate(["one", "two"])}


@pytest.fixture
def service(base, folders):
    return load(base, adapters=folders)


def test_a_row_with_an_adapter_does_not_depend_on_its_neighbours(cpp, base, folders, service):
    names = ["one", "one", None, "two", "one"]
    together = trace(load(base, adapters=folders, max_rolling_batch_prefill_tokens=13), PROMPTS, 5, names)
    for prompt, name, (_, logits) in zip(PROMPTS, names, together, strict=True):
        assert torch.equal(logits, trace(service, [prompt], 5, [name])[0][1])
    assert torch.equal(together[2][1], trace(load(base), PROMPTS[2:3], 5)[0][1])


def test_every_way_to_name_one(service):
    def text(body, headers=None):
        (chunk,) = chunks_for(service, body, headers)
        assert "X-Ignored-Parameters" not in chunk.headers
        reply = json.loads(chunk.data)
        return reply["choices"][0]["text"] if "choices" in reply else reply["generated_text"]

    lmi, openai = {"inputs": "my garden"}, {"prompt": "my garden", "temperature": 0, "max_tokens": 30}
    plain, adapted = text(lmi), text(lmi | {"adapters": "one"})
    assert plain == text(openai | {"model": service.settings.model_name}) != adapted
    assert text(lmi | {"adapters": ["one"]}) == text(lmi | {"parameters": {"adapter_id": "one"}}) == adapted
    assert text(lmi, {ADAPTER_HEADER: "one"}) == text(openai | {"model": "one"}) == adapted
    replies = ask(service, {"inputs": ["my garden"] * 2, "adapters": ["", "one"]})
    assert [reply["generated_text"] for reply in replies] == [plain, adapted]
    assert generate(service, "my garden", num_beams=2, adapters="one") != generate(service, "my garden", num_beams=2)
    for body, complaint in [({"adapters": "two"}, "names both"), ({"adapters": ["one", "one"]}, "should name 1")]:
        (chunk,) = chunks_for(service, lmi | body, {ADAPTER_HEADER: "one"})
        assert (chunk.status, complaint in chunk.data) == (400, True)


def test_a_request_in_flight_keeps_its_weights_and_then_they_are_freed(service, folders, monkeypatch):
    parameters = {"max_new_tokens": 20, "ignore_eos_token": True, "adapters": "one"}
    before, queue = generate(service, "my garden", **parameters)["generated_text"], SimpleQueue()

    step = service.engine.step

    def step_then_replace_the_adapter():
        monkeypatch.setattr(service.engine, "step", step)
        events = step()
        service.adapters.begin("one", folders["two"]).result()
        gc.collect()
        return events

    monkeypatch.setattr(service.engine, "step", step_then_replace_the_adapter)
    body = {"inputs": "my garden", "parameters": parameters, "stream": True}
    service.submit(RawRequest(json.dumps(body).encode()), queue.put)
    while not (chunk := queue.get(timeout=60)).last:
        pass
    assert (
        json.loads(chunk.data)["generated_text"]
        == before
        != generate(service, "my garden", **parameters)["generated_text"]
    )

    adapter = service.adapters.find("two").weights
    freed = weakref.ref(adapter[0] if isinstance(adapter, list) else adapter)
    del adapter
    service.adapters.unregister("two")
    gc.collect()
    assert freed() is None
    assert "no adapter 'two'" in chunks_for(service, {"inputs": "a", "adapters": "two"})[0].data


def edited(source, folder, rename=lambda key: key, **config):
    shutil.copytree(source, folder)
    tensors = load_file(source / "adapter_model.safetensors")
    save_file({rename(key): tensor for key, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps(json.loads((source / "adapter_config.json").read_text()) | config)
    )
    return folder


@pytest.mark.parametrize(
    ("edits", "complaint"),
    [
        ({"rename": lambda key: key.replace("base_model.model.", "base_model.model.model.")}, "matches no layer"),
        ({"rename": lambda key: key.replace("lora_B", "lora_C")}, "a lora_A and a lora_B"),
        ({"rename": lambda key: key.replace("layers.1", "layers.7")}, "layers.7.* matches no layer"),
        ({"r": 8}, "of rank 8"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "altered base"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
    ],
)
def test_a_wrong_adapter_is_refused_and_requests_get_the_reason(tmp_path, service, folders, edits, complaint):
    wrong = edited(folders["one"], tmp_path / "wrong", **edits)
    for name in ("new", "one"):
        with pytest.raises(LoadError, match=complaint) as raised:
            service.adapters.begin(name, wrong).result()
    (chunk,) = chunks_for(service, {"messages": [{"role": "user", "content": "Hi"}], "model": "new"})
    assert (chunk.status, str(chunk.error)) == (400, str(raised.value).replace("'one'", "'new'"))
    assert service.adapters.names == ["one", "two"]  # the one that it would have replaced stays


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"target_modules": ["embed_tokens"]}, "adapts model.embed_tokens"),
        ({"target_modules": ["lm_head"]}, "adapts lm_head"),
        ({"modules_to_save": ["model.norm"]}, "replaces model.norm.weight"),
        ({"r": 257}, "limit of 256"),
    ],
)
def test_what_needs_a_merge_says_so(tmp_path, base, config, complaint):
    with pytest.raises(LoadError, match=f"{complaint}.*djl-llm merge"):
        load(base, adapters={"a": write_adapter(tmp_path, base, **config)})


def test_an_adapter_of_another_size_or_for_the_fallback_is_refused(tmp_path, folders):
    with pytest.raises(LoadError, match=r"for a layer of \[72, 100\], but this model's is \[72, 60\]"):
        load(write_llama(tmp_path / "narrow", intermediate_size=60), adapters=folders)
    with pytest.raises(LoadError, match="runs on transformers"):
        load(write_model(tmp_path / "other", llama_config(model_type="starcoder2")), adapters=folders)


def test_the_adapters_folder_is_registered_and_a_bad_one_fails_alone(tmp_path, base, folders):
    shutil.copytree(folders["one"], tmp_path / "adapters/good")
    pickled = shutil.copytree(folders["one"], tmp_path / "adapters/pickled")
    torch.save(load_file(folders["one"] / "adapter_model.safetensors"), pickled / "adapter_model.bin")
    (pickled / "adapter_model.safetensors").unlink()
    (tmp_path / "adapters/empty").mkdir()
    service = load(base, model_dir=tmp_path)
    assert service.adapters.names == ["good", "pickled"]
    assert token_ids(generate(service, "hi", adapters="good")) == token_ids(generate(service, "hi", adapters="pickled"))
    assert "has no adapter_config.json" in chunks_for(service, {"inputs": "hi", "adapters": "empty"})[0].data
