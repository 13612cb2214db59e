"""Make this folder's files: tiny random models as llama.cpp's own converter writes them, and transformers' logits.

Run from the repository's root: python -m tests.gguf_files.record [NAME...]
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.peers import installation
from tests.support import tokenizers
from tests.support.checkpoints import (
    LLAMA_DESCENDANTS,
    NEWER_FAMILIES,
    QWEN3_VL,
    QWEN3_VL_MOE,
    QWEN_VISION,
    llama_config,
    write_mpt,
)
from tests.support.driving import random_prompt
from tests.support.hybrids import HYBRIDS, ROPE, write_hybrid
from tests.support.mtp import WITH_HEADS, head_in_transformers, write_with_head
from tests.support.saving import (
    edit_json,
    keep_only_sentencepiece,
    load_model,
    rewrite_tensors,
    save_model,
    with_mxfp4_experts,
    wrapped,
)

HERE = Path(__file__).parent
PROMPT = [token % 290 for token in random_prompt(40)]
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2], "long_factor": [2.0, 4, 8]}
CONFIGS = {
    "llama": llama_config(attention_bias=True, rope_scaling=LLAMA_3 | {"original_max_position_embeddings": 64}),
    "qwen2": llama_config(model_type="qwen2", rope_scaling=YARN, tie_word_embeddings=True),
    "qwen3": llama_config(model_type="qwen3", head_dim=16),
    **LLAMA_DESCENDANTS,
    **{name.replace(" ", "_"): config for name, config in (NEWER_FAMILIES | HYBRIDS).items() if name != "granite"},
    "granite_hybrid": HYBRIDS["granite"],
    "granite_hybrid_dense": HYBRIDS["granite"] | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "nemotron_h_dense": {key: value for key, value in HYBRIDS["nemotron_h"].items() if "expert" not in key},
    "qwen3_vl": QWEN3_VL,
    "qwen3_vl_moe": QWEN3_VL_MOE,
}
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
# GGUF has no keys for some settings, so those are as in the published models. The others are not at their defaults.
GEMMA = {"query_pre_attn_scalar": 16, "vocab_size": 300}
UNUSUAL = {"rms_norm_eps": 0.01, "rope_theta": 50.0}
FEW_WEIGHTS = {"moe_intermediate_size": 4}
GEMMA_4 = {"rms_norm_eps": 0.01, "vocab_size": 301, "vocab_size_per_layer_input": 301, "head_dim": 8}
GEMMA_4 |= {"global_head_dim": 16, "num_kv_shared_layers": 0}
DELTA_NET = UNUSUAL | {"head_dim": 12, "linear_key_head_dim": 6, "linear_value_head_dim": 4}
DELTA_NET |= {"linear_conv_kernel_dim": 3, "partial_rotary_factor": 0.5}
QWEN3_5 = DELTA_NET | {"rope_parameters": ROPE | {"rope_theta": 50.0}}
LFM2 = UNUSUAL | {"norm_eps": 0.01, "conv_L_cache": 4}
GRANITE_4 = {"rms_norm_eps": 0.01, "mamba_d_head": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_d_conv": 3}
GRANITE_4 |= {"mamba_expand": 2}
MAMBA_BIASES = {"mamba_conv_bias": False, "mamba_proj_bias": True}
NEMOTRON = {"layer_norm_epsilon": 0.01, "num_hidden_layers": 4, "conv_kernel": 3}
NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 6}
MELLUM = {"mlp_layer_types": ["sparse"] * 2, "mtp_layer_types": ["full_attention"]}
CHANGES = {
    "gemma2": GEMMA,
    "gemma3": GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_local_base_freq": 10000.0},
    "gemma4_26b": GEMMA_4 | FEW_WEIGHTS | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "gemma4_e2b": GEMMA_4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 4},
    "glm4_moe": UNUSUAL | FEW_WEIGHTS | {"n_shared_experts": 2, "partial_rotary_factor": 0.75, "norm_topk_prob": False},
    "gpt_oss": UNUSUAL | {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_local_experts": 3},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "granite_hybrid": GRANITE_4 | {"intermediate_size": 4},
    "granite_hybrid_dense": GRANITE_4 | {"hidden_size": 32, "mamba_expand": 1} | MAMBA_BIASES,
    "lfm2": LFM2 | {"block_ff_dim": 40},
    "lfm2_moe": LFM2 | FEW_WEIGHTS | {"tie_word_embeddings": True},
    "mellum": MELLUM | FEW_WEIGHTS | {"rms_norm_eps": 0.01, "norm_topk_prob": False},
    "minimax_m2": UNUSUAL | {"intermediate_size": 4, "scoring_func": "sigmoid"},
    "ministral3": {"rms_norm_eps": 0.01},
    "nemotron_h": NEMOTRON | FEW_WEIGHTS | {"hybrid_override_pattern": "ME*M", "moe_latent_size": 12},
    "nemotron_h_dense": NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "olmo3": {"rms_norm_eps": 0.01},
    "phi3": {"rope_scaling": LONGROPE, "original_max_position_embeddings": 32, "partial_rotary_factor": 0.75},
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | FEW_WEIGHTS,
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": DELTA_NET | FEW_WEIGHTS,
    "qwen3_vl": UNUSUAL,
    "qwen3_vl_moe": UNUSUAL | FEW_WEIGHTS,
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}
FLAGS = {"gemma4_e2b": ["--fuse-qkv"], "qwen3_5_moe": ["--fuse-qkv"], "qwen3_next": ["--fuse-gate-up-exps"]}
SENTENCEPIECE = ("llama", "mixtral", "gemma2", "gemma3", "phi3")
SPECIAL_TOKENS = {
    "gemma4_26b": ["<turn|>", "<|tool_response>", "<|tool_call>", "<|channel>"],
    "gemma4_e2b": ["<turn|>", "<|tool_response>", "<|tool_call>", "<|channel>"],
    "glm4_moe": ["<|user|>", "<|observation|>", "<|assistant|>", "[gMASK]"],
    "gpt_oss": ["<|return|>", "<|call|>", "<|end|>", "<|channel|>"],
}
# The converter knows a byte-level tokenizer by a hash of its tokens, which it cannot have for a tiny one. Its
# AutoTokenizer would also parse config.json, which its transformers cannot do for Mellum or a dense Nemotron.
CONVERTER = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
import transformers
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(folder, file, *flags):
    command = (installation.python(), "-c", CONVERTER, installation.llama_cpp_source())
    installation.run(*command, folder, "--outtype", "f16", "--model-name", "tiny", "--outfile", file, *flags)


def quantize(folder, file, *flags):
    convert(folder, folder / "f16.gguf")
    installation.run(installation.llama_program("llama-quantize"), *flags, folder / "f16.gguf", file, "Q4_K_M")


def write_source(folder, name, **changes):
    """Write a checkpoint in fp32, which the converter then computes in, with weights that fp16 holds exactly."""
    changes = SMALL | CHANGES.get(name, {}) | changes
    if name == "mpt":
        write_mpt(folder, d_model=16, n_heads=2, attn_config={"clip_qkv": 2.0})
    elif name.startswith("qwen3_vl"):
        config = wrapped(name, CONFIGS[name] | changes, QWEN_VISION | {"out_hidden_size": changes["hidden_size"]})
        architectures = json.loads((save_model(folder, config) / "config.json").read_text())["architectures"]
        (folder / "config.json").write_text(json.dumps(config | {"architectures": architectures}))
    elif name in WITH_HEADS:
        write_with_head(folder, name, **changes)
    else:
        write_hybrid(folder, CONFIGS[name] | changes)
    rewrite_tensors(folder, lambda tensors: {key: tensor.half().float() for key, tensor in tensors.items()})
    write_tokenizer(folder, name)
    return with_mxfp4_experts(folder) if name == "gpt_oss" else folder


def write_tokenizer(folder, name):
    tokenizer, roles = tokenizers.sentencepiece() if name.startswith("gemma4") else tokenizers.byte_level()
    tokenizer.add_special_tokens(SPECIAL_TOKENS.get(name, []))
    tokenizers.save(lambda: (tokenizer, roles), folder)
    if name in SENTENCEPIECE:
        keep_only_sentencepiece(folder)
        shutil.copy(folder / "tokenizer.model", HERE)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)


@torch.no_grad()
def record_architecture(name, folder):
    """Write a model's file, its logits after `PROMPT`, and those of any head for multi-token prediction."""
    model = load_model(write_source(folder, name)).float()
    update(HERE / "logits.safetensors", name, model(torch.tensor([PROMPT])).logits[0, -1])
    if name in WITH_HEADS:
        known = [*PROMPT, int(load_file(HERE / "logits.safetensors")[name].argmax())]
        update(HERE / "draft_logits.safetensors", name, head_in_transformers(folder, name)(known, [])[0])
    if name == "qwen3_vl_moe":  # the converter knows only the published layout, in which the experts are by input
        rewrite_tensors(
            folder, lambda tensors: tensors | {key: tensors[key].mT for key in tensors if "experts." in key}
        )
    convert(folder, HERE / f"{name}.gguf", *FLAGS.get(name, ()))


