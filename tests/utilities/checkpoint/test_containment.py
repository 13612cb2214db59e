"""A checkpoint is data. Unless it is trusted, nothing in its folder runs, and it names no file outside itself."""

import json
import shutil

import pytest

from handlers.cli.options import CHECKPOINT_OPTIONS, gather_properties
from handlers.hosts.model_directory import write_model_directory
from tests.gguf_files.record import HERE
from tests.support import tokenizers, wheels
from tests.support.adapters import write_adapter
from tests.support.checkpoints import llama_config, write_llama, write_model
from tests.support.driving import divergence_from, in_transformers, load, random_prompt
from tests.support.saving import edit_json
from tests.support.tools import djl_llm
from utilities.errors import LoadError
from utilities.loading.backend_selection import wheel_folders
from utilities.loading.model_source import checkpoint_folder
from utilities.settings import Settings

OUTSIDE = "may name no file outside its folder"


@pytest.fixture
def model(tmp_path, tiny_mpt):
    return shutil.copytree(tiny_mpt, tmp_path / "model")


@pytest.fixture
def private(tmp_path):
    """A file of the operator's, beside the checkpoint."""
    (tmp_path / "private.txt").write_text("{}")
    return tmp_path / "private.txt"


def test_only_the_operators_wheels_are_found(tmp_path, model):
    wheel = wheels.build(model / "lib/extra_dependencies")
    for options in ({"model_id": str(model)}, {"checkpoint": str(model), "model_dir": str(tmp_path / "djl")}):
        assert wheel.parent not in wheel_folders(Settings(**options))
    assert wheel.parent in wheel_folders(Settings(model_dir=str(model)))


def test_a_package_takes_no_code_from_a_checkpoint(tmp_path, model):
    """DJL imports from the top of a JumpStart package, which is where the checkpoint's files go."""
    wheels.build(model / "lib/extra_dependencies")
    (model / "serving.properties").write_text("option.flash_attn_wheel_dir=lib/extra_dependencies")
    for name in ("tokenizers.py", "tokenizers.abi3.so", "vocab.pyc", "LICENSE.py", "model.py", "requirements.txt"):
        (model / name).write_text("planted")
    djl_llm("package", model, tmp_path / "out", "--target=jumpstart")
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert not [file for file in files if file.suffix == ".whl" or file.read_bytes() == b"planted"]


@pytest.mark.parametrize(
    "name",
    [
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "LICENSE",
        "model.safetensors",
        "serving.properties",
        "adapters/a/adapter_config.json",
    ],
)
def test_a_link_out_of_the_folder_is_refused(tmp_path, model, private, name):
    (model / name).parent.mkdir(parents=True, exist_ok=True)
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to(private)
    with pytest.raises(LoadError, match=f"{name} leads to {private}, and a checkpoint {OUTSIDE}"):
        load(model)
    with pytest.raises(LoadError, match=OUTSIDE):
        djl_llm("package", model, tmp_path / "out")
    for trust in ({"trust_remote_code": True}, {"model_dir": str(model)}):
        assert checkpoint_folder(Settings(model_id=str(model), **trust)) == model


def test_a_package_takes_an_adapters_template_unless_it_is_such_a_link(tmp_path, model, private):
    template = write_adapter(model / "adapters/a", model) / "chat_template.jinja"
    template.write_text("its own")
    djl_llm("package", model, tmp_path / "out")
    assert (tmp_path / "out/adapters/a/chat_template.jinja").read_text() == "its own"
    template.unlink()
    template.symlink_to(private)
    with pytest.raises(LoadError, match=OUTSIDE):
        djl_llm("package", model, tmp_path / "other")


def test_links_that_stay_inside_or_that_nothing_reads_are_fine(tmp_path, model, private):
    (model / "model.safetensors").symlink_to((model / "model.safetensors").rename(model / "step-100"))
    (model / "train.jsonl").symlink_to(private)
    (tmp_path / "latest").symlink_to(model)
    assert load(tmp_path / "latest").initialized


def test_a_gguf_file_that_is_a_link_has_to_be_named_itself(tmp_path):
    (tmp_path / "model.gguf").symlink_to(HERE / "qwen3.gguf")
    with pytest.raises(LoadError, match=OUTSIDE):
        load(tmp_path)
    assert load(gather_properties(str(tmp_path / "model.gguf"), [])["model_id"]).initialized


@pytest.mark.parametrize(
    "shard", ["../other.safetensors", "{folder}/other.safetensors", "model.py", "requirements.txt"]
)
def test_an_index_names_only_weights_in_its_folder(tmp_path, model, shard):
    shard = shard.format(folder=tmp_path)
    (model / "model.safetensors").rename(model / shard)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"transformer.wte.weight": shard}}))
    with pytest.raises(LoadError, match=f"names {shard}, which should be a .safetensors or .bin file in the same"):
        load(model)


def test_a_link_to_an_adapter_elsewhere_is_refused(tmp_path, model):
    (model / "adapters").mkdir()
    (model / "adapters/a").symlink_to(write_adapter(tmp_path / "private", model))
    with pytest.raises(LoadError, match=OUTSIDE):
        load(model)


def test_a_modules_folder_is_inside(tmp_path, model):
    (model / "pooling").symlink_to(tmp_path)
    (model / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "pooling"}]))
    with pytest.raises(LoadError, match=OUTSIDE):
        load(model)


