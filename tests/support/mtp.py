"""Tiny checkpoints with a head for multi-token prediction, and transformers' own implementation of that head."""

from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, modeling_layers

from tests.support.checkpoints import NEWER_FAMILIES, randomised
from tests.support.hybrids import HYBRIDS, write_hybrid
from tests.support.saving import rewrite_tensors
from utilities.engine import draft_model

ONE_HEAD = {"num_nextn_predict_layers": 1}
ENDS_IN_ATTENTION = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}  # as published
QWEN_NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
LIKE_QWEN = (QWEN_NAMES, {"model.layers.1.": "mtp.layers.0."})
# Each family's config, its head's modules outside the layers, and the model's layers that the head's are shaped like.
WITH_HEADS = {
    "qwen3_5": (HYBRIDS["qwen3_5"] | ENDS_IN_ATTENTION, *LIKE_QWEN),
    "qwen3_5_moe": (HYBRIDS["qwen3_5_moe"] | ENDS_IN_ATTENTION, *LIKE_QWEN),
    "qwen3_next": (HYBRIDS["qwen3_next"] | ENDS_IN_ATTENTION, *LIKE_QWEN),
    "mellum": (NEWER_FAMILIES["mellum"] | ONE_HEAD, *LIKE_QWEN),
    "glm4_moe": (
        NEWER_FAMILIES["glm4_moe"] | ONE_HEAD,
        [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")],
        {"model.layers.1.": "model.layers.2."},
    ),
    "nemotron_h": (
        HYBRIDS["nemotron_h"] | ONE_HEAD | {"mtp_hybrid_override_pattern": "*E"},
        [f"mtp.layers.{name}" for name in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")],
        {"backbone.layers.2.": "mtp.layers.0.", "backbone.layers.1.": "mtp.layers.1."},
    ),
}


def write_with_head(folder, family, **changes):
    """Write a checkpoint whose head is random, and so almost always wrong."""
    config, names, layers = WITH_HEADS[family]
    config = config | changes
    hidden = config["hidden_size"]

    def add_head(tensors):
        shapes = {f"{name}.weight": [hidden] for name in names} | {f"{names[2]}.weight": [hidden, 2 * hidden]}
        for old, new in layers.items():
            shapes |= {name.replace(old, new): each.shape for name, each in tensors.items() if old in name}
        return tensors | randomised(shapes)

    return rewrite_tensors(write_hybrid(folder, config), add_head)


def write_with_good_head(folder):
    """Write a Qwen3.5 that is sure of its tokens, and whose head is mostly right.

    The blocks add little, so each token follows mostly from the embedding of the last, which the head passes on.
    """

    def align(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                tensor *= 0.002
        hidden = len(tensors["model.norm.weight"])
        tensors["lm_head.weight"] *= 12
        tensors["mtp.norm.weight"] = tensors["model.norm.weight"].clone()
        tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
        tensors["mtp.fc.weight"] = torch.eye(hidden, 2 * hidden) + 0.01 * tensors["mtp.fc.weight"]
        return tensors

    return rewrite_tensors(write_with_head(folder, "qwen3_5"), align)


def record_guesses(service, monkeypatch):
    """Have the head guess at every step. Return the guesses and their logits, by the tokens that were known."""
    head, guesses = service.engine.draft_model, defaultdict(list)
    forward, guess, last = head._forward, head.guess, []

    def keep_logits(batch):
        last[:] = [forward(batch).float().clone()]
        return last[0]

    def keep_guess(tokens, start, sequence, *others):
        result = guess(tokens, start, sequence, *others)
        guesses[tuple(sequence.real.tokens)].append((result.token, last[0]))
        return result

    head._forward, head.guess, head.cost = keep_logits, keep_guess, 0
    monkeypatch.setattr(draft_model, "MIN_CONFIDENCE", 1e-30)
    return guesses


def head_in_transformers(folder, family):
    """Return a function from known tokens and guesses to the head's logits after the former, and after each guess."""
    if not hasattr(modeling_layers, "MtpModel"):
        pytest.skip("This transformers has no multi-token prediction")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    run_head = _nemotron_head(model, folder) if family == "nemotron_h" else _usual_head(model, family)

    @torch.no_grad()
    def logits(tokens, guesses):
        hidden = model.base_model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(guesses) + 1):
            inputs = torch.tensor([[*tokens[1:], *guesses[:count]]])
            hidden = torch.cat([hidden, run_head(inputs, hidden)[:, -1:]], dim=1)
        return model.lm_head(hidden[0, len(tokens) - 1 :])

    return logits


def _usual_head(model, family):
    if family.startswith("qwen"):  # transformers knows their tensors' names from Mellum, but not that they have a head
        model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"]})
    elif family == "glm4_moe":  # it lists only the layers that the published sizes have there
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    head = modeling_layers.MtpModel.from_pretrained(model).eval()
    return lambda inputs, hidden: head.forward_layer(0, hidden, 1 + torch.arange(inputs.shape[1])[None], None, inputs)


def _nemotron_head(model, folder):
    """transformers has no head for Nemotron, so its usual one gets Nemotron's own two blocks, as in vLLM."""
    stored = {name: each for name, each in load_file(folder / "model.safetensors").items() if name.startswith("mtp.")}
    for part in ("up_proj", "down_proj"):
        names = (f"mtp.layers.1.mixer.experts.{expert}.{part}.weight" for expert in range(6))
        stored[f"mtp.layers.1.mixer.experts.{part}"] = torch.stack([stored.pop(name) for name in names])

    class Blocks(torch.nn.ModuleList):
        def __init__(self, config, _):
            super().__init__([type(model.base_model.layers[0])(config, index) for index in (2, 1)])

        def forward(self, hidden, attention_mask, **_):
            return self[1](self[0](hidden, attention_mask=attention_mask))

    model.config.rms_norm_eps = model.config.layer_norm_epsilon
    layer = modeling_layers.MtpLayer(model.config, Blocks, type(model.base_model.norm_f), 0).eval()
    own = dict(zip(WITH_HEADS["nemotron_h"][1], ("enorm", "hnorm", "eh_proj", "post_norm"), strict=True))
    state = {f"{new}.weight": stored.pop(f"{old}.weight") for old, new in own.items()}
    layer.load_state_dict(state | {name.replace("mtp.layers", "mtp_block"): each for name, each in stored.items()})

    def run(inputs, hidden):
        mask = torch.full((inputs.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        return layer(model.get_input_embeddings()(inputs), hidden, None, mask, None, None)

    return run
