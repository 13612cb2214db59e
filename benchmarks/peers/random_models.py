"""Write checkpoints that have the shapes and vocabularies of published models, and random weights.

The peers need real files to convert, but speed does not depend on what the weights say. So a model can be compared
without downloading it.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.peers import installation
from utilities.checkpoint.gguf.reader import QuickReader
from utilities.checkpoint.gguf.tokenizer import build_tokenizer, tokenizer_config
from utilities.checkpoint.writer import write_json, write_shards

logger = logging.getLogger(__name__)

WEIGHT_SCALE = 0.02


class Published(NamedTuple):
    vocabulary: str  # the name of llama.cpp's copy of it
    config: dict[str, Any]


QWEN_3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
GEMMA_4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
SHARED_KEYS = {
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
}
RANDOM_MODELS = {
    "Qwen3.5-0.8B-random": Published("qwen35", QWEN_3_5 | SHARED_KEYS),
    "gemma-4-E2B-random": Published("gemma-4", GEMMA_4 | SHARED_KEYS),
}


def random_checkpoint(name: str) -> Path:
    """Return the folder of one of RANDOM_MODELS, writing it first if necessary."""
    folder = installation.HOME / "random" / name
    if not folder.is_dir():
        logger.info("Writing %s, once ...", name)
        folder.parent.mkdir(parents=True, exist_ok=True)
        vocabulary, config = RANDOM_MODELS[name]
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            written = Path(scratch, name)
            written.mkdir()
            _write_tokenizer(installation.llama_cpp_source() / "models" / f"ggml-vocab-{vocabulary}.gguf", written)
            write_json(config, written / "config.json")
            write_shards(random_tensors(config), written)
            written.rename(folder)
    return folder


def random_tensors(config: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor that transformers would save for this config. Matrices are random, and vectors are ones."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name not in model.all_tied_weights_keys:
            values = torch.ones(tensor.shape, dtype=torch.bfloat16)
            yield name, values.normal_(std=WEIGHT_SCALE, generator=generator) if values.dim() > 1 else values


def _write_tokenizer(vocabulary: Path, folder: Path) -> None:
    metadata = {key: field.contents() for key, field in QuickReader(vocabulary).fields.items()}
    build_tokenizer(metadata).save(str(folder / "tokenizer.json"))
    write_json(tokenizer_config(metadata), folder / "tokenizer_config.json")
