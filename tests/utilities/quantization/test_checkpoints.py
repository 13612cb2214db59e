"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints, against the weights that their own libraries read from them."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from handlers.services import fallback
from handlers.services.families import service_for
from tests.support.adapters import in_peft, write_adapter
from tests.support.checkpoints import LLAMA_DESCENDANTS, write_llama, write_model, write_mpt
from tests.support.driving import divergence, divergence_from, in_transformers, load, random_prompt, trace
from tests.support.portions import check_portions, load_on_another_device, share_converted
from tests.support.quantizers import with_awq, with_compressed_tensors, with_gptq
from tests.support.ranks import LIMITS, on_threads
from tests.support.saving import edit_json
from utilities.checkpoint.quantized import open_tensors
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError, UnsupportedError
from utilities.loading.backend_selection import select_converter
from utilities.model.weights import StoredWeights
from utilities.quantization.converter import IN_TORCH
from utilities.quantization.formats import FP8, INT8, MXFP8, NVFP4, QuantizedTensor, to_dense
from utilities.settings import Settings

PROMPTS = [random_prompt(length, seed=length) for length in (35, 2)]
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
ROUNDED_INPUTS = 2e-2  # the divergence that is left in these random models when the C++ kernels round inputs to int8


def compressed(preset, layout="pack-quantized", **changes):
    return partial(with_compressed_tensors, preset=preset, layout=layout, **changes)


EXACT = {
    "AWQ": with_awq,
    "GPTQ": partial(with_gptq, group_size=64),
    "GPTQ with desc_act": partial(with_gptq, desc_act=True),
    "GPTQ with a short last group": partial(with_gptq, group_size=128, desc_act=True, sym=True),
    "GPTQ with no groups": partial(with_gptq, group_size=-1),
    "GPTQ in 2 bits": partial(with_gptq, bits=2),
    "GPTQ in 3 bits": partial(with_gptq, bits=3),
    "GPTQ in 8 bits": partial(with_gptq, bits=8, sym=True),
    "W4A16": compressed("W4A16", group_size=64),
    "W4A16 with zeros": compressed("W4A16_ASYM", group_size=16),
    "W8A16": compressed("W8A16", strategy="channel", group_size=None),
    "W8A8": compressed("W8A8", "int-quantized"),
    "MXFP4": compressed("MXFP4", "mxfp4-pack-quantized"),
}
in_nvfp4 = compressed("NVFP4", "nvfp4-pack-quantized")
ROUNDED_AGAIN = {
    "GPTQ in 8 bits with zeros": partial(with_gptq, bits=8),
    "FP8": compressed("FP8", "float-quantized"),
    "FP8 by channel": compressed("FP8_DYNAMIC", "float-quantized"),
    "FP8 by block": compressed("FP8_BLOCK", "float-quantized", block_structure=[32, 64]),
    "MXFP8": compressed("MXFP8", "mxfp8-quantized"),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def choose_decoder(folder, with_weights=True, **options):
    properties = {"model_id": str(folder), "device_id": -1, **options}
    checkpoint = Checkpoint(folder, with_weights=with_weights)
    return fallback.choose_decoder(service_for(properties), checkpoint, Settings.from_properties(properties))


def edit_quantization(folder, **changes):
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=stated | changes)


