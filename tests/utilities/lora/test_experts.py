"""Adapters that change a mixture's experts and its router, against peft."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.adapters import in_peft, write_adapter
from tests.support.checkpoints import LLAMA_DESCENDANTS, NEWER_FAMILIES, write_model
from tests.support.driving import divergence, in_transformers, load, random_prompt, trace
from tests.support.ranks import LIMITS
from tests.support.saving import edit_json
from utilities.checkpoint.config import IS_TRANSFORMERS_4
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.lora.merging import write_merged
from utilities.lora.peft import PeftAdapter

pytestmark = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="its experts are modules, and not tensors")

PROMPTS = [random_prompt(length, seed=length) for length in (23, 2, 9)]
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base"), LLAMA_DESCENDANTS["mixtral"])


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, base):
    only_down = {"target_modules": [], "target_parameters": ["layers.0.mlp.experts.down_proj"], "r": 35}
    return {
        "all": write_adapter(tmp_path_factory.mktemp("all"), base),
        "down": write_adapter(tmp_path_factory.mktemp("down"), base, seed=1, **only_down),
    }


def assert_matches_peft(base, adapters, names, **options):
    traces = trace(load(base, adapters=adapters, **LIMITS | options), PROMPTS, 2, names)
    plain = in_transformers(base)
    for name, (tokens, logits) in zip(names, traces, strict=True):
        oracle = in_peft(adapters[name], base) if name else plain
        assert divergence(oracle(tokens[:-1])[-2:], logits) < 1e-8
        assert not name or divergence(plain(tokens[:-1])[-2:], logits) > 1e-5


def test_rows_with_different_adapters_share_the_experts(base, adapters, any_backend):
    assert set(PeftAdapter(adapters["all"]).expert_deltas) >= {f"model.layers.1.mlp.{name}" for name in BOTH}
    assert_matches_peft(base, adapters, ["all", None, "down"], **any_backend)


def test_a_row_keeps_its_bits_beside_other_adapters_on_rounded_experts(cpp, base, adapters):
    service = load(base, adapters=adapters, quantize="int4", enable_prefix_caching=False)
    ((_, alone),) = trace(service, PROMPTS[:1], 2, ["all"])
    assert torch.equal(alone, trace(service, PROMPTS[::-1], 2, ["down", "all", "all"])[-1][1])


def test_experts_that_are_stored_together_transposed_and_interleaved(tmp_path):
    """As in the published gpt-oss, `down_proj` is square. Many of its adapters state no version of peft."""
    base = write_model(tmp_path / "base", NEWER_FAMILIES["gpt_oss"] | {"intermediate_size": 72})
    adapter = write_adapter(tmp_path / "adapter", base, target_parameters=BOTH)
    edit_json(adapter / "adapter_config.json", peft_version=None)
    assert_matches_peft(base, {"a": adapter}, ["a"] * 3)


def test_an_adapter_of_each_expert_as_a_module_as_transformers_4_has_them(tmp_path, base, adapters):
    tensors = {}
    for expert, delta in enumerate(*PeftAdapter(adapters["down"]).expert_deltas.values()):
        module = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.w2"
        tensors |= {f"{module}.lora_A.weight": delta.down.clone(), f"{module}.lora_B.weight": delta.up.contiguous()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 35, "lora_alpha": 35}')
    ((tokens, logits),) = trace(load(base, adapters={"a": tmp_path}, **LIMITS), PROMPTS[:1], 2, ["a"])
    assert divergence(in_peft(adapters["down"], base)(tokens[:-1])[-2:], logits) < 1e-8


def test_what_could_be_served_wrongly_is_refused(tmp_path, base, adapters):
    with pytest.raises(LoadError, match="Serve it unmerged, or merge it with peft"):
        write_merged(PeftAdapter(adapters["all"]), Checkpoint(base), tmp_path)
    fewer = write_model(tmp_path / "fewer", LLAMA_DESCENDANTS["mixtral"] | {"num_local_experts": 4})
    with pytest.raises(LoadError, match="is for 5 experts"):
        load(fewer, adapters={"a": adapters["down"]})

    tensors = load_file(adapters["down"] / "adapter_model.safetensors")
    square = {name: tensor[:, :72].contiguous() if "lora_A" in name else tensor for name, tensor in tensors.items()}
    save_file(square, tmp_path / "adapter_model.safetensors")
    config = tmp_path / "adapter_config.json"
    config.write_text((adapters["down"] / config.name).read_text())
    edit_json(config, peft_version="0.18.1")
    with pytest.raises(LoadError, match=r"before 0\.19"):
        PeftAdapter(tmp_path)
    edit_json(config, target_parameters=["self_attn.sinks"])
    with pytest.raises(LoadError, match=r"target_parameters has self_attn\.sinks"):
        PeftAdapter(tmp_path)


def test_an_adapter_that_can_be_neither_served_nor_merged_is_sent_to_peft(tmp_path, base):
    adapter = write_adapter(tmp_path / "adapter", base, modules_to_save=["lm_head"])
    with pytest.raises(LoadError, match=r"whole, so it cannot be served unmerged\. Merge it with peft"):
        load(base, adapters={"a": adapter})
    with pytest.raises(LoadError, match=r"_proj\. Merge it with peft"):
        write_merged(PeftAdapter(adapter), Checkpoint(base), tmp_path)
