"""Weights that were rounded once are read at the next start, and the model is the same to the bit."""

import errno
import logging
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import GPT_SIZES, LLAMA_DESCENDANTS, write_llama, write_model
from tests.support.driving import load, random_prompt, trace
from tests.support.quantizers import with_compressed_tensors, with_gptq
from tests.support.ranks import on_threads
from tests.support.saving import edit_json
from tests.support.tools import ROOT
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.model import loading, weight_cache
from utilities.model.matrix_file import MatrixWriter
from utilities.model.weights import StoredWeights

LIMIT = "DJL_LLM_WEIGHT_CACHE_GB"
ALIGNED = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 32}


class Cache:
    """A cache folder of the test's own, and a count of the matrices that the latest load rounded."""

    def __init__(self, folder):
        self.folder = folder / "weights"
        self.rounded = 0

    def logits(self, model, **options):
        self.rounded = 0
        service = load(model, **{"quantize": "int4", "attention_backend": "torch", "max_model_len": 64} | options)
        self.service = service
        return trace(service, [random_prompt(9)], new_tokens=2)[0][1]

    def files(self):
        return sorted(file for file in self.folder.glob("*") if file.suffix != ".lock")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    cache, round_module = Cache(tmp_path / "cache"), loading.round_module

    def count_and_round(*arguments):
        cache.rounded += 1
        return round_module(*arguments)

    monkeypatch.setattr(weight_cache, "cache_directory", lambda: cache.folder.parent)
    cache.folder.parent.mkdir()
    monkeypatch.delenv(LIMIT)
    monkeypatch.setattr(weight_cache, "MIN_BYTES", 1)
    monkeypatch.setattr(loading, "round_module", count_and_round)
    return cache


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def double_a_matrix(folder):
    """Change the weights, but not their file's size or its time of modification."""
    file = folder / "model.safetensors"
    status, tensors = file.stat(), {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] *= 2
    save_file(tensors, file, metadata={"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("config", "quantize"),
    [(LLAMA_DESCENDANTS["granitemoe"], "int4"), ({"model_type": "gpt2", **GPT_SIZES}, "int8")],
    ids=["stacked experts", "transposed"],
)
def test_a_copy_of_the_checkpoint_rounds_nothing_and_gives_the_same_bits(cache, tmp_path, backend, config, quantize):
    model, options = write_model(tmp_path / "model", config), {"quantize": quantize, "attention_backend": backend}
    expected = cache.logits(model, **options)
    assert cache.rounded
    assert torch.equal(cache.logits(shutil.copytree(model, tmp_path / "copy"), **options), expected)
    assert not cache.rounded

    (entry,) = cache.files()
    with entry.open("r+b") as stream:  # what is being served does not depend on the entry
        stream.write(bytes(entry.stat().st_size))
    assert torch.equal(trace(cache.service, [random_prompt(9)], new_tokens=2)[0][1], expected)


def test_each_rank_has_an_entry_of_its_own(cache, llama, monkeypatch):
    results = []
    for _ in range(2):
        cache.rounded = 0
        with on_threads(monkeypatch, llama, 2, quantize="int8", attention_backend="torch") as service:
            results.append(trace(service, [random_prompt(9)], new_tokens=2)[0][1])
    assert (len(cache.files()), cache.rounded) == (2, 0)
    assert torch.equal(*results)


def test_a_rank_gets_a_new_entry_when_a_family_gives_it_other_rows(cache, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    model, draft = write_model(tmp_path / "model", {"model_type": "gpt_neox", **sizes}), tmp_path / "draft.py"
    draft.write_text((ROOT / "handlers/gpt_neox.py").read_text().replace("qkv_by_group=True", ""))

    def logits(**options):
        with on_threads(monkeypatch, model, 2, quantize="int8", attention_backend="torch", **options) as service:
            return trace(service, [random_prompt(9)], new_tokens=2)[0][1]

    mistaken, mended = logits(family=str(draft)), logits()
    monkeypatch.setenv(LIMIT, "0")
    assert torch.equal(mended, logits())
    assert not torch.equal(mended, mistaken)


def test_other_users_cannot_read_an_entry(cache, llama):
    cache.logits(llama)
    assert [file.stat().st_mode & 0o777 for file in cache.files()] == [0o600]


def test_a_format_that_we_lack_is_rounded_once_and_reported_each_time(cache, llama, tmp_path, caplog):
    model, _ = with_compressed_tensors(llama, tmp_path / "fp8", preset="FP8", layout="float-quantized")
    assert torch.equal(cache.logits(model, quantize=None), cache.logits(model, quantize=None))
    assert not cache.rounded
    assert caplog.text.count("are rounded to int8") == 2


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("method", ["GPTQ", "W8A16"])
def test_8_bits_count_toward_the_limit_only_if_they_are_rounded_again(
    cache, tmp_path, monkeypatch, caplog, method, is_symmetric
):
    source = write_llama(tmp_path / "source", **ALIGNED)
    if method == "GPTQ":
        model, _ = with_gptq(source, tmp_path / "model", bits=8, sym=is_symmetric)
    else:
        model, _ = with_compressed_tensors(source, tmp_path / "model", method, "pack-quantized", symmetric=is_symmetric)
    monkeypatch.setenv(LIMIT, "1e-6")
    cache.logits(model, quantize=None)
    assert (f"raise {LIMIT}" in caplog.text) == bool(cache.rounded) == (not is_symmetric)


@pytest.mark.parametrize("change", ["weights", "config", "quantize", "dtype", "source"])
def test_a_change_gets_a_new_entry(cache, llama, tmp_path, monkeypatch, change):
    model = shutil.copytree(llama, tmp_path / "model")
    cache.logits(model)
    if change == "weights":
        double_a_matrix(model)
    elif change == "config":
        edit_json(model / "config.json", rms_norm_eps=1e-3)
    elif change == "source":
        monkeypatch.setattr(weight_cache, "_source_digest", lambda: "of another version")
    cache.logits(model, **{"quantize": {"quantize": "int8"}, "dtype": {"dtype": "bf16"}}.get(change, {}))
    assert cache.rounded
    assert len(cache.files()) == 2


def test_nothing_is_kept_of_a_checkpoint_that_changes_while_it_is_read(cache, llama, tmp_path, monkeypatch):
    model, add = shutil.copytree(llama, tmp_path / "model"), MatrixWriter.add

    def change_and_add(*arguments):
        if cache.rounded == 2:
            double_a_matrix(model)
        add(*arguments)

    monkeypatch.setattr(MatrixWriter, "add", change_and_add)
    cache.logits(model)
    assert cache.files() == []


def test_a_checkpoint_may_be_deleted_once_it_has_been_read(cache, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    cache.logits(model)
    spec, backend = cache.service.spec, cache.service.backend
    shutil.rmtree(cache.folder)
    weights = StoredWeights(Checkpoint(model), spec)
    with weight_cache.open_weight_cache(weights, spec, backend) as rounded:
        loading.assemble_decoder(weights, spec, backend, rounded=rounded)
        assert cache.files()
        shutil.rmtree(model)
    assert cache.files() == []


def test_nothing_is_kept_of_a_load_that_fails(cache, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    tensors = load_file(llama / "model.safetensors")
    save_file(tensors | {"model.layers.1.mlp.up_proj.weight": torch.full((100, 72), 1e6)}, model / "model.safetensors")
    with pytest.raises(LoadError, match="too large for fp16"):
        cache.logits(model)
    assert cache.rounded
    assert cache.files() == []


def flip_a_bit(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGES = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "a bit of a matrix": lambda data: flip_a_bit(data, len(data) // 2),
    "a bit of the index": lambda data: flip_a_bit(data, len(data) - 18),
    "two sectors swapped": lambda data: data[512:1024] + data[:512] + data[1024:],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_reported_and_replaced(cache, llama, caplog, damage):
    expected = cache.logits(llama)
    (entry,) = cache.files()
    whole = entry.read_bytes()
    entry.write_bytes(DAMAGES[damage](whole))
    for _ in range(2):
        assert torch.equal(cache.logits(llama), expected)
    (warning,) = warnings_in(caplog)
    assert f"{entry} cannot be used" in warning
    assert entry.read_bytes() == whole


def test_another_workers_draft_is_left_alone_until_that_worker_is_gone(cache, llama, caplog):
    expected = cache.logits(llama)
    (entry,) = cache.files()
    draft = entry.rename(entry.with_suffix(".partial"))
    draft.write_bytes(b"half of it")
    with FileLock(entry.with_suffix(".lock")):
        assert torch.equal(cache.logits(llama), expected)
    assert [file.read_bytes() for file in cache.files()] == [b"half of it"]
    cache.logits(llama)
    assert cache.files() == [entry]
    assert warnings_in(caplog) == []


def test_what_was_used_longest_ago_makes_room(cache, llama, monkeypatch):
    cache.logits(llama)
    (used_again,) = cache.files()
    size = used_again.stat().st_size
    older, newer = (shutil.copy(used_again, cache.folder / name) for name in ("killed.partial", "other.matrices"))
    for time, file in enumerate([used_again, older, newer]):
        os.utime(file, (time, time))
    cache.logits(llama)
    monkeypatch.setenv(LIMIT, str(3.1 * size / 1e9))
    cache.logits(llama, dtype="bf16")
    assert len(cache.files()) == 3
    assert {used_again, newer} < set(cache.files())


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        ("a file in its place", "cannot be kept"),
        ("the disk fills", "No space left"),
        ("little free space", "half of the free space"),
        ("a low limit", f"raise {LIMIT}"),
        ("a limit of 0", None),
    ],
)
def test_a_load_goes_on_without_the_cache_and_says_so_once(cache, llama, monkeypatch, caplog, obstacle, message):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if obstacle == "a file in its place":
        cache.folder.touch()
    elif obstacle == "the disk fills":
        monkeypatch.setattr(MatrixWriter, "add", fail)
    elif obstacle == "little free space":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setenv(LIMIT, "1e-6" if message else "0")
    assert cache.logits(llama).isfinite().all()
    assert cache.files() == []
    assert [message in warning for warning in warnings_in(caplog)] == ([True] if message else [])


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(cache, llama, monkeypatch, value):
    monkeypatch.setenv(LIMIT, value)
    with pytest.raises(LoadError, match=f"{LIMIT} should be a number of gigabytes"):
        cache.logits(llama)
