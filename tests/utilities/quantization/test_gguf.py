"""GGUF files from llama.cpp's converter and quantizer, against transformers and the gguf library."""

import json
import os
import re
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from tests.gguf_files.record import CONFIGS, HERE, PROMPT, SPECIAL_TOKENS, write_wide_hybrid
from tests.support import tokenizers
from tests.support.adapters import in_peft, write_adapter
from tests.support.driving import (
    ask,
    divergence,
    divergence_from,
    generate,
    in_transformers,
    load,
    random_prompt,
    trace,
)
from tests.support.mtp import record_guesses
from tests.support.portions import check_portions, load_on_another_device, share_converted
from tests.support.ranks import on_threads
from tests.support.tools import djl_llm
from tests.support.weight_formats import random_blocks
from utilities.checkpoint.files import GGUF_INDEX, locate_gguf
from utilities.checkpoint.gguf.tensors import undo_changes
from utilities.checkpoint.gguf.tokenizer import TokenType, build_tokenizer
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.loading.backend_selection import select_converter
from utilities.loading.model_source import checkpoint_folder
from utilities.quantization.formats import NVFP4, QuantizedTensor, to_dense
from utilities.quantization.ggml import BLOCK_TYPES, read_blocks
from utilities.settings import Settings

LOGITS = load_file(HERE / "logits.safetensors")
DRAFT_LOGITS = load_file(HERE / "draft_logits.safetensors")
PROMPTS = [random_prompt(length, seed=length) for length in (35, 2)]
TEXTS = ["My garden is green.", "  two  spaces\n\n\tand 12345 tabs ", "Don't! 🦊 café, naïve 東京", "x  1\r\n 22 I'LL"]