def edit_tensors(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


@pytest.mark.parametrize("method", EXACT | ROUNDED_AGAIN)
def test_the_weights_are_those_that_the_methods_own_library_reads(llama, tmp_path, caplog, method):
    folder, plain = (EXACT | ROUNDED_AGAIN)[method](llama, tmp_path)
    spec = choose_decoder(folder)
    weights = StoredWeights(Checkpoint(folder), spec)
    for name, expected in load_file(plain / "model.safetensors").items():
        weight = weights.read(name)
        torch.testing.assert_close(to_dense(weight, torch.float32), expected, atol=1e-7, rtol=1e-6)
        if method in EXACT and "_proj" in name:
            assert isinstance(weight, QuantizedTensor)
            assert weight.format == spec.format_of(name)
    assert caplog.text.count("are rounded to int8") == (method in ROUNDED_AGAIN)
    assert choose_decoder(folder, with_weights=False).quantization == spec.quantization
    check_portions(Checkpoint(folder), spec, select_converter(Settings(device_id=-1)))


@pytest.mark.parametrize(
    ("method", "share"), [("AWQ", 0.5), ("GPTQ in 3 bits", 0.5), ("MXFP4", 0.5), ("GPTQ with desc_act", 0.7)]
)
def test_a_rank_repacks_its_own_portion_on_its_own_device(llama, tmp_path, method, share):
    """With desc_act, a matrix that is split by its inputs has some of each rank's in every block."""
    folder, _ = EXACT[method](llama, tmp_path)
    assert share_converted(Checkpoint(folder), choose_decoder(folder), ranks=2) <= share
    load_on_another_device(Checkpoint(folder), choose_decoder(folder), ranks=3)


@pytest.mark.parametrize("method", [method for method in ROUNDED_AGAIN if "FP8" in method])
def test_fp8_stays_as_it_is_for_a_gpu(llama, tmp_path, caplog, method):
    """Only its scales are rounded, to the 11 bits of fp16."""
    folder, plain = ROUNDED_AGAIN[method](llama, tmp_path)
    spec = choose_decoder(folder, attention_backend="triton")
    weights, expected = StoredWeights(Checkpoint(folder), spec), load_file(plain / "model.safetensors")
    for name in spec.quantization.stored:
        assert weights.read(name).format == spec.format_of(name) in (FP8, MXFP8)
        torch.testing.assert_close(weights.read(name).dequantize(), expected[name], atol=0, rtol=2**-11)
    assert choose_decoder(folder, with_weights=False, attention_backend="triton").quantization == spec.quantization
    check_portions(Checkpoint(folder), spec, IN_TORCH)
    load_on_another_device(Checkpoint(folder), spec, ranks=3)
    assert "rounded to int8" not in caplog.text

    name = f"{UP}.weight"
    edit_tensors(folder, lambda stored: stored | {name: torch.full_like(stored[name], torch.nan)})
    with pytest.raises(LoadError, match=f"{name} is damaged"):
        StoredWeights(Checkpoint(folder), spec).read(name)
    edit_tensors(folder, lambda stored: stored | {name: stored[name].float().to(torch.float8_e5m2)})
    assert choose_decoder(folder, attention_backend="triton").format_of(name) == INT8


@pytest.mark.parametrize("method", ["AWQ", "GPTQ with desc_act", "W8A8", "FP8 by block"])
def test_the_logits_with_an_adapter_and_without(llama, tmp_path, any_backend, method):
    folder, plain = (EXACT | ROUNDED_AGAIN)[method](llama, tmp_path)
    adapter = write_adapter(tmp_path / "adapter", plain)
    service = load(folder, dtype="fp32", adapters={"a": adapter}, max_model_len=64, **any_backend)
    is_exact = method in EXACT and any_backend["attention_backend"] != "cpu"
    keeps_fp8 = "FP8" in method and any_backend["attention_backend"] == "triton"
    limit = 1e-6 if is_exact else 1e-4 if keeps_fp8 else ROUNDED_INPUTS
    oracles = [in_transformers(plain), in_peft(adapter, plain)]
    for oracle, (tokens, logits) in zip(oracles, trace(service, PROMPTS, 3, [None, "a"]), strict=True):
        assert divergence(oracle(tokens[:-1])[-3:], logits) < limit


@pytest.mark.parametrize("method", ["AWQ", "GPTQ with desc_act", "W8A8"])
def test_three_ranks_cut_through_the_groups(llama, tmp_path, monkeypatch, backend, method):
    folder, plain = EXACT[method](llama, tmp_path)
    with on_threads(monkeypatch, folder, 3, attention_backend=backend) as service:
        limit = ROUNDED_INPUTS if backend == "cpu" else 1e-8
        assert divergence_from(in_transformers(plain), service, PROMPTS, 3) < limit


def test_nvfp4_stays_in_four_bits_and_needs_its_global_scale(llama, tmp_path):
    folder, plain = in_nvfp4(llama, tmp_path)
    spec = choose_decoder(folder)
    assert set(spec.quantization.formats.values()) == {NVFP4}
    assert choose_decoder(folder, with_weights=False).quantization == spec.quantization
    weights, expected = StoredWeights(Checkpoint(folder), spec), load_file(plain / "model.safetensors")
    for name in spec.quantization.stored:  # the library returns bf16
        torch.testing.assert_close(weights.read(name).dequantize(), expected[name], atol=0, rtol=2**-7)

    edit_tensors(folder, lambda stored: {name: stored[name] for name in stored if name != f"{UP}.weight_global_scale"})
    with pytest.raises(LoadError, match=f"neither {UP}.weight_global_scale"):
        load(folder)


def test_experts_that_each_have_their_own_order(cpp, tmp_path):
    source = write_model(tmp_path / "source", LLAMA_DESCENDANTS["mixtral"] | SIZES | {"num_experts_per_tok": 5})
    folder, plain = with_gptq(source, tmp_path, desc_act=True)
    service = load(folder, dtype="fp32")
    assert divergence_from(in_transformers(plain), service, PROMPTS) < ROUNDED_INPUTS
    together = trace(service, PROMPTS, 4)
    assert torch.equal(trace(service, PROMPTS[:1], 4)[0][1], together[0][1])


def test_awq_divides_mpts_activations(tmp_path, monkeypatch, backend):
    folder, plain = with_awq(write_mpt(tmp_path / "source"), tmp_path)
    divisors = {f"transformer.blocks.{layer}.ffn.act.scales": torch.rand(256) + 0.5 for layer in range(2)}
    edit_tensors(folder, lambda tensors: tensors | divisors)
    downs = {name.replace("act.scales", "down_proj.weight"): each for name, each in divisors.items()}
    edit_tensors(plain, lambda tensors: tensors | {name: tensors[name] / each for name, each in downs.items()})
    limit, oracle = ROUNDED_INPUTS if backend == "cpu" else 1e-8, in_transformers(plain)
    assert divergence_from(oracle, load(folder, attention_backend=backend, **LIMITS), PROMPTS) < limit
    with on_threads(monkeypatch, folder, 2, attention_backend=backend) as service:
        assert divergence_from(oracle, service, PROMPTS) < limit


def test_other_spellings_of_the_same_weights(llama, tmp_path):
    def logits(folder):
        return trace(load(folder, attention_backend="torch"), PROMPTS[:1], 1)[0][1]

    gptq, _ = with_gptq(llama, tmp_path / "gptq", sym=True)
    expected = logits(gptq)
    stated = json.loads((gptq / "config.json").read_text())["quantization_config"]
    (gptq / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_json(gptq / "config.json", quantization_config=None)
    assert torch.equal(logits(gptq), expected)

    second_version = {"checkpoint_format": "gptq_v2", "bits": 8, "dynamic": {r"+:.*_proj": {"bits": 4}}}
    edit_json(gptq / "config.json", quantization_config=stated | second_version)
    edit_tensors(gptq, lambda stored: stored | {name: stored[name] + 0x11111111 for name in stored if "qzeros" in name})
    assert torch.equal(logits(gptq), expected)

    fp8, _ = ROUNDED_AGAIN["FP8 by block"](llama, tmp_path / "fp8")
    expected = logits(fp8)
    edit_json(fp8 / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 64]})
    edit_tensors(fp8, lambda stored: {name.replace("_scale", "_scale_inv"): each for name, each in stored.items()})
    assert torch.equal(logits(fp8), expected)


