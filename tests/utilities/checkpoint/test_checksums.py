"""Weights that differ from the checksum that came with them are refused, and so are those that cannot fit."""

import shutil

import pytest

from handlers.packaging.archive import write_package
from tests.support.driving import load
from utilities.errors import LoadError
from utilities.system.files import sha256_of


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-100] ^= 1
    file.chmod(0o644)
    file.write_bytes(content)


@pytest.fixture
def packaged(tmp_path, tiny_mpt):
    contents = {f"checkpoint/{file.name}": file for file in tiny_mpt.iterdir()}
    write_package(contents, {"target": "djl"}, tmp_path, as_tar=False)
    return tmp_path / "checkpoint"


@pytest.fixture
def downloaded(tmp_path, tiny_mpt):
    """The layout of the Hub's cache."""
    snapshot = shutil.copytree(tiny_mpt, tmp_path / "models--a--b/snapshots/main")
    weights = snapshot / "model.safetensors"
    blobs = snapshot.parents[1] / "blobs"
    blobs.mkdir()
    weights.symlink_to(weights.rename(blobs / sha256_of([weights])))
    return snapshot


@pytest.fixture
def shared(tmp_path, downloaded):
    """The same after a download through Xet, which the Hub's client moves to a store for all repositories."""
    store = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    blob = (downloaded / "model.safetensors").resolve()
    store.publish_blob_to_shared_store(
        blob_path=str(blob),
        xet_hash="bc" * 32,
        cache_dir=str(tmp_path),
        expected_size=blob.stat().st_size,
        replace_existing=False,
    )
    assert blob.is_symlink()
    return downloaded


@pytest.mark.parametrize(
    ("source", "remedy"),
    [("packaged", "unpack the package"), ("downloaded", "downloaded again"), ("shared", "downloaded again")],
)
def test_one_wrong_bit_is_found_even_after_a_good_load(request, source, remedy):
    folder = request.getfixturevalue(source)
    load(folder)
    flip_a_bit(folder / "model.safetensors")
    with pytest.raises(LoadError, match=f"model.safetensors is damaged.*{remedy}"):
        load(folder)
    assert load(folder, verify_checksums=False).initialized


def test_the_hub_really_names_weights_after_their_checksum(smollm):
    weights = smollm / "model.safetensors"
    assert weights.resolve().parts[-2:] == ("blobs", sha256_of([weights]))


def test_an_edited_config_gets_a_warning(packaged, caplog):
    with (packaged / "config.json").open("a") as config:
        config.write("\n")
    load(packaged)
    assert "config.json does not match the checksum" in caplog.text


@pytest.mark.parametrize("options", [{}, {"dtype": "fp32"}])
@pytest.mark.parametrize("model", ["tiny_mpt", "flan_t5"])
def test_a_model_that_cannot_fit_says_so_before_it_loads(request, monkeypatch, model, options):
    folder = request.getfixturevalue(model)
    monkeypatch.setattr("utilities.engine.capacity.available_memory", lambda: 10_000)
    for loader in ("decoder.assemble_decoder", "transformers_model.TransformersModel"):
        monkeypatch.setattr(f"utilities.loading.{loader}", None)
    with pytest.raises(LoadError, match="The weights do not fit"):
        load(folder, **options)