@pytest.fixture(autouse=True)
def own_cache(cpp, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("utilities.loading.model_source.cache_directory", lambda: folder)


@pytest.fixture(scope="module")
def dequantized(tmp_path_factory):
    """The Q4_K_M model as transformers reads it, with the gguf library."""
    model = AutoModelForCausalLM.from_pretrained(HERE, gguf_file="q4_k_m.gguf", dtype=torch.float32)
    plain = AutoModelForCausalLM.from_config(model.config)
    plain.load_state_dict(model.state_dict())
    plain.save_pretrained(folder := tmp_path_factory.mktemp("dequantized"))
    return folder


def rewritten(source, file, metadata=None, change_tensor=lambda tensor: (tensor.data, tensor.tensor_type), added=None):
    """Copy a GGUF file with some keys changed, or removed by None.

    A tensor is changed to its data, its type and perhaps a new name, or to None to leave it out.
    """
    reader = gguf.GGUFReader(source)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= metadata or {}
    writer = gguf.GGUFWriter(file, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if changed := change_tensor(tensor):
            data, stored_type, name, *_ = (*changed, tensor.name)
            writer.add_tensor(name, data, raw_dtype=stored_type)
    for name, data in (added or {}).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def recorded(family):
    """Return a family's file. Qwen3.5 needs no class of transformers' own."""
    model_type = CONFIGS.get(family, {"model_type": family})["model_type"]
    if model_type not in CONFIG_MAPPING and not family.startswith("qwen"):
        pytest.skip(f"This transformers has no {family}")
    return HERE / f"{family}.gguf"


def widened(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32


def last_logits(model, **options):
    return trace(load(model, **{"dtype": "fp32", **options}), [PROMPT], 1)[0][1]


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_bytes_give_the_weights_that_the_gguf_library_reads(name):
    data = np.random.default_rng(0).integers(256, size=(50, 3 * sum(BLOCK_TYPES[name].field_bytes)), dtype=np.uint8)
    if name == "MXFP4":  # every exponent that fp16 holds
        data[:, ::17] = data[:, ::17] % 40 + 104
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[name]))
    finite = expected.isfinite()
    assert finite.float().mean() > 0.8
    assert torch.equal(read_blocks(torch.from_numpy(data), BLOCK_TYPES[name]).dequantize()[finite], expected[finite])


@pytest.mark.parametrize("family", LOGITS)
def test_each_architecture_gives_the_logits_of_the_checkpoint_that_it_was_converted_from(family):
    options = {"attention_backend": "torch"} if family == "gpt_oss" else {}  # C++ rounds what MXFP4 multiplies
    assert divergence(LOGITS[family][None], last_logits(recorded(family), **options)) < 1e-8


@pytest.mark.parametrize("family", DRAFT_LOGITS)
def test_a_head_for_multi_token_prediction_guesses_as_in_transformers(monkeypatch, family):
    service = load(recorded(family), dtype="fp32", max_model_len=64)
    guesses = record_guesses(service, monkeypatch)
    ((tokens, _),) = trace(service, [PROMPT], 3)
    (_, logits), *_ = guesses[tuple(tokens[: len(PROMPT) + 1])]
    assert divergence(DRAFT_LOGITS[family][None], logits) < 1e-7


@pytest.mark.parametrize("family", ["gemma4_26b", "glm4_moe", "gpt_oss"])
def test_markers_are_special_tokens_of_which_only_the_first_two_end_a_reply(family):
    vocabulary = load(recorded(family), attention_backend="torch").vocabulary
    markers = {text: token_id for token_id, text in vocabulary.special_texts.items()}
    assert [markers[text] in vocabulary.end_ids for text in SPECIAL_TOKENS[family]] == [True, True, False, False]


def test_a_quantized_hybrid_keeps_every_weight_as_its_heads_are_reordered(tmp_path, monkeypatch, caplog, any_backend):
    file, backend = HERE / "hybrid_q4_k_m.gguf", any_backend["attention_backend"]
    expected = last_logits(rewritten(file, tmp_path / "wide.gguf", change_tensor=widened), speculative_tokens=0)
    service = load(file, dtype="fp32", max_model_len=64, speculative_tokens=0, **any_backend)
    formats = {name.split(".")[-2]: each for name, each in service.spec.quantization.formats.items()}
    assert formats["out_proj"] == replace(BLOCK_TYPES["Q4_K"].format, block_size=128)
    assert formats["in_proj_qkv"] != formats["in_proj_z"]
    assert "rounded to int8" not in caplog.text
    limit = 5e-2 if backend == "cpu" else 1e-8  # the C++ kernels round their inputs to int8
    assert divergence(expected, trace(service, [PROMPT], 1)[0][1]) < limit
    if backend == "torch":
        with on_threads(monkeypatch, file, 2, speculative_tokens=0, **any_backend) as split:
            assert divergence(expected, trace(split, [PROMPT], 1)[0][1]) < limit


@pytest.mark.skipif("qwen3_5_moe_text" not in CONFIG_MAPPING, reason="This transformers has no Qwen3.5")
def test_an_adapter_changes_a_quantized_hybrid_as_it_does_the_same_weights_unquantized(tmp_path):
    file, adapter = HERE / "hybrid_q4_k_m.gguf", write_adapter(tmp_path / "a", write_wide_hybrid(tmp_path / "base"))
    files = file, rewritten(file, tmp_path / "wide.gguf", change_tensor=widened)
    services = (load(each, dtype="fp32", attention_backend="torch", adapters={"a": adapter}) for each in files)
    (adapted, plain), (expected, _) = (trace(service, [PROMPT] * 2, 1, ["a", None]) for service in services)
    assert divergence(expected[1], adapted[1]) < 1e-8 < divergence(plain[1], adapted[1])


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("run", [128, 8])
def test_inputs_of_any_type_are_reordered_exactly(name, run):
    weight, order = random_blocks(BLOCK_TYPES[name], 3, 512), torch.arange(512).view(2, -1, run).transpose(0, 1)
    entry = {"type": name, "columns": [[start, start + run] for start in order[..., 0].flatten().tolist()]}
    reordered = undo_changes(weight, entry)
    assert isinstance(reordered, QuantizedTensor) == (run == 128)
    assert torch.equal(to_dense(reordered, torch.float32), weight.dequantize()[:, order.flatten()])


def test_the_first_files_of_qwen3_next_have_the_input_projection_as_transformers_does(tmp_path):
    def fuse(tensor):
        if tensor.name == "blk.0.attn_qkv.weight":
            parts = [*np.split(tensor.data, [12, 24]), tensors["blk.0.attn_gate.weight"].data]
            by_key_head = np.concatenate([part.reshape(2, -1, 16) for part in parts], axis=1)
            return by_key_head.reshape(-1, 16), tensor.tensor_type, "blk.0.ssm_in.weight"
        return None if tensor.name == "blk.0.attn_gate.weight" else (tensor.data, tensor.tensor_type)

    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(HERE / "qwen3_next.gguf").tensors}
    older = {"qwen3next.attention.recurrent_layers": None, "qwen3next.full_attention_interval": 2}
    file = rewritten(HERE / "qwen3_next.gguf", tmp_path / "first.gguf", older, fuse)
    assert divergence(LOGITS["qwen3_next"][None], last_logits(file)) < 1e-8