def test_a_config_under_its_older_name_counts_and_a_stray_one_does_not(llama, tmp_path):
    folder, plain = EXACT["W8A8"](llama, tmp_path)
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=None, compression_config=stated)
    assert choose_decoder(folder).quantization.name == "compressed-tensors"
    (plain / "quant_config.json").write_text('{"from": "another tool"}')
    assert choose_decoder(plain).quantization is None


def test_a_gptq_zero_of_0_is_stored_as_all_ones(llama, tmp_path):
    """AutoGPTQ's kernels wrap it back, though the one in torch that the other tests use does not."""
    folder, _ = with_gptq(llama, tmp_path)
    edit_tensors(folder, lambda stored: stored | {name: stored[name] | -1 for name in stored if "qzeros" in name})
    weight = StoredWeights(Checkpoint(folder), choose_decoder(folder)).read("model.layers.0.mlp.up_proj.weight")
    assert not weight.zeros.any()


def test_the_option_rounds_only_what_is_still_in_floating_point(llama, tmp_path):
    folder, _ = with_awq(llama, tmp_path)
    spec = load(folder, quantize="int8").spec
    assert spec.format_of("lm_head.weight").bits == 8
    assert spec.format_of("model.layers.0.mlp.up_proj.weight").bits == 4


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        ("AWQ", {"version": "GEMV"}, "version to 'gemv'"),
        ("AWQ", {"quant_method": "hqq"}, "quant_method to 'hqq'"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "checkpoint_format to 'marlin'"),
        ("W4A16", {"format": "mxfp6-pack-quantized"}, "format to 'mxfp6-pack-quantized'"),
        ("W4A16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("W4A16", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_what_the_kernels_lack_goes_to_transformers_by_name(llama, tmp_path, method, changes, named):
    folder, _ = EXACT[method](llama, tmp_path)
    edit_quantization(folder, **changes)
    reason = choose_decoder(folder)
    assert isinstance(reason, UnsupportedError)
    assert named in str(reason)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("part", "damage", "message"),
    [
        ("scales", lambda scales: scales / 0, f"{UP}.weight is damaged"),
        (
            "scales",
            lambda scales: scales[1:],
            rf"{UP}.scales has shape \[1, 192\], but config.json calls for \[2, 192\]",
        ),
        ("qweight", lambda words: words.float(), f"{UP}.qweight is torch.float32"),
        ("g_idx", lambda groups: groups + 1, "its groups should be 0 to 1"),
        ("qzeros", None, f"has no tensor {UP}.qzeros"),
        ("bias", lambda zeros: zeros + 1, f"does not account for 1 tensors, such as {UP}.bias"),
    ],
)
def test_a_damaged_tensor_is_named(llama, tmp_path, part, damage, message):
    folder, _ = EXACT["GPTQ"](llama, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    stored = tensors.pop(f"{UP}.{part}")
    save_file(tensors | ({f"{UP}.{part}": damage(stored)} if damage else {}), folder / "model.safetensors")
    with pytest.raises(LoadError, match=message):
        load(folder)


def test_awq_outputs_that_end_within_a_word_are_refused(llama, tmp_path):
    """The word's other nibbles would become outputs that have no scales."""
    folder, _ = with_awq(llama, tmp_path)
    edit_tensors(folder, lambda stored: stored | {f"{UP}.scales": stored[f"{UP}.scales"][:, :190].contiguous()})
    with pytest.raises(LoadError, match=rf"{UP} has 190 outputs.*multiple of 8"):
        open_tensors(Checkpoint(folder)).read(f"{UP}.weight", (190, 128))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"bits": 8}, "qweight has shape"), ({"bits": "four"}, "quantization_config.bits: should be a valid integer")],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(llama, tmp_path, changes, message):
    folder, _ = EXACT["GPTQ"](llama, tmp_path)
    edit_quantization(folder, **changes)
    with pytest.raises(LoadError, match=message):
        load(folder)