def update(file, name, tensor):
    tensors = {key: each.clone() for key, each in load_file(file).items()} if file.exists() else {}
    save_file(tensors | {name: tensor.clone()}, file)


def record_split(folder):
    convert(write_source(folder, "qwen3"), HERE / "split.gguf", "--split-max-tensors", "15")


def record_k_quants(folder):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    plain = {"attention_bias": False, "rope_scaling": None, "tie_word_embeddings": True}
    quantize(write_source(folder, "llama", num_hidden_layers=1, **sizes, **plain), HERE / "q4_k_m.gguf")


def write_wide_hybrid(folder):
    """As in the published models, a value head is half of a block of 256."""
    sizes = {"hidden_size": 32, "head_dim": 16, "linear_num_value_heads": 4, "linear_value_head_dim": 128}
    sizes |= {"num_experts": 3, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    return write_source(folder, "qwen3_5_moe", **sizes)


def record_quantized_hybrid(folder):
    """As in the published files, the input's projections differ in type."""
    quantize(write_wide_hybrid(folder), HERE / "hybrid_q4_k_m.gguf", "--tensor-type", "attn_qkv=q8_0")


RECORDINGS = {
    **{name: partial(record_architecture, name) for name in (*CONFIGS, "mpt")},
    "split": record_split,
    "q4_k_m": record_k_quants,
    "hybrid_q4_k_m": record_quantized_hybrid,
}

if __name__ == "__main__":
    for recording in sys.argv[1:] or RECORDINGS:
        with tempfile.TemporaryDirectory() as scratch:
            RECORDINGS[recording](Path(scratch))
