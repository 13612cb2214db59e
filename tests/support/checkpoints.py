"""Tiny random checkpoints. Every tensor is random, at a scale where each option visibly matters."""

import json

import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
)

from handlers.mpt import MptService
from tests.support import tokenizers
from utilities.checkpoint.reader import Checkpoint
from utilities.model.parameters import tensor_shapes

VOCAB_SIZE = 307  # more rows than the tokenizer has tokens, as in MPT, and not a whole number of panels
GPT_SIZES = {"n_embd": 96, "n_head": 6, "n_layer": 2, "n_positions": 128}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # tests quote its exact replies
GPT2 = "openai-community/gpt2"
GPT2_REVISION = "607a30d783dfa663caf39e06633721c8d4cfcd7e"
FLAN_T5 = "google/flan-t5-small"
FLAN_T5_REVISION = "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab"


def random_state(model):
    """Return random values for a model's parameters, and for the buffers that a checkpoint holds."""
    buffers = ("e_score_correction_bias", "expert_bias", "layer_scalar")
    learned = [*model.named_parameters(), *(each for each in model.named_buffers() if each[0].endswith(buffers))]
    state = randomised({name: each.shape for name, each in learned})
    for name in state:
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            state[name] += 1
        elif name.endswith("gate_up_proj_bias"):
            state[name] *= 30  # so that gpt-oss's clamps are reached
    return state


def randomised(shapes):
    generator = torch.Generator().manual_seed(0)

    def draw(name, shape):
        noise = torch.randn(shape, generator=generator)
        if len(shape) > 1:
            return noise * 1.5 * shape[-1] ** -0.5
        return noise * 0.3 + name.endswith(".weight")

    return {name: draw(name, tuple(shape)) for name, shape in shapes.items()}


def mpt_config(attn_config=None, **changes):
    """mpt-7b's config.json, shrunk."""
    return {
        "architectures": ["MPTForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_mpt.MPTConfig",
            "AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM",
        },
        "model_type": "mpt",
        "d_model": 64,
        "n_heads": 4,
        "n_layers": 2,
        "expansion_ratio": 4,
        "max_seq_len": 2048,
        "vocab_size": VOCAB_SIZE,
        "learned_pos_emb": True,
        "logit_scale": None,
        "no_bias": True,
        "norm_type": "low_precision_layernorm",
        "use_cache": False,
        "attn_config": {
            "alibi": True,
            "alibi_bias_max": 8,
            "attn_impl": "torch",
            "attn_type": "multihead_attention",
            "clip_qkv": None,
            "prefix_lm": False,
            "qk_ln": False,
            "softmax_scale": None,
            **(attn_config or {}),
        },
        **changes,
    }


def mpt_weights(config):
    """Return random tensors for a config with only the options that published checkpoints have."""
    attention, hidden, heads = config["attn_config"], config["d_model"], config["n_heads"]
    head_dim = hidden // heads
    kv_heads = {"multihead_attention": heads, "multiquery_attention": 1}.get(attention["attn_type"])
    kv_width = (kv_heads or attention["kv_n_heads"]) * head_dim
    mlp = int(hidden * config["expansion_ratio"])
    block = {
        "norm_1": [hidden],
        "attn.out_proj": [hidden, hidden],
        "norm_2": [hidden],
        "ffn.up_proj": [mlp, hidden],
        "ffn.down_proj": [hidden, mlp],
        "attn.Wqkv": [hidden + 2 * kv_width, hidden],
    }
    if attention["qk_ln"]:
        block |= {"attn.q_ln": [hidden], "attn.k_ln": [kv_width]}
    modules = {
        f"transformer.blocks.{n}.{name}": shape for n in range(config["n_layers"]) for name, shape in block.items()
    }
    modules["transformer.norm_f"] = [hidden]

    shapes = {"transformer.wte.weight": [config["vocab_size"], hidden]}
    shapes |= {f"{name}.weight": shape for name, shape in modules.items()}
    if not config["no_bias"]:
        shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    if not attention["alibi"]:
        shapes["transformer.wpe.weight"] = [config["max_seq_len"], hidden]
    return randomised(shapes)