def test_the_parts_of_granite_4s_mlp_may_differ_in_type(tmp_path, caplog):
    def convert(tensor):
        if "ffn_gate" not in tensor.name:
            return tensor.data, tensor.tensor_type
        return gguf.quantize(tensor.data, gguf.GGMLQuantizationType.Q8_0), gguf.GGMLQuantizationType.Q8_0

    file = rewritten(HERE / "granite_hybrid_dense.gguf", tmp_path / "mixed.gguf", change_tensor=convert)
    assert divergence(LOGITS["granite_hybrid_dense"][None], last_logits(file, attention_backend="torch")) < 1e-3
    assert "input_linear.weight, so those are rounded to int8" in caplog.text


def test_a_package_with_the_first_version_of_the_index_still_opens(tmp_path):
    folder = shutil.copytree(checkpoint_folder(Settings(model_id=str(HERE / "mixtral.gguf"))), tmp_path / "old")
    index = json.loads(re.sub(r"model\.layers(?=\.\d\.ffn_)", "blk", (folder / GGUF_INDEX).read_text()))
    assert "blk.0.ffn_up_exps.weight" in index["tensors"]
    del index["stacks"]
    (folder / GGUF_INDEX).write_text(json.dumps(index | {"format_version": 1}))
    assert divergence(LOGITS["mixtral"][None], last_logits(folder)) < 1e-8


def test_tokens_that_a_file_suppresses_are_reported(tmp_path, caplog):
    load(rewritten(HERE / "qwen3.gguf", tmp_path / "other.gguf", {"tokenizer.ggml.suppress_tokens": [5, 6]}))
    assert "suppress_tokens has no effect" in caplog.text


def test_k_quants_with_an_adapter_and_without(dequantized, tmp_path, any_backend):
    adapter = write_adapter(tmp_path / "adapter", dequantized)
    service = load(HERE / "q4_k_m.gguf", dtype="fp32", adapters={"a": adapter}, max_model_len=64, **any_backend)
    assert set(service.spec.quantization.formats.values()) == {BLOCK_TYPES[name].format for name in ("Q4_K", "Q6_K")}
    limit = 2e-2 if any_backend["attention_backend"] == "cpu" else 1e-6  # the C++ kernels round their inputs to int8
    oracles = [in_transformers(dequantized), in_peft(adapter, dequantized)]
    for oracle, (tokens, logits) in zip(oracles, trace(service, PROMPTS, 3, [None, "a"]), strict=True):
        assert divergence(oracle(tokens[:-1])[-3:], logits) < limit


@pytest.mark.parametrize(("file", "ranks"), [("q4_k_m.gguf", 3), ("hybrid_q4_k_m.gguf", 2)])
def test_a_rank_decodes_its_own_portion(file, ranks):
    if file.startswith("hybrid") and "qwen3_5_moe_text" not in CONFIG_MAPPING:
        pytest.skip("This transformers has no Qwen3.5")
    spec = load(HERE / file, max_model_len=64).spec
    checkpoint = Checkpoint(checkpoint_folder(Settings(model_id=str(HERE / file))))
    check_portions(checkpoint, spec, select_converter(Settings(device_id=-1)), ranks)
    if file.startswith("q4"):  # its inputs are a single block, which every rank needs
        assert share_converted(checkpoint, spec, ranks=2) < 0.7
    load_on_another_device(checkpoint, spec, ranks)


