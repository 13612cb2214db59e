"""What is served does not change when a checkpoint's file does."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.gguf_files.record import HERE
from tests.support import tokenizers
from tests.support.adapters import write_adapter
from tests.support.checkpoints import LLAMA_DESCENDANTS, llama_config, write_encoder, write_llama, write_model
from tests.support.driving import ask, load
from tests.support.quantizers import with_compressed_tensors
from utilities.checkpoint import checksums
from utilities.system.files import sha256_of

PROMPT = {"inputs": "my garden", "parameters": {"details": True, "max_new_tokens": 3}}
TORCH = {"attention_backend": "torch", "dtype": "fp32"}  # for which no weight has to be converted


def fallback(folder):
    return write_model(folder, llama_config(model_type="starcoder2", num_hidden_layers=6))


def pickled(folder):
    file = fallback(folder) / "model.safetensors"
    torch.save(load_file(file), folder / "pytorch_model.bin")
    file.unlink()
    return folder


def with_bitsandbytes(folder, **config):
    plain = write_llama(folder / "plain", hidden_size=384, intermediate_size=128, num_hidden_layers=1)
    model = AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=BitsAndBytesConfig(**config), device_map="cpu"
    )
    model.save_pretrained(folder)
    tokenizers.save(tokenizers.sentencepiece, folder)
    return folder


def in_w8a16(folder):
    plain = write_llama(folder / "plain", hidden_size=128, intermediate_size=128, num_attention_heads=4)
    return with_compressed_tensors(plain, folder / "small", preset="W8A16", layout="int-quantized", group_size=32)[0]


def overwrite_everything(folder):
    """Write over each file in place, as cp does."""
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))


@pytest.mark.parametrize(
    ("write", "options"),
    [
        pytest.param(write_llama, {"dtype": "fp32"}, id="our decoder"),
        pytest.param(write_llama, TORCH, id="on torch"),
        pytest.param(lambda folder: write_model(folder, LLAMA_DESCENDANTS["mixtral"]), TORCH, id="experts"),
        pytest.param(lambda folder: shutil.copy(HERE / "qwen3_moe.gguf", folder), TORCH | {"dtype": "fp16"}, id="GGUF"),
        pytest.param(in_w8a16, TORCH, id="compressed-tensors"),
        pytest.param(fallback, {}, id="transformers"),
        pytest.param(pickled, {}, id="pickled"),
        pytest.param(fallback, {"max_memory": {"cpu": "400KB"}}, id="offloaded"),
        pytest.param(lambda folder: with_bitsandbytes(folder, load_in_8bit=True), {}, id="bitsandbytes 8"),
        pytest.param(lambda folder: with_bitsandbytes(folder, load_in_4bit=True), {}, id="bitsandbytes 4"),
    ],
)
def test_a_model_that_generates(tmp_path, write, options):
    service = load(write(tmp_path), enable_prefix_caching=False, **options)
    before = ask(service, PROMPT)
    overwrite_everything(tmp_path)
    assert ask(service, PROMPT) == before


def test_an_adapter(tmp_path):
    base = write_llama(tmp_path / "base")
    service = load(base, adapters={"a": write_adapter(tmp_path / "a", base)}, enable_prefix_caching=False, **TORCH)
    before = ask(service, PROMPT | {"adapters": "a"})
    overwrite_everything(tmp_path)
    assert ask(service, PROMPT | {"adapters": "a"}) == before


def test_an_embedder(tmp_path):
    service = load(write_encoder(tmp_path), task="text-embedding")
    before = ask(service, {"input": "my garden"})["data"]
    overwrite_everything(tmp_path)
    assert ask(service, {"input": "my garden"})["data"] == before


def test_a_large_files_digest_is_remembered_until_it_is_written_to_whatever_its_size_and_time(tmp_path, monkeypatch):
    file, reads = tmp_path / "weights", []
    monkeypatch.setenv("DJL_LLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(checksums, "SETTLING_SECONDS", -1)
    monkeypatch.setattr(checksums, "sha256_of", lambda files: reads.append(files) or sha256_of(files))
    changed_at = None
    for content in (b"old", b"new"):
        while not file.exists() or file.stat().st_ctime_ns == changed_at:  # until the file system's clock has ticked
            file.write_bytes(content)
            os.utime(file, (0, 0))
        changed_at = file.stat().st_ctime_ns
        assert checksums.digests_of([file]) == checksums.digests_of([file]) == [sha256_of([file])]
    assert len(reads) == 2
