"""LoRA adapters, made and run by the real peft."""

import shutil

import peft
import torch
from transformers import AutoModelForCausalLM


def in_transformers(base):
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, trust_remote_code=False)


def write_adapter(folder, base, seed=0, vocab_size=None, **config):
    """Everything that it would train is random, at a scale that matters."""
    torch.manual_seed(seed)
    model = in_transformers(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **config}))
    with torch.no_grad():
        for tensor in filter(lambda each: each.requires_grad, model.parameters()):
            tensor += torch.randn_like(tensor) * 0.1
    model.save_pretrained(folder, save_embedding_layers=bool(vocab_size))
    return folder


def write_versions(root, base):
    """Write the adapters `one` and `two` in a folder, and `truncated`, whose weights are cut short."""
    for seed, name in enumerate(["one", "two"]):
        write_adapter(root / name, base, seed)
    weights = shutil.copytree(root / "one", root / "truncated") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return root


def in_peft(folder, base, vocab_size=None):
    """tokens -> [len(tokens), vocabulary], with the adapter unmerged"""
    model = in_transformers(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    model = peft.PeftModel.from_pretrained(model, folder).eval()
    return torch.no_grad()(lambda tokens: model(input_ids=torch.tensor([tokens])).logits[0])
