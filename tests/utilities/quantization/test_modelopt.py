"""Checkpoints that NVIDIA's ModelOpt exported, against the weights that it reads back from them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from handlers.services.fallback import choose_decoder
from handlers.services.families import service_for
from tests.modelopt_files.record import CONFIG, HERE, RECIPES
from tests.support import tokenizers
from tests.support.driving import divergence_from, in_transformers, load, random_prompt
from tests.support.ranks import on_threads
from tests.support.saving import edit_json
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.model.weights import StoredWeights
from utilities.quantization.formats import INT8, MXFP4, NVFP4, to_dense
from utilities.settings import Settings

PROMPTS = [random_prompt(length, seed=length) for length in (35, 2)]


def copy_of(name, folder):
    shutil.copytree(HERE / name, folder, dirs_exist_ok=True)
    tokenizers.save(tokenizers.byte_level, folder)
    return folder


def spec_of(folder, with_weights=True):
    properties = {"model_id": str(folder)}
    checkpoint = Checkpoint(folder, with_weights=with_weights)
    return choose_decoder(service_for(properties), checkpoint, Settings.from_properties(properties))


def stated_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dequantized")
    stored = load_file(HERE / "nvfp4/model.safetensors")
    tensors = {name: stored[name] for name in stored if "_scale" not in name} | load_file(HERE / "nvfp4.safetensors")
    save_file({name: tensor.float() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return in_transformers(folder)


@pytest.mark.parametrize(("name", "formats"), [("nvfp4", {NVFP4}), ("mixed", {NVFP4, MXFP4, INT8})])
def test_the_weights_are_those_that_modelopt_reads(name, formats):
    spec, expected = spec_of(HERE / name), load_file(HERE / f"{name}.safetensors")
    assert spec.quantization.stored == expected.keys()
    assert set(spec.quantization.formats.values()) == formats
    assert spec_of(HERE / name, with_weights=False).quantization == spec.quantization
    weights = StoredWeights(Checkpoint(HERE / name), spec)
    for matrix in expected:  # both are rounded to fp16, or have scales that are
        weight = to_dense(weights.read(matrix), torch.float32)
        torch.testing.assert_close(weight, expected[matrix].float(), atol=1e-7, rtol=2**-10)


def test_the_logits(tmp_path, oracle, any_backend):
    service = load(copy_of("nvfp4", tmp_path), dtype="fp32", max_model_len=64, **any_backend)
    limit = 2e-2 if any_backend["attention_backend"] == "cpu" else 1e-5  # the C++ kernels round their inputs to int8
    assert divergence_from(oracle, service, PROMPTS, 2) < limit


def test_three_ranks_cut_through_the_groups(tmp_path, monkeypatch, oracle, backend):
    with on_threads(monkeypatch, copy_of("nvfp4", tmp_path), 3, attention_backend=backend) as service:
        assert divergence_from(oracle, service, PROMPTS, 2) < (2e-2 if backend == "cpu" else 1e-5)


def test_small_weights_keep_their_bits_and_scales_beyond_fp16_are_refused(tmp_path, oracle):
    """The global scales of these values are far below fp16's range, and only their products are held."""

    def shift_values(factor):
        tensors, module = load_file(HERE / "nvfp4/model.safetensors"), "model.layers.1.self_attn"
        tensors[f"{module}.v_proj.weight_scale_2"] /= factor
        tensors[f"{module}.o_proj.weight_scale_2"] *= factor
        save_file(tensors, copy_of("nvfp4", tmp_path) / "model.safetensors")
        return load(tmp_path, dtype="fp32", attention_backend="torch")

    assert divergence_from(oracle, shift_values(2**10), PROMPTS, 2) < 1e-5
    with pytest.raises(LoadError, match=r"o_proj\.weight is damaged, or has scales that are too large for fp16"):
        shift_values(2**26)


@pytest.mark.parametrize("name", RECIPES)
def test_either_file_describes_it(tmp_path, name):
    folder = copy_of(name, tmp_path)
    expected, stated = spec_of(folder).quantization, stated_in(folder)
    for config in (None, {"quant_method": "modelopt_fp4"}):
        edit_json(folder / "config.json", quantization_config=config)
        assert spec_of(folder, with_weights=False).quantization == expected
    (folder / "hf_quant_config.json").unlink()
    edit_json(folder / "config.json", quantization_config=stated | {"quant_method": None})
    assert spec_of(folder, with_weights=False).quantization == expected


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"group_size": 64}, "group_size is 64"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W8A16"}}}, "W8A16"),
    ],
)
def test_what_we_lack_is_refused_by_name(tmp_path, changes, named):
    folder = copy_of("nvfp4", tmp_path)
    edit_json(folder / "config.json", quantization_config=stated_in(folder) | changes)
    with pytest.raises(LoadError, match=named):
        load(folder)