def test_k_quants_over_three_ranks(dequantized, monkeypatch, backend):
    with on_threads(monkeypatch, HERE / "q4_k_m.gguf", 3, attention_backend=backend) as service:
        assert divergence_from(in_transformers(dequantized), service, PROMPTS, 3) < (1e-2 if backend == "cpu" else 1e-8)


@pytest.mark.parametrize(("name", "is_rounded_again"), [("BF16", False), ("MXFP4", False), ("TQ2_0", True)])
def test_other_types_in_a_whole_file(tmp_path, caplog, name, is_rounded_again):
    stored_type = gguf.GGMLQuantizationType[name]

    def convert(tensor):
        if len(tensor.shape) == 1:
            return tensor.data, tensor.tensor_type
        return gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), stored_type), stored_type

    file = rewritten(HERE / "q4_k_m.gguf", tmp_path / "other.gguf", change_tensor=convert)
    expected = last_logits(rewritten(file, tmp_path / "wide.gguf", change_tensor=widened))
    assert divergence(expected, last_logits(file, attention_backend="torch")) < (1e-3 if is_rounded_again else 1e-8)
    assert ("are rounded to int8" in caplog.text) == is_rounded_again


def test_nvfp4_is_multiplied_by_its_scales_and_stays_in_four_bits(tmp_path):
    """llama.cpp's converter stores one scale for each matrix beside it, and one for its inputs."""
    rng, nvfp4, scales = np.random.default_rng(0), gguf.GGMLQuantizationType.NVFP4, {}

    def convert(tensor):
        if len(tensor.shape) == 1 or not tensor.name.startswith("blk."):
            return tensor.data, tensor.tensor_type
        inputs, outputs = map(int, tensor.shape)
        blocks = rng.integers(256, size=(outputs, inputs // 64, 36), dtype=np.uint8)
        blocks[..., :4] = rng.integers(0x68, 0x7F, size=blocks[..., :4].shape)  # FP8, from 64 to 448
        for kind in ("scale", "input_scale"):
            scales[tensor.name.replace("weight", kind)] = rng.uniform(5e-5, 2e-4, 1).astype(np.float32)
        return blocks.reshape(outputs, -1), nvfp4

    def widen(tensor):
        scale = scales.get(tensor.name.replace("weight", "scale"), 1)
        wide = gguf.dequantize(tensor.data, tensor.tensor_type) * scale
        return None if tensor.name in scales else (wide, gguf.GGMLQuantizationType.F32)

    file = rewritten(HERE / "q4_k_m.gguf", tmp_path / "nvfp4.gguf", change_tensor=convert, added=scales)
    expected = last_logits(rewritten(file, tmp_path / "wide.gguf", change_tensor=widen))
    service = load(file, dtype="fp32", attention_backend="torch")
    assert service.spec.format_of("model.layers.0.mlp.up_proj.weight") == NVFP4
    assert divergence(expected, trace(service, [PROMPT], 1)[0][1]) < 1e-5


def test_each_expert_is_multiplied_by_its_own_scale(tmp_path):
    scales = 2 ** np.arange(5, dtype=np.float32)

    def divide(tensor):
        if tensor.name != "blk.0.ffn_up_exps.weight":
            return tensor.data, tensor.tensor_type
        return tensor.data / scales[:, None, None], gguf.GGMLQuantizationType.F32

    added = {"blk.0.ffn_up_exps.scale": scales}
    file = rewritten(HERE / "qwen3_moe.gguf", tmp_path / "scaled.gguf", change_tensor=divide, added=added)
    assert divergence(LOGITS["qwen3_moe"][None], last_logits(file)) < 1e-8


@pytest.mark.parametrize("name", ["blk.0.attn_sinks", "blk.0.attn_q.offset", "blk.7.attn_q.scale", "output_norm.bias"])
def test_a_tensor_that_we_have_no_use_for_is_refused(tmp_path, name):
    file = rewritten(HERE / "qwen3.gguf", tmp_path / "more.gguf", added={name: np.ones(2, np.float32)})
    with pytest.raises(LoadError, match=f"does not account for 1 tensors, such as .*{name.rpartition('.')[2]}"):
        load(file)


def test_yarns_attn_factor_changes_nothing_as_in_llama_cpp_and_transformers(tmp_path):
    file = rewritten(HERE / "qwen2.gguf", tmp_path / "yarn.gguf", {"qwen2.rope.scaling.yarn_attn_factor": 0.878})
    assert load(file).spec.ropes[0].scale == pytest.approx(1.139, abs=1e-3)
    assert divergence(LOGITS["qwen2"][None], last_logits(file)) < 1e-8


def test_a_file_that_is_replaced_by_one_of_the_same_size_and_time_is_read_again(tmp_path):
    file, facts, logits = tmp_path / "model.gguf", set(), []
    for base in (10000.0, 50.0):
        os.utime(rewritten(HERE / "qwen3.gguf", file, {"qwen3.rope.freq_base": base}), (0, 0))
        facts.add((file.stat().st_size, file.stat().st_mtime_ns))
        logits.append(last_logits(file))
    assert len(facts) == 1
    assert divergence(*logits) > 1e-4


def test_the_tokenizers_and_the_chat_template():
    service = load(HERE / "llama.gguf")
    processor = sentencepiece.SentencePieceProcessor(model_file=str(HERE / "tokenizer.model"))
    byte_level, (original, _) = load(HERE / "qwen3.gguf").vocabulary, tokenizers.byte_level()
    for text in TEXTS:
        assert list(service.vocabulary.encode(text)) == processor.encode(text, add_bos=True)
        assert service.vocabulary.backend.decode(processor.encode(text)) == text
        assert list(byte_level.encode(f"{text}<|im_end|>")) == original.encode(f"{text}<|im_end|>").ids
    reply = ask(service, {"messages": [{"role": "user", "content": "My garden"}], "max_tokens": 1})
    assert reply["model"] == "llama.gguf"
    assert reply["usage"]["prompt_tokens"] in {
        len(processor.encode("<user>My garden<assistant>")) + bos for bos in (0, 1)
    }


def test_text_is_composed_if_the_file_says_so(tmp_path):
    file = rewritten(HERE / "qwen3.gguf", tmp_path / "nfc.gguf", {"tokenizer.ggml.normalizer.nfc": True})
    plain, composing = load(HERE / "qwen3.gguf").vocabulary, load(file).vocabulary
    assert composing.encode("cafe\u0301") == plain.encode("caf\u00e9") != plain.encode("cafe\u0301")


@pytest.mark.parametrize(("model", "name"), [("smollm", "smollm"), ("gpt2", "gpt-2")])
def test_a_published_vocabulary_splits_text_as_its_own_tokenizer_does(request, model, name):
    folder = request.getfixturevalue(model)
    original = Tokenizer.from_file(str(folder / "tokenizer.json"))
    metadata = {
        "general.architecture": "llama",
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": name,
        "tokenizer.ggml.tokens": list(map(original.id_to_token, range(original.get_vocab_size()))),
        "tokenizer.ggml.token_type": [TokenType.NORMAL] * original.get_vocab_size(),
        "tokenizer.ggml.merges": gguf.SpecialVocab(folder, load_merges=True).merges,
    }
    rebuilt = build_tokenizer(metadata)
    assert [rebuilt.encode(text).ids for text in TEXTS] == [original.encode(text).ids for text in TEXTS]


def test_a_model_in_parts_by_its_folder_by_any_part_and_from_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--org--tiny-GGUF"
    folder = repository / "snapshots" / ("0" * 40) / "F16"
    folder.mkdir(parents=True)
    parts = [folder / part.name for part in sorted(HERE.glob("split-*.gguf"))]
    for part in parts:
        shutil.copy(HERE / part.name, part)
    for other in ("mmproj-F16.gguf", "mtp-tiny-F16.gguf", "tiny-imatrix.gguf"):
        (folder / other).write_bytes(b"")
    (folder / "config.json").write_text('{"model_type": "qwen3"}')
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for model in (folder, parts[1], f"org/tiny-GGUF/F16/{parts[0].name}"):
        assert divergence(LOGITS["qwen3"][None], last_logits(model)) < 1e-8

    with pytest.raises(LoadError, match=r"org/tiny-GGUF has no other\.gguf"):
        load("org/tiny-GGUF/other.gguf")
    shutil.copy(HERE / "llama.gguf", folder)
    with pytest.raises(LoadError, match=r"several GGUF models. Name one of them: llama\.gguf, split-00001"):
        load(folder)
    parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(LoadError, match=f"{parts[1].name} should be beside it"):
        load(parts[0])
    with pytest.raises(LoadError, match="parts, which should keep their own names"):
        load(tmp_path / "renamed.gguf")
    (repository / "dangling.gguf").symlink_to("nowhere")
    with pytest.raises(LoadError, match="is a link to a file that is missing"):
        load(repository)


def test_a_model_on_the_hub_by_its_type(tmp_path, monkeypatch):
    """The Hub's own client says which files our patterns ask for."""
    parts = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    plain = ["tiny.q4_k_m.gguf", "tiny-F16.gguf", "tiny-BF16.gguf", "mmproj-F16.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"]

    def download(repository, revision, **patterns):
        assert repository == "org/tiny-GGUF"
        for name in filter_repo_objects([*parts, *plain, "tiny-Q2_K_L.gguf"], **patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    def files_of(type_name):
        files = locate_gguf(Settings(model_id=f"org/tiny-GGUF:{type_name}"))
        return [str(file.relative_to(tmp_path)) for file in files]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert files_of("F16") == ["tiny-F16.gguf"] == [file.name for file in tmp_path.iterdir()]
    assert (files_of("Q4_K_M"), files_of("q8_0")) == (plain[:1], parts)
    with pytest.raises(LoadError, match=r"several models in Q2_K. Name one of them: a-Q2_K\.gguf, b-Q2_K\.gguf$"):
        files_of("Q2_K")
    with pytest.raises(LoadError, match="org/tiny-GGUF has no GGUF file whose name ends in Q6_K"):
        files_of("Q6_K")


@pytest.mark.parametrize("name", ["llama", "qwen2", "q4_k_m"])
def test_queries_keys_and_values_may_be_one_tensor(tmp_path, name):
    def alike(tensor):  # one tensor has one type
        if not re.search(r"attn_[qkv]\.weight", tensor.name) or name != "q4_k_m":
            return tensor.data, tensor.tensor_type
        return gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), q8_0), q8_0

    def fuse(tensor):
        if not re.search(r"attn_[qkv]\.", tensor.name):
            return tensor.data, tensor.tensor_type
        if "attn_q." in tensor.name:
            data = np.concatenate([tensors[tensor.name.replace("_q.", f"_{letter}.")].data for letter in "qkv"])
            return data, tensor.tensor_type, tensor.name.replace("_q.", "_qkv.")
        return None

    q8_0 = gguf.GGMLQuantizationType.Q8_0
    apart = rewritten(HERE / f"{name}.gguf", tmp_path / "apart.gguf", change_tensor=alike)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(apart).tensors}
    assert torch.equal(last_logits(rewritten(apart, tmp_path / "fused.gguf", change_tensor=fuse)), last_logits(apart))


