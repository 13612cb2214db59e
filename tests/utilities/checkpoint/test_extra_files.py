"""What trainers and publishers leave in a checkpoint beside the usual files and tensors."""

import shutil
import tarfile

import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.adapters import write_adapter
from tests.support.checkpoints import llama_config, write_llama, write_model
from tests.support.driving import divergence_from, in_transformers, load, random_prompt
from tests.support.saving import edit_json, keep_only_sentencepiece
from tests.support.tools import djl_llm
from utilities.errors import LoadError
from utilities.loading.model_source import merge

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def with_templates(tmp_path):
    folder = write_llama(tmp_path / "model")
    (folder / "chat_template.jinja").write_text("plain")
    (folder / TOOL_TEMPLATE).parent.mkdir()
    (folder / TOOL_TEMPLATE).write_text("tools")
    return folder


def templates_of(model):
    template = load(model).model_info.chat_template
    return template.source(with_tools=False), template.source(with_tools=True)


@pytest.mark.parametrize("model_type", ["llama", "starcoder2"])
def test_a_value_head_is_left_out_and_named(tmp_path, caplog, model_type):
    folder = write_model(tmp_path, llama_config(model_type=model_type))
    oracle, file = in_transformers(folder), folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()  # transformers may still have it mapped
    save_file(tensors | {"v_head.summary.weight": torch.ones(1, 72), "v_head.summary.bias": torch.ones(1)}, file)
    edit_json(folder / "config.json", transformers_version="99.0.0")  # whose other tensors would not be dropped
    assert divergence_from(oracle, load(folder, dtype="fp32"), [random_prompt(20)]) < 1e-8
    assert "left out: v_head.summary.bias, v_head.summary.weight" in caplog.text


def test_additional_templates_are_downloaded_and_other_subfolders_are_not(tmp_path, monkeypatch, with_templates):
    (with_templates / "original").mkdir()
    (with_templates / "original/tokenizer.model").touch()
    in_repository = [file.relative_to(with_templates).as_posix() for file in with_templates.rglob("*.*")]
    snapshot = tmp_path / "snapshot"

    def download(model, revision, **patterns):
        for name in filter_repo_objects(in_repository, **patterns):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(with_templates / name, snapshot / name)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert templates_of("someone/model") == ("plain", "tools")
    assert not (snapshot / "original").exists()


def test_a_merge_keeps_additional_templates(tmp_path, with_templates):
    merge(write_adapter(tmp_path / "adapter", with_templates), with_templates, tmp_path / "merged")
    assert templates_of(tmp_path / "merged") == ("plain", "tools")


def test_a_package_has_additional_templates_and_a_converted_tokenizer(cpp, tmp_path, with_templates):
    processor = keep_only_sentencepiece(with_templates)
    djl_llm("package", with_templates, tmp_path / "model.tar.gz")
    with tarfile.open(tmp_path / "model.tar.gz") as package:
        package.extractall(tmp_path / "unpacked", filter="data")
    (tokenizer_file,) = (tmp_path / "unpacked").rglob("tokenizer.json")
    assert Tokenizer.from_file(str(tokenizer_file)).encode(" my hen").ids == processor.encode(" my hen", add_bos=True)
    service = load(tokenizer_file.parent)
    assert service.model_info.chat_template.source(with_tools=True) == "tools"
    assert list(service.vocabulary.encode(" my hen")) == processor.encode(" my hen", add_bos=True)
    assert service.vocabulary.bos_id == processor.bos_id()


def test_a_bidirectional_model_is_refused(tmp_path):
    with pytest.raises(LoadError, match="is_causal"):
        load(write_model(tmp_path, llama_config(is_causal=False)))
