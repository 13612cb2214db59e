"""Models that a `LayerSpec` cannot describe: layers of other sizes and other blocks, and other heads."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import peft
import pytest
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from handlers.llama import LlamaService, llama_spec
from tests.support.checkpoints import llama_config, randomised, write, write_llama
from tests.support.driving import divergence, divergence_from, load, random_prompt, trace
from tests.support.ranks import LIMITS, on_threads
from utilities.checkpoint.reader import Checkpoint
from utilities.errors import LoadError
from utilities.kernels.batch import Batch, BatchEntry, StepLimits
from utilities.kernels.interface import Attention
from utilities.kernels.reference import TorchBackend
from utilities.loading.self_check import check_backend
from utilities.model.blocks.mlp import MlpBlock
from utilities.model.heads.base import Head
from utilities.model.loading import assemble_decoder
from utilities.model.modules import Axis, MatrixParameter
from utilities.model.parameters import weight_bytes
from utilities.model.spec import LayerSpec
from utilities.model.weights import StoredWeights, match_checkpoint

PROMPTS = [random_prompt(length, seed=length) for length in (45, 1, 9)]
LLAMA = llama_spec(LlamaConfig(**llama_config()))
# What each layer changes in the config, and which blocks it has.
LAYERS = [
    ({}, ["attention", "mlp"]),
    ({"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 52}, ["attention", "mlp"]),
    ({"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 40}, ["attention"]),
    ({"intermediate_size": 130}, ["mlp with gains"]),
]
UNEVEN = llama_config(num_hidden_layers=len(LAYERS), head_dim=12)


class MlpWithGains(MlpBlock):
    """A new kind of block, with a tensor that is stored as a convolution's is."""

    def parameters(self, scope):
        gains = scope.tensor("model.layers.{}.mlp.gains", Axis.split_evenly(self.size), Axis(1), Axis(1))
        return super().parameters(scope) | {"gains": gains}

    def project(self, ops, parameters, x, **epilogue):
        inner = parameters["up"](ops, x, activation=self.activation)
        return parameters["down"](ops, ops.call_torch(parameters["gains"].flatten().mul, inner), **epilogue)


def uneven_spec(service, checkpoint):
    layers = []
    for changes, kept in LAYERS:
        attention, mlp = llama_spec(LlamaConfig(**checkpoint.config | changes)).blocks[0]
        blocks = {"attention": attention, "mlp": mlp, "mlp with gains": MlpWithGains(**vars(mlp))}
        layers.append([blocks[name] for name in kept])
    return replace(llama_spec(LlamaConfig(**checkpoint.config)), layers=layers)


class NoAttention(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


class NoMlp(torch.nn.Module):
    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


def use_own_rope(rope, layer, arguments, keywords):
    return arguments, keywords | {"position_embeddings": rope(arguments[0], keywords["position_ids"])}


def randomise(model):
    weights = randomised({name: tensor.shape for name, tensor in model.named_parameters()})
    model.load_state_dict(weights)
    return weights


def oracle(model):
    return torch.no_grad()(lambda tokens: model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0])


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """A model that is put together from transformers' layers. It is saved in `tmp_path`."""
    model = LlamaForCausalLM(LlamaConfig(**UNEVEN, attn_implementation="eager")).eval()
    for index, (changes, kept) in enumerate(LAYERS):
        config = deepcopy(model.config)
        config.update(changes)
        layer = model.model.layers[index] = LlamaDecoderLayer(config, index)
        layer.register_forward_pre_hook(partial(use_own_rope, LlamaRotaryEmbedding(config)), with_kwargs=True)
        if "attention" not in kept:
            layer.input_layernorm, layer.self_attn = torch.nn.Identity(), NoAttention()
        if "mlp with gains" in kept:
            gains = layer.mlp.gains = torch.nn.Parameter(torch.empty(config.intermediate_size, 1, 1))
            layer.mlp.act_fn.register_forward_hook(lambda _, __, output, gains=gains: output * gains.flatten())
        elif "mlp" not in kept:
            layer.post_attention_layernorm, layer.mlp = torch.nn.Identity(), NoMlp()
    write(tmp_path, UNEVEN, randomise(model))
    monkeypatch.setattr(LlamaService, "decoder_spec", uneven_spec)
    return model