def test_googles_own_file_of_gemma_3(tmp_path):
    """It describes an image encoder, does not say that no space comes first, and gives its tags the normal type."""
    fields = gguf.GGUFReader(HERE / "gemma3.gguf").fields
    tokens, scores, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "scores", "token_type"))
    tokens[-2:], scores[-2:], types[-2:] = ["<start_of_turn>", "<end_of_turn>"], [0.0, 0.0], [1, 1]
    metadata = {
        "gemma3.vision.block_count": 27,
        "gemma3.mm.tokens_per_image": 256,
        "tokenizer.ggml.add_space_prefix": None,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": scores,
        "tokenizer.ggml.token_type": [1 if kind == TokenType.USER_DEFINED else kind for kind in types],
    }
    vocabulary = load(rewritten(HERE / "gemma3.gguf", tmp_path / "qat.gguf", metadata)).vocabulary
    start, end = len(tokens) - 2, len(tokens) - 1
    text = load(HERE / "gemma3.gguf").vocabulary.encode("My garden", False)
    assert vocabulary.encode("<start_of_turn>My garden<end_of_turn>", False) == (start, *text, end)
    assert end in vocabulary.end_ids


def test_the_first_files_of_gemma_4_leave_out_its_bos_and_give_its_eos_the_normal_type(tmp_path):
    fields = gguf.GGUFReader(recorded("gemma4_26b")).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    eos = fields["tokenizer.ggml.eos_token_id"].contents()
    tokens[eos], types[eos] = "<eos>", int(TokenType.NORMAL)
    changes = {"tokens": tokens, "token_type": types, "eos_token_id": tokens.index("<turn|>"), "add_bos_token": False}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    vocabulary = load(rewritten(HERE / "gemma4_26b.gguf", tmp_path / "first.gguf", metadata)).vocabulary
    assert eos in vocabulary.end_ids
    assert vocabulary.special_texts[eos] == "<eos>"
    assert vocabulary.encode("My garden") == (vocabulary.bos_id, *vocabulary.encode("My garden", False))


