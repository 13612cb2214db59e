"""Make this folder's files: tiny random models as llama.cpp's own converter writes them, and transformers' logits.

Run from the repository's root: python -m tests.gguf_files.record
"""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.peers import installation
from tests.support.checkpoints import LLAMA_DESCENDANTS, llama_config, write_model, write_mpt
from tests.support.driving import in_transformers, random_prompt
from tests.support.saving import edit_json, keep_only_sentencepiece

HERE = Path(__file__).parent
PROMPT = [token % 290 for token in random_prompt(40)]
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}<assistant>"
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
LLAMA_3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2], "long_factor": [2.0, 4, 8]}
CONFIGS = {
    "llama": llama_config(attention_bias=True, rope_scaling=LLAMA_3 | {"original_max_position_embeddings": 64}),
    "qwen2": llama_config(model_type="qwen2", rope_scaling=YARN, tie_word_embeddings=True),
    "qwen3": llama_config(model_type="qwen3", head_dim=16),
    **LLAMA_DESCENDANTS,
}
# GGUF has no keys for some settings, so these are as in the published models.
GEMMA = {"query_pre_attn_scalar": 16, "vocab_size": 300}
CHANGES = {
    "gemma2": GEMMA,
    "gemma3": GEMMA | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_local_base_freq": 10000.0},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "phi3": {"rope_scaling": LONGROPE, "original_max_position_embeddings": 32, "partial_rotary_factor": 0.75},
    "qwen3_moe": {"norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}
SENTENCEPIECE = ("llama", "mixtral", "gemma2", "gemma3", "phi3")
# The converter knows a byte-level tokenizer by a hash of its tokens, which it cannot have for a tiny one.
CONVERTER = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def convert(folder, file, *flags):
    command = (installation.python(), "-c", CONVERTER, installation.llama_cpp_source())
    installation.run(*command, folder, "--outtype", "f16", "--model-name", "tiny", "--outfile", file, *flags)


def write_source(folder, name, config):
    if name == "mpt":
        write_mpt(folder, torch.float16, d_model=16, n_heads=2, attn_config={"clip_qkv": 2.0})
    else:
        write_model(folder, config, torch.float16)
    if name in SENTENCEPIECE:
        keep_only_sentencepiece(folder)
        shutil.copy(folder / "tokenizer.model", HERE)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return folder


def main(scratch):
    logits = {}
    for name in (*CONFIGS, "mpt"):
        folder = write_source(scratch / name, name, CONFIGS.get(name, {}) | SMALL | CHANGES.get(name, {}))
        logits[name] = in_transformers(folder)(PROMPT)[-1].clone()
        convert(folder, HERE / f"{name}.gguf")
    save_file(logits, HERE / "logits.safetensors")
    convert(scratch / "qwen3", HERE / "split.gguf", "--split-max-tensors", "15")

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    wide = llama_config(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    convert(write_source(scratch / "wide", "llama", wide), scratch / "wide.gguf")
    installation.run(
        installation.llama_program("llama-quantize"), scratch / "wide.gguf", HERE / "q4_k_m.gguf", "Q4_K_M"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