def test_layers_may_differ_in_their_sizes_and_their_blocks(tmp_path, uneven, any_backend):
    service = load(tmp_path, **LIMITS | any_backend)
    assert divergence_from(oracle(uneven), service, PROMPTS) < 1e-8
    assert weight_bytes(service.spec, torch.float32.itemsize) == 4 * uneven.num_parameters()


def test_shards_and_adapters_follow_each_layers_sizes(tmp_path, uneven, monkeypatch):
    lora = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(uneven, lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with on_threads(monkeypatch, tmp_path, 2) as service:
        service.adapters.begin("a", tmp_path / "adapter").result()
        for tokens, logits in trace(service, PROMPTS, 3, ["a"] * len(PROMPTS)):
            assert divergence(oracle(adapted)(tokens[:-1])[-3:], logits) < 1e-8


@dataclass(frozen=True)
class Classifier(Head):
    labels: int
    bias: bool

    def parameters(self, scope):
        return {"score": MatrixParameter([scope.linear("score", Axis(self.labels), scope.hidden, self.bias)])}

    def forward(self, ops, parameters, hidden):
        return parameters["score"](ops, hidden)


@pytest.mark.parametrize(
    ("architecture", "bias", "rows"),
    [("LlamaForSequenceClassification", False, 1), ("LlamaForTokenClassification", True, len(PROMPTS[2]))],
)
def test_a_trunk_takes_another_head(tmp_path, tiny_mpt, backend, architecture, bias, rows):
    model = getattr(transformers, architecture)(LlamaConfig(**llama_config(), num_labels=5)).eval()
    checkpoint = Checkpoint(write(tmp_path, llama_config(), randomise(model)))
    spec = match_checkpoint(replace(LLAMA, head=Classifier(5, bias)), checkpoint)
    kernels = load(tiny_mpt, attention_backend=backend, **LIMITS).backend
    decoder = assemble_decoder(StoredWeights(checkpoint, spec), spec, kernels)
    cache = kernels.new_cache(spec.caches, 2)
    step = kernels.compile(partial(decoder.forward, cache=cache), StepLimits(tokens=64, sequences=1, pages=2))
    scores = step(Batch.of([BatchEntry(PROMPTS[2], 0, [1], sampled=rows)]))
    torch.testing.assert_close(scores, oracle(model)(PROMPTS[2]).view(-1, 5), atol=1e-4, rtol=1e-4)


def test_only_a_language_models_head_generates_text(tmp_path):
    class Classifying(LlamaService):
        def decoder_spec(self, checkpoint):
            return replace(LLAMA, head=Classifier(5, bias=False))

    with pytest.raises(LoadError, match="Classifier does not score the vocabulary"):
        Classifying().initialize({"model_id": write_llama(tmp_path)})


def layer(kv_heads=2, window=None, reads=None):
    return LayerSpec(Attention(4, kv_heads, 8, 1.0, window), kv_cache_from=reads)


def test_a_shared_cache_has_the_widest_window_of_its_readers():
    layers = [layer(2, 5), layer(1, 5), layer(4, 7), layer(2, 9, reads=0), layer(1, reads=1), layer(4, 3, reads=2)]
    caches = replace(LLAMA, layers=layers).caches
    assert [(cache.kv_heads, cache.window) for cache in caches] == [(2, 9), (1, None), (4, 7)]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "at least 1 layer"),
        ([layer(reads=0)], "layer 0 can reuse only an earlier layer"),
        ([layer(2), layer(1, reads=0)], "share a KV cache should have heads of the same shape"),
    ],
)
def test_layers_that_do_not_fit_together_are_refused(layers, message):
    with pytest.raises(LoadError, match=message):
        replace(LLAMA, layers=layers)


def test_the_self_check_runs_each_kind_of_layer_and_one_more(monkeypatch):
    checked = []

    def note_and_assemble(weights, spec, backend):
        checked.append([(mixer.attention.kv_heads, mixer.cache_from) for mixer in spec.mixers])
        return assemble_decoder(weights, spec, backend)

    monkeypatch.setattr("utilities.loading.self_check.assemble_decoder", note_and_assemble)
    layers = [layer(2), layer(2), layer(1), layer(1, reads=2), layer(1), layer(1, reads=4)]
    check_backend(TorchBackend(torch.device("cpu"), torch.float32), replace(LLAMA, layers=layers))
    assert checked[0] == [(2, None), (1, None), (1, 1), (1, 1)]
