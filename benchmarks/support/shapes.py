"""Build models that have the shapes of real ones and random weights, so that nothing is downloaded."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import torch

from handlers.bench.contenders import EngineContender
from handlers.bench.workloads import NO_SHORTCUTS
from tests.support import tokenizers
from utilities.kernels.interface import dtype_name

MPT = {"model_type": "mpt", "max_seq_len": 2048, "attn_config": {"alibi": True}, "no_bias": True}
LLAMA = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500000.0, "tie_word_embeddings": False}


def llama_config(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict:
    return LLAMA | {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


def granite_hybrid_config(layer_types: list[str], experts: int, top_k: int, state: int, **sizes: int) -> dict:
    """Return a config with Mamba-2 in most layers, and experts in all."""
    return llama_config(layers=len(layer_types), **sizes) | {
        "model_type": "granitemoehybrid",
        "layer_types": layer_types,
        "position_embedding_type": "nope",
        "tie_word_embeddings": True,
        "attention_multiplier": sizes["heads"] / sizes["hidden"],
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "shared_intermediate_size": 2 * sizes["mlp"],
        "mamba_n_heads": sizes["hidden"] // 32,
        "mamba_d_head": 64,
        "mamba_d_state": state,
        "mamba_n_groups": 1,
    }


GRANITE_LAYERS = ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)]
# Each costs a step some time, and the second does so twice in every layer.
GRANITE_MULTIPLIERS = {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 6}
REAL_SHAPES = {
    "MPT-7B": MPT | {"d_model": 4096, "n_heads": 32, "n_layers": 32, "vocab_size": 50432},
    "Llama-3-8B": llama_config(hidden=4096, mlp=14336, layers=32, heads=32, kv_heads=8, vocabulary=128256),
    "Granite-4.0-H-Tiny": granite_hybrid_config(
        GRANITE_LAYERS, experts=64, top_k=6, state=128, hidden=1536, mlp=512, heads=12, kv_heads=4, vocabulary=100352
    )
    | GRANITE_MULTIPLIERS,
}
TINY_SHAPES = {
    "MPT-7B": MPT | {"d_model": 32, "n_heads": 2, "n_layers": 1, "vocab_size": 320},
    "Llama-3-8B": llama_config(hidden=32, mlp=64, layers=1, heads=2, kv_heads=1, vocabulary=320),
    "Granite-4.0-H-Tiny": granite_hybrid_config(
        ["mamba", "attention"], experts=4, top_k=2, state=16, hidden=32, mlp=32, heads=2, kv_heads=1, vocabulary=320
    ),
}


def write_checkpoint(folder: Path, config: dict, dtype: torch.dtype = torch.bfloat16) -> None:
    """Write this config and a tokenizer of its size, which is all that option.load_format=dummy needs."""
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype_name(dtype)}))
    tokenizers.save(tokenizers.byte_level, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"w{number}": number for number in range(len(vocabulary), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def with_random_weights(config: dict, dtype: torch.dtype, **options: object) -> EngineContender:
    """Load this config in our engine, with random weights and these options."""
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, dtype)
        return EngineContender.load({"model_id": folder, "load_format": "dummy", **NO_SHORTCUTS, **options})
