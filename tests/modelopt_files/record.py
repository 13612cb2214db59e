"""Make this folder's files: tiny random models as NVIDIA's ModelOpt exports them, and the weights that it reads back.

Install nvidia-modelopt, and run from the repository's root: python -m tests.modelopt_files.record
"""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import LLAMA_DESCENDANTS, write_model

HERE = Path(__file__).parent
CONFIG = LLAMA_DESCENDANTS["qwen3_moe"] | {"hidden_size": 32, "moe_intermediate_size": 32, "num_experts": 3}
CONFIG |= {"num_hidden_layers": 3, "tie_word_embeddings": True, "num_attention_heads": 10}  # FP8 has two blocks then
# ModelOpt's presets: that of most modules, that of the KV cache, and those of particular modules.
RECIPES = {
    "nvfp4": ("NVFP4_DEFAULT_CFG", "FP8_KV_CFG", {"*0.self_attn.o_proj": None}),
    "mixed": (
        "W4A16_NVFP4_CFG",
        "FP8_AFFINE_KV_CFG",
        {
            "*0.self_attn.?_proj": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
            "*1.self_attn.[qkv]_proj": "FP8_DEFAULT_CFG",
            "*1.self_attn.o_proj": "MXFP8_DEFAULT_CFG",
            "*1.mlp.experts": "MXFP4_DEFAULT_CFG",
            "*2.self_attn.[qkv]_proj": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "*2.mlp.experts": "W4A8_NVFP4_FP8_CFG",
        },
    ),
}


def settings_for(presets, usual, cache, particular):
    settings = copy.deepcopy(getattr(presets, usual))
    settings["quant_cfg"] += getattr(presets, cache)["quant_cfg"]
    for modules, preset in particular.items():
        entries = getattr(presets, preset)["quant_cfg"] if preset else []
        by_name = {entry["quantizer_name"]: entry for entry in entries}
        for name in ("*weight_quantizer", "*input_quantizer"):
            settings["quant_cfg"].append(by_name.get(name, {"enable": False}) | {"quantizer_name": f"{modules}{name}*"})
    return settings


def read_back(tensors, name):
    from modelopt.torch.quantization import qtensor

    stored, scale = tensors[name], tensors[f"{name}_scale"]
    is_fp4 = stored.dtype == torch.uint8
    shape = torch.Size([len(stored), stored.shape[1] * (2 if is_fp4 else 1)])
    if (whole := tensors.get(f"{name}_scale_2")) is not None:
        kind, options = qtensor.NVFP4QTensor, {"double_scale": whole, "block_sizes": {-1: shape[1] // scale.shape[1]}}
    elif scale.dtype == torch.uint8:
        kind, options = qtensor.MXFP4QTensor if is_fp4 else qtensor.MXFP8QTensor, {"block_sizes": {-1: 32}}
    elif scale.ndim == 4:
        kind, options, scale = qtensor.FP8QTensor, {"block_sizes": {-1: 128, -2: 128}}, scale[:, 0, :, 0]
    else:
        kind, options, scale = qtensor.FP8QTensor, {}, scale.view(-1, 1)
    return kind(shape, torch.float32, stored).dequantize(scale=scale, **options).half().contiguous()


def record(name, source, exported):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    samples = torch.randint(300, [8, 32], generator=torch.Generator().manual_seed(0))
    quantization.quantize(model, settings_for(quantization, *RECIPES[name]), lambda model: model(samples))
    export_hf_checkpoint(model, export_dir=exported)

    folder = HERE / name
    folder.mkdir(exist_ok=True)
    for file in ("model.safetensors", "hf_quant_config.json"):
        shutil.copy(exported / file, folder)
    stated = json.loads((exported / "config.json").read_text())["quantization_config"]
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": stated}))
    tensors = load_file(folder / "model.safetensors")
    matrices = {name: read_back(tensors, name) for name in tensors if f"{name}_scale" in tensors}
    save_file(matrices, HERE / f"{name}.safetensors")


if __name__ == "__main__":
    if not hasattr(torch.jit, "script"):  # ModelOpt 0.49 decorates a few functions with it, and newer torch has none
        torch.jit.script = lambda function: function
    with tempfile.TemporaryDirectory() as scratch:
        source = write_model(Path(scratch, "source"), CONFIG)
        for name in RECIPES:
            record(name, source, Path(scratch, name))