def test_gemma_4s_tokenizer_has_merges_and_no_scores():
    fields = gguf.GGUFReader(HERE / "gemma3.gguf").fields
    metadata = {key: field.contents() for key, field in fields.items()}
    original = build_tokenizer(metadata)
    merges = [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]]
    changes = {"model": "gemma4", "merges": merges, "scores": None}
    rebuilt = build_tokenizer(metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()})
    assert [rebuilt.encode(text).ids for text in TEXTS] == [original.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen35", ["कित", " ", "1", "2", "3", "4", " it", "'S", "?!\n"]),
        ("glm4", ["it", "'S", " ", "123", "4", " camelCase", "?!\n"]),
        ("minimax-m2", ["it'S", " ", "123", "4", " camel", "Case", "?!\n/"]),
        ("mellum2", ["it", "'s", " ", "1", "2", "?!"]),
        ("command-r", ["it", "'s", " ", "1", "2", "?!"]),
        ("falcon", ["it", "'", "s", " ", "123", "4", "=?"]),
        ("deepseek-coder", ["it", "'", "s", " ", "1", "2", " ", "東京", "\n", "\n"]),
        ("deepseek-llm", ["Éé", " ", "12", " ", "東京", "。", "\n", "\n"]),
    ],
)
def test_how_text_is_split_into_words(name, words):
    keys = {"model": "gpt2", "pre": name, "tokens": [], "token_type": [], "merges": []}
    tokenizer = build_tokenizer(
        {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": keys[key] for key in keys}
    )
    text = "".join(words)
    assert [text[slice(*span)] for _, span in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words


def test_a_package_holds_the_file_and_needs_no_cache(tmp_path):
    file = shutil.copy(HERE / "q4_k_m.gguf", tmp_path)
    expected = generate(load(file), "My garden", max_new_tokens=4)
    djl_llm("package", file, tmp_path / "package")
    (tmp_path / "q4_k_m.gguf").unlink()
    assert generate(load(tmp_path / "package" / "checkpoint"), "My garden", max_new_tokens=4) == expected


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:100], lambda data: data[:-1000], lambda data: b"version https://git-lfs"],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    (tmp_path / "bad.gguf").write_bytes(damage((HERE / "q4_k_m.gguf").read_bytes()))
    with pytest.raises(LoadError, match=r"bad\.gguf is damaged, cut short, or not a GGUF file"):
        load(tmp_path / "bad.gguf")


