"""Tiny hybrids, with the keys that their published configs have, at sizes that are no multiple of a tile."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import llama_config, write_model

DELTA_NET = llama_config(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    head_dim=24,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=20,
    linear_value_head_dim=18,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    partial_rotary_factor=0.25,
)
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1], "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {"model_type": "qwen3_5_text", "attn_output_gate": True, "rope_parameters": ROPE}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 26}
LFM2 = llama_config(num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"], conv_L_cache=3, norm_eps=1e-5)
HYBRIDS = {
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | QWEN_EXPERTS | {"model_type": "qwen3_5_moe_text"},
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"model_type": "qwen3_next", "norm_topk_prob": True},
    "lfm2": LFM2 | {"model_type": "lfm2", "block_ff_dim": 140, "block_multiple_of": 10, "tie_embedding": True},
    "lfm2_moe": LFM2
    | {"model_type": "lfm2_moe", "num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 28, "use_expert_bias": True},
    "granite": llama_config(
        model_type="granitemoehybrid",
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        position_embedding_type="nope",
        mamba_n_heads=8,
        mamba_d_head=18,
        mamba_n_groups=1,
        mamba_d_state=20,
        mamba_chunk_size=16,
        num_local_experts=5,
        num_experts_per_tok=2,
        intermediate_size=28,
        shared_intermediate_size=26,
        attention_multiplier=0.2,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=1.5,
    ),
    "nemotron_h": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME*M-",
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "mamba_num_heads": 6,
        "mamba_head_dim": 18,
        "n_groups": 2,
        "ssm_state_size": 20,
        "chunk_size": 16,
        "n_routed_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 28,
        "moe_shared_expert_intermediate_size": 26,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 1024,
    },
}


def write_hybrid(folder, config, dtype=torch.float32):
    return with_long_memory(write_model(folder, config, dtype))


def with_long_memory(folder):
    """Have a checkpoint's states last for hundreds of tokens, so that a wrong one shows."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if name.endswith(".A_log"):
            tensor -= torch.linspace(0, 6, len(tensor))
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})
    return folder