def write(folder, config, weights, tokenizer=tokenizers.byte_level):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizers.save(tokenizer, folder)
    return folder


def write_mpt(folder, dtype=torch.float32, **changes):
    config = mpt_config(**changes)
    return write(folder, config, {name: tensor.to(dtype) for name, tensor in mpt_weights(config).items()})


# An MPT with every kind of layer: plain, with a shared KV cache, with a reused input, and with no position encoding.
LAYERED_MPT = mpt_config(
    d_model=48,
    n_heads=6,
    n_layers=4,
    head_dim=16,
    no_bias=False,
    norm_type="rmsnorm",
    final_logit_softcapping=4.0,
    learned_pos_emb=False,
    attn_config={
        "alibi": False,
        "rope": True,
        "rope_impl": "hf",
        "attn_type": "grouped_query_attention",
        "kv_n_heads": 2,
        "fused_qkv": False,
        "qk_ln": True,
        "attn_logit_softcapping": 3.0,
    },
    block_overrides={
        "order": [{"name": name} for name in ("local", "shared_kv", "reused_input", "shared_kv")],
        "overrides": {
            "local": {"attn_config": {"sliding_window_size": 6}},
            "shared_kv": {"attn_config": {"reuse_kv_layer_idx": -1, "sliding_window_size": 11}},
            "reused_input": {
                "attn_config": {
                    "reuse_kv_x_layer_idx": -1,
                    "nope": True,
                    "attn_temperature_tuning": {"floor_scale": 4, "attn_scale": 0.3},
                }
            },
        },
    },
)
del LAYERED_MPT["attn_config"]["prefix_lm"]  # llm-foundry 0.22 does not know the key


def write_layered_mpt(folder):
    """Write `LAYERED_MPT` without llm-foundry, for the tests that compare one of our back ends with another."""
    write(folder, LAYERED_MPT, {})
    spec = MptService().decoder_spec(Checkpoint(folder))
    return write(folder, LAYERED_MPT, randomised(tensor_shapes(spec)))


def llama_config(**changes):
    """As a published config.json has it, which is in transformers 4's spelling."""
    return {
        "model_type": "llama",
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "vocab_size": VOCAB_SIZE,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **changes,
    }


LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2, 2.5, 3, 4], "long_factor": [2.0, 4, 8, 16, 24, 32]}
LONGROPE_AFTER = 70
EXPERTS = {"num_experts_per_tok": 2, "pad_token_id": 0}
GEMMA = {"head_dim": 16, "sliding_window": 9, "query_pre_attn_scalar": 20, "tie_word_embeddings": True}
# The descendants of Llama, each with what makes it its own family turned on.
LLAMA_DESCENDANTS = {
    "gemma2": llama_config(model_type="gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=3.0, **GEMMA),
    "gemma3": llama_config(model_type="gemma3_text", sliding_window_pattern=2, rope_local_base_freq=100.0, **GEMMA),
    "phi3": llama_config(model_type="phi3", pad_token_id=0),
    "granite": llama_config(model_type="granite", attention_multiplier=0.2),
    "granitemoe": llama_config(model_type="granitemoe", attention_multiplier=0.2, num_local_experts=5, **EXPERTS),
    "olmo2": llama_config(model_type="olmo2"),
    "olmoe": llama_config(model_type="olmoe", num_experts=5, **EXPERTS),
    "smollm3": llama_config(model_type="smollm3", no_rope_layer_interval=2, pad_token_id=0),
    "mixtral": llama_config(model_type="mixtral", num_local_experts=5, **EXPERTS),
    "qwen3_moe": llama_config(model_type="qwen3_moe", head_dim=16, num_experts=5, moe_intermediate_size=44, **EXPERTS),
}


def without_theta(config):
    return {key: value for key, value in config.items() if key != "rope_theta"}


YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 32,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
LOCAL_AND_GLOBAL = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
TWO_ROPES = {
    "full_attention": YARN | {"rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
GEMMA_4 = without_theta(llama_config(model_type="gemma4_text", tie_word_embeddings=True, **LOCAL_AND_GLOBAL)) | {
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 3.0,
    "rope_parameters": TWO_ROPES
    | {"full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.25}},
}
GEMMA_4_LARGE = GEMMA_4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
MROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN3_VL = llama_config(model_type="qwen3_vl_text", head_dim=16, rope_scaling=MROPE)
QWEN3_VL_MOE = QWEN3_VL | {
    "model_type": "qwen3_vl_moe_text",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 44,
}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 72, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
# Families that transformers 4.57 may lack and that are not read from GGUF, in the spelling of their published configs.
NEWER_FAMILIES = {
    "ministral3": without_theta(llama_config(model_type="ministral3", head_dim=16))
    | {"rope_parameters": YARN | {"rope_theta": 5e2, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.5}},
    "olmo3": llama_config(model_type="olmo3", rope_theta=500_000.0, rope_scaling=YARN, **LOCAL_AND_GLOBAL),
    "mellum": without_theta(llama_config(model_type="mellum", rope_parameters=TWO_ROPES, **LOCAL_AND_GLOBAL, **EXPERTS))
    | {"num_experts": 5, "moe_intermediate_size": 44, "mlp_layer_types": ["dense", "sparse"]},
    "glm4_moe": llama_config(model_type="glm4_moe", head_dim=16, attention_bias=True, use_qk_norm=True, **EXPERTS)
    | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 44, "routed_scaling_factor": 2.5},
    "minimax_m2": llama_config(model_type="minimax_m2", head_dim=16, rotary_dim=8, num_local_experts=5, **EXPERTS),
    "gpt_oss": llama_config(model_type="gpt_oss", num_local_experts=5, **LOCAL_AND_GLOBAL, **EXPERTS)
    | {"rope_scaling": YARN | {"truncate": False}},
    "gemma4 e2b": GEMMA_4
    | {"num_hidden_layers": 4, "layer_types": 2 * GEMMA_4["layer_types"], "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 20, "vocab_size_per_layer_input": VOCAB_SIZE, "use_double_wide_mlp": True},
    "gemma4 26b": GEMMA_4_LARGE
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 44},
}


def write_llama(folder, dtype=torch.float32, **changes):
    return write_model(folder, llama_config(**changes), dtype, tokenizers.sentencepiece)


def write_longrope_phi(folder, **changes):
    """Write a Phi-3 that takes other RoPE frequencies beyond `LONGROPE_AFTER` tokens."""
    longrope = {"original_max_position_embeddings": LONGROPE_AFTER, "rope_scaling": LONGROPE}
    return write_model(folder, LLAMA_DESCENDANTS["phi3"] | longrope | changes)


def write_model(folder, config, dtype=torch.float32, tokenizer=tokenizers.byte_level):
    """Any model that transformers knows, with `config` as its config.json."""
    config = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 0, **config}
    parsed = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = (AutoModelForSeq2SeqLM if parsed.is_encoder_decoder else AutoModelForCausalLM).from_config(parsed)
    model.load_state_dict(random_state(model), strict=False)
    model.to(dtype).save_pretrained(folder)  # under the names that published checkpoints have
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps({"architectures": [type(model).__name__], **config}))
    tokenizers.save(tokenizer, folder)
    return folder


def write_encoder(folder, model_type="bert", model_class=AutoModel, **changes):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    sizes |= {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 64}
    model = model_class.from_config(AutoConfig.for_model(model_type, **sizes | changes))
    model.load_state_dict(randomised({name: each.shape for name, each in model.named_parameters()}), strict=False)
    model.save_pretrained(folder)
    tokenizers.save(tokenizers.byte_level, folder)
    tokenizer_config, added = folder / "tokenizer_config.json", {"pad_token": "<|endoftext|>"}
    if model_type in ("distilbert", "mpnet"):  # these take no token types
        added["model_input_names"] = ["input_ids", "attention_mask"]
    tokenizer_config.write_text(json.dumps(json.loads(tokenizer_config.read_text()) | added))
    return folder


def write_classifier(folder, model_type="bert", **changes):
    return write_encoder(folder, model_type, AutoModelForSequenceClassification, **changes)


def write_reranker(folder):
    return write_classifier(folder, num_labels=1)