def test_a_damaged_or_missing_tensor_is_named(tmp_path):
    def with_up_projection(change):
        def change_tensor(tensor):
            return change(tensor) if "ffn_up" in tensor.name else (tensor.data, tensor.tensor_type)

        return rewritten(HERE / "q4_k_m.gguf", tmp_path / "bad.gguf", change_tensor=change_tensor)

    with pytest.raises(LoadError, match=r"up_proj\.weight is damaged"):
        load(with_up_projection(lambda tensor: (np.full_like(tensor.data, 255), tensor.tensor_type)))
    with pytest.raises(LoadError, match=r"bad\.gguf has no tensor for model\.layers\.0\.mlp\.up_proj"):
        load(with_up_projection(lambda tensor: None))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "has the architecture 'mamba', and from GGUF we load only"),
        ({"general.architecture": "clip"}, r"is a projector for images or sound \(mmproj\)"),
        ({"qwen3.attention.key_length": [16, 8]}, "varies qwen3.attention.key_length by layer"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"qwen3.attention.clamp_kqv": 8.0}, "sets qwen3.attention.clamp_kqv, which we do not read"),
        ({"prism.hadamard.version": 1}, "sets prism.hadamard.version, which we do not read"),
        ({"qwen3.block_count": None}, "it has no 'block_count'"),
        ({"qwen3.block_count": 1}, "does not account for"),
        ({"qwen3.attention.head_count": "two"}, "has metadata that is not valid"),
        ({"tokenizer.ggml.pre": "viking"}, "has the pre-tokenizer 'viking'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "sets tokenizer.ggml.normalizer.lowercase"),
        ({"tokenizer.ggml.model": "t5"}, "has a tokenizer of the kind 't5'"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(tmp_path, metadata, message):
    with pytest.raises(LoadError, match=message):
        load(rewritten(HERE / "qwen3.gguf", tmp_path / "other.gguf", metadata))


def test_older_and_newer_spellings_of_the_metadata(tmp_path):
    def changed(family, metadata):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        prefix = family.replace("olmo3", "olmo2")
        return rewritten(HERE / f"{family}.gguf", file, {f"{prefix}.{key}": metadata[key] for key in metadata})

    scaled = last_logits(changed("qwen3", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}))
    assert divergence(LOGITS["qwen3"][None], scaled) > 1e-4
    for key in ("rope.scaling.factor", "rope.scale_linear"):
        assert torch.equal(last_logits(changed("qwen3", {key: 4.0})), scaled)

    granite_4 = {"ssm.state_size": 128, "attention.head_count_kv": [1, 1], "rope.scaling.finetuned": True}
    assert divergence(LOGITS["granite"][None], last_logits(changed("granite", granite_4))) < 1e-8
    with pytest.raises(LoadError, match="is a Granite without RoPE"):
        load(changed("granite", {"rope.scaling.finetuned": False}))

    assert load(changed("olmo3", {"rope.scaling.attn_factor": 1.25})).spec.ropes[-1].scale == 1.25

    unstated = dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "attention.sliding_window"])
    service = load(changed("gemma2", unstated))
    attention = service.spec.mixers[0].attention
    assert (attention.soft_cap, service.spec.logit_soft_cap, attention.window) == (50, 30, 4096)
    assert service.backend.dtype == torch.bfloat16