@pytest.mark.parametrize("key", ["tokenizer_file", "fast_tokenizer_files", "vocab_file", "gguf_file"])
def test_a_tokenizers_config_names_no_file(tmp_path, model, key):
    expected = load(model).vocabulary.encode("my garden")
    (tmp_path / "other").mkdir()
    tokenizers.save(tokenizers.sentencepiece, tmp_path / "other")
    other = str((tmp_path / "other/tokenizer.json").rename(tmp_path / "tokenizer.1.0.json"))
    edit_json(model / "tokenizer_config.json", **{key: [other] if key.endswith("files") else other})
    assert load(model).vocabulary.encode("my garden") == expected


def test_nor_does_its_map_of_special_tokens(tmp_path, model):
    expected = load(model).vocabulary.encode("my garden")
    tokenizers.save(tokenizers.sentencepiece, tmp_path)
    config = json.loads((model / "tokenizer_config.json").read_text())
    config.pop("added_tokens_decoder", None)  # with which transformers does not read the map
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    (model / "special_tokens_map.json").write_text(json.dumps({"tokenizer_file": str(tmp_path / "tokenizer.json")}))
    assert load(model).vocabulary.encode("my garden") == expected


@pytest.mark.parametrize("key", ["transformers_weights", "configuration_files"])
def test_nor_does_the_models_config(model, key):
    edit_json(model / "config.json", **{key: "../other.safetensors"})
    with pytest.raises(LoadError, match=f"sets {key}"):
        load(model)


def test_a_config_chooses_no_kernel_and_its_folder_brings_no_generate_function(tmp_path):
    folder = write_model(tmp_path, llama_config(model_type="starcoder2"))
    oracle = in_transformers(folder)
    edit_json(folder / "config.json", attn_implementation="no_such_kernel", _attn_implementation_internal="nor_this")
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text("raise SystemError")
    assert divergence_from(oracle, load(folder, dtype="fp32"), [random_prompt(20)]) < 1e-8


def test_an_adapter_names_no_folder_as_its_base(tmp_path, monkeypatch):
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    base = write_llama(tmp_path / "models/base")
    adapter = write_adapter(tmp_path / "adapter", base)
    for name in ("models/base", str(base)):
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=name)
        with pytest.raises(LoadError, match=rf"names the folder {name} as its base.*option\.base_model"):
            load(adapter)
        with pytest.raises(LoadError, match="--base"):
            djl_llm("merge", adapter, tmp_path / "merged")
    for options in ({"base_model": base}, {"trust_remote_code": True}, {"model_dir": tmp_path}):
        assert load(adapter, **options).initialized


def test_an_adapters_formatters_run_only_if_it_is_trusted(tmp_path, model):
    adapter, mark = write_adapter(model / "adapters/a", model), tmp_path / "ran"
    (adapter / "model.py").write_text(f"open({str(mark)!r}, 'w').close()")
    assert load(model, lmi_compat=True).adapters.names == []
    assert not mark.exists()
    assert load(model, lmi_compat=True, model_dir=model).adapters.names == ["a"]
    assert mark.exists()


@pytest.mark.parametrize("key", ["chat_template", "model_id", "checkpoint", "base_model", "speculative_draft_model"])
@pytest.mark.parametrize("path", ["{folder}/private.txt", "../private.txt", "link"])
def test_its_own_options_name_no_path_outside(tmp_path, model, private, key, path):
    (model / "link").symlink_to(private)
    (model / "serving.properties").write_text(f"option.{key}={path.format(folder=tmp_path)}")
    with pytest.raises(LoadError, match=rf"serving\.properties sets \w+: .*{OUTSIDE}.*trust_remote_code"):
        gather_properties(str(model), [])


def test_nor_an_adapter_or_a_folder_in_the_working_directory(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, tmp_path / "models/private")
    for option in ('adapters={"a": "../a"}', "model_id=models/private", "model_id=org/name/../../../other.gguf"):
        (model / "serving.properties").write_text(f"option.{option}")
        with pytest.raises(LoadError, match=OUTSIDE):
            gather_properties("model", [])


def test_the_user_may_override_such_a_path_or_trust_the_folder(tmp_path, model, private):
    write_model_directory(tmp_path / "djl", {"model_id": str(model), "chat_template": str(private), "log_prompts": "1"})
    properties = gather_properties(str(tmp_path / "djl"), ["trust_remote_code=true"])
    assert [properties[key] for key in ("model_id", "chat_template", "log_prompts")] == [str(model), str(private), "1"]

    (model / "serving.properties").write_text(f"option.chat_template={private}")
    assert gather_properties(str(model), ["chat_template={{ messages }}"])["chat_template"] == "{{ messages }}"


def test_its_own_options_say_only_how_to_serve_it(model, monkeypatch, caplog):
    left_out = {"log_prompts": "true", "offload_folder": "..", "flash_attn_wheel_dir": "lib", "download_dir": "/"}
    stored = left_out | {"trust_remote_code": "true", "max_model_len": "99", "chat_template": "mine.jinja"}
    (model / "serving.properties").write_text("".join(f"option.{key}={value}\n" for key, value in stored.items()))
    monkeypatch.chdir(model.parent)
    properties = gather_properties("model", [])
    assert stored.keys() & properties.keys() == {"max_model_len", "chat_template"}
    assert properties["chat_template"] == str(model / "mine.jinja")
    assert ", ".join(left_out) in caplog.text
    assert Settings.model_fields.keys() >= CHECKPOINT_OPTIONS
