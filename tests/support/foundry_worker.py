"""Runs llm-foundry's own MPT for tests/support/foundry.py, in .venv-foundry.

It reads pickled calls of its functions from stdin, and writes each one's pickled result to stdout.
"""

import inspect
import pickle
import sys
import traceback
import warnings
from importlib.metadata import EntryPoints
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import catalogue
import torch
from safetensors.torch import load_file


def import_foundry():
    """Import the model without the rest of llm-foundry, which needs a whole training stack."""
    root = Path(find_spec("llmfoundry").origin).parent
    for name in ("llmfoundry", "llmfoundry.utils", "llmfoundry.models"):
        sys.modules[name] = ModuleType(name)  # so that its __init__.py does not run
        sys.modules[name].__path__ = [str(root.parent.joinpath(*name.split(".")))]
    # The model's file takes these two names from Composer, for its training wrapper alone.
    sys.modules["composer.models"] = SimpleNamespace(HuggingFaceModel=object)
    sys.modules["composer.utils"] = SimpleNamespace(dist=None)

    # Its registries would search every installed package for plug-ins at each lookup, which is most of a test's time.
    catalogue.AVAILABLE_ENTRY_POINTS = EntryPoints()

    from llmfoundry.models import mpt

    return mpt


def tensor_shapes(config):
    model = mpt.MPTForCausalLM(mpt.MPTConfig(**config))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def save(config, weights, folder):
    model = mpt.MPTForCausalLM(mpt.MPTConfig(**config))
    model.load_state_dict(weights)
    model.save_pretrained(folder)


@torch.no_grad()
def logits(folder, tokens):
    """Return the logits of one whole forward pass in fp32, as in training."""
    model = mpt.MPTForCausalLM(mpt.MPTConfig.from_pretrained(folder)).eval()
    model.load_state_dict(load_file(Path(folder, "model.safetensors")))
    return model(torch.tensor([tokens])).logits[0]


def config_keys():
    """Return the path of every key that the config declares, or that the layers take from its sections."""
    from llmfoundry.models.layers.attention import GroupedQueryAttention
    from llmfoundry.models.layers.ffn import build_mptglu, build_mptmlp

    def parameters(function):
        return set(inspect.signature(function).parameters) - {"kwargs"}

    def paths(section, prefix):
        for key, value in section.items():
            yield from paths(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    config = mpt.MPTConfig()
    sections = {name: getattr(config, name) for name in ("attn_config", "ffn_config", "fc_type")}
    keys = {*paths(sections, ""), *paths(config.allowed_block_overrides, "block_overrides.")}
    keys |= parameters(mpt.MPTConfig) - sections.keys()
    set_by_the_block = {"d_model", "n_heads", "head_dim", "expansion_ratio", "fc_type", "device", "bias"}
    attention = parameters(GroupedQueryAttention) - set_by_the_block - {"attention_bias", *config.attn_config}
    ffn = (parameters(build_mptmlp) | parameters(build_mptglu)) - set_by_the_block
    return keys | {f"attn_config.{key}" for key in attention} | {f"ffn_config.{key}" for key in ffn}


def serve(calls, results):
    while calls.peek(1):
        function, arguments = pickle.load(calls)
        try:
            outcome = globals()[function](*arguments), None
        except Exception:
            outcome = None, traceback.format_exc()
        pickle.dump(outcome, results)
        results.flush()


if __name__ == "__main__":
    results, sys.stdout = sys.stdout.buffer, sys.stderr  # whatever is printed must stay out of the results
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    mpt = import_foundry()
    serve(sys.stdin.buffer, results)