def test_gpt_oss_is_older_than_the_key_that_says_how_its_yarn_rounds(tmp_path):
    file = rewritten(HERE / "gpt_oss.gguf", tmp_path / "old.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert divergence(LOGITS["gpt_oss"][None], last_logits(file, attention_backend="torch")) < 1e-8


def test_routing_that_transformers_lacks_is_refused(tmp_path):
    with pytest.raises(LoadError, match=r"sets glm4moe\.expert_gating_func to 1, and we implement only 2"):
        load(rewritten(HERE / "glm4_moe.gguf", tmp_path / "other.gguf", {"glm4moe.expert_gating_func": 1}))


def test_an_end_of_turn_counts_even_if_it_is_not_marked_as_special(tmp_path):
    types = gguf.GGUFReader(HERE / "granite.gguf").fields["tokenizer.ggml.token_type"].contents()
    types[1] = int(TokenType.USER_DEFINED)
    vocabulary = load(
        rewritten(HERE / "granite.gguf", tmp_path / "old.gguf", {"tokenizer.ggml.token_type": types})
    ).vocabulary
    assert vocabulary.special_texts[1] == "<|im_end|>"
    assert vocabulary.end_ids == {0, 1}


def test_it_never_goes_to_transformers():
    with pytest.raises(LoadError, match=r"runs only on our decoder, but option\.device_map"):
        load(HERE / "llama.gguf", device_map="auto")
