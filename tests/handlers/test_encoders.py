"""Encoders, and decoders used as embedders, on our trunk: compared with transformers, one text at a time."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM

from handlers.cli.diagnosis import diagnose
from tests.support.checkpoints import VOCAB_SIZE, write_encoder
from tests.support.driving import load, random_prompt
from tests.support.tools import variation
from utilities.engine.runners.pooling import TrunkRunner
from utilities.errors import LoadError, RequestError
from utilities.types import PoolingRequest, Text

DECODER = {"num_key_value_heads": 1, "head_dim": 16}
NO_SPECIAL_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
CONFIGS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"pad_token_id": 3, "type_vocab_size": 1},
    "camembert": {"type_vocab_size": 1},
    "distilbert": {"hidden_dim": 24},
    "mpnet": {},
    "modernbert": NO_SPECIAL_TOKENS | {"local_attention": 8, "global_attn_every_n_layers": 2, "norm_bias": True},
    "qwen3": DECODER,
    "mixtral": DECODER | {"num_local_experts": 4},
    "gemma3_text": DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 8, "query_pre_attn_scalar": 16}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}


def write(folder, model_type, model_class=AutoModel, **changes):
    config = {"num_hidden_layers": 2, "max_position_embeddings": 160} | CONFIGS[model_type] | changes
    return write_encoder(folder, model_type, model_class, **config)


def texts_for(model_type):
    """The longest reaches MPNet's last bucket. The second has RoBERTa's padding tokens, as a user can type them."""
    prompts = [list(random_prompt(140)), [5, 1, 3, 9, 1, 7], [8]]
    return [Text(ids, [at % 3 // 2 for at in range(len(ids))] if model_type == "bert" else ()) for ids in prompts]


def load_embedder(folder, pooling="weightedmean", **options):
    return load(folder, task="text-embedding", pooling=pooling, **options)


def pool(service, texts):
    engine, events = service.model.engine, []
    engine.add(PoolingRequest(texts=texts))
    while not engine.idle:
        events += engine.step()
    (event,) = events
    return event.vectors


@torch.no_grad()
def expected_vectors(folder, texts):
    model, vectors = AutoModel.from_pretrained(folder, attn_implementation="eager").float(), []
    for token_ids, type_ids, _ in texts:
        types = {"token_type_ids": torch.tensor([type_ids])} if type_ids else {}
        states = model(torch.tensor([token_ids]), **types).last_hidden_state[0]
        vectors.append(np.average(states, axis=0, weights=range(1, len(states) + 1)))
    return np.stack(vectors)


@pytest.mark.parametrize("model_type", [variation(each) if each == "camembert" else each for each in CONFIGS])
def test_each_family_agrees_with_transformers(tmp_path, model_type, backend):
    """A step is shorter than the longest text, which a causal model then takes in chunks."""
    folder, texts = write(tmp_path, model_type), texts_for(model_type)
    service = load_embedder(folder, attention_backend=backend, dtype="fp32", max_rolling_batch_prefill_tokens=50)
    assert isinstance(service.model.engine.runner, TrunkRunner)
    np.testing.assert_allclose(pool(service, texts), expected_vectors(folder, texts), atol=2e-5)


@pytest.mark.parametrize("model_type", ["mpnet", *map(variation, ["bert", "modernbert"])])
def test_on_triton(tmp_path, model_type, no_self_check):
    """The default type is the checkpoint's fp32, because real models' activations can overflow fp16."""
    pytest.importorskip("triton")
    folder, texts = write(tmp_path, model_type), texts_for(model_type)[1:]
    limits = {"max_model_len": 8, "max_rolling_batch_prefill_tokens": 4, "max_rolling_batch_size": 2}
    service = load_embedder(folder, attention_backend="triton", **limits)
    np.testing.assert_allclose(pool(service, texts), expected_vectors(folder, texts), atol=1e-4)


@pytest.mark.parametrize(("quantize", "error"), [({}, 2e-3), ({"quantize": "int8"}, 0.1)], ids=["default", "int8"])
@pytest.mark.parametrize("model_type", ["mpnet", "qwen3"])
def test_a_text_has_the_same_bits_in_any_batch(tmp_path, cpp, model_type, quantize, error):
    folder, texts = write(tmp_path, model_type), texts_for(model_type)
    service = load_embedder(folder, max_rolling_batch_prefill_tokens=50, **quantize)
    assert ("int8" in service.model.description) == bool(quantize)
    together = pool(service, [*texts[::-1], *texts])[len(texts) :]
    np.testing.assert_array_equal(together, [pool(service, [text])[0] for text in texts])
    np.testing.assert_allclose(together, expected_vectors(folder, texts), atol=error)


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert"])
def test_the_head_that_a_checkpoint_was_trained_with_is_left_out(tmp_path, model_type):
    folder, texts = write(tmp_path, model_type, AutoModelForMaskedLM), texts_for(model_type)
    service = load_embedder(folder, dtype="fp32")
    assert isinstance(service.model.engine.runner, TrunkRunner)
    np.testing.assert_allclose(pool(service, texts), expected_vectors(folder, texts), atol=2e-5)


def test_norms_with_tensorflows_names_are_read(tmp_path):
    folder, texts = write(tmp_path, "bert"), texts_for("bert")
    expected, file = expected_vectors(folder, texts), folder / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(tensors | {"embeddings.position_ids": torch.arange(160)[None]}, file)
    service = load_embedder(folder, dtype="fp32")
    assert isinstance(service.model.engine.runner, TrunkRunner)
    np.testing.assert_allclose(pool(service, texts), expected, atol=2e-5)


def test_without_a_compiler_a_bf16_checkpoint_is_computed_in_fp32(tmp_path):
    folder, texts = write(tmp_path, "qwen3"), texts_for("qwen3")
    AutoModel.from_pretrained(folder).bfloat16().save_pretrained(folder)
    service = load_embedder(folder, attention_backend="torch")
    np.testing.assert_allclose(pool(service, texts), expected_vectors(folder, texts), atol=2e-5)


def test_a_mixture_of_experts_is_not_rounded(tmp_path, cpp):
    folder, texts = write(tmp_path, "mixtral"), texts_for("mixtral")
    np.testing.assert_allclose(pool(load_embedder(folder), texts), expected_vectors(folder, texts), atol=2e-5)


def test_a_text_that_is_not_finite_spoils_no_other(tmp_path, backend):
    """The others share its step, and then reuse its pages."""
    folder, texts = write(tmp_path, "bert"), [Text([5, 6, 7]), Text([8] * 21)]
    model = AutoModel.from_pretrained(folder)
    model.get_input_embeddings().weight.data[9] = torch.nan
    model.save_pretrained(folder)
    service = load_embedder(folder, attention_backend=backend)
    spoiled, *beside = pool(service, [Text([9] * 150), *texts])
    assert np.isnan(spoiled).all()
    for vectors in (beside, pool(service, texts)):
        np.testing.assert_allclose(vectors, expected_vectors(folder, texts), atol=2e-3, equal_nan=False)


def test_what_a_family_lacks_is_left_to_transformers_with_its_matrices_on_our_kernels(tmp_path, cpp, caplog):
    folder = write(tmp_path, "bert", hidden_act="gelu_10", hidden_size=64, intermediate_size=64)
    service, texts = load_embedder(folder), texts_for("bert")
    assert "Using transformers, which is slower: the config sets its activation to 'gelu_10'" in caplog.text
    assert "BertModel on the C++" in service.model.description
    np.testing.assert_allclose(pool(service, texts), expected_vectors(folder, texts), atol=2e-3)
    with pytest.raises(LoadError, match=r"attention_backend=cpu is not available.*gelu_10"):
        load_embedder(folder, attention_backend="cpu")


def test_a_text_that_is_outside_the_tables_never_reaches_the_kernels(tmp_path):
    service = load_embedder(write(tmp_path, "bert"))
    for text in (Text([]), Text([1] * 161), Text([VOCAB_SIZE]), Text([-1]), Text([1], [2])):
        with pytest.raises(RequestError, match="that the model lacks"):
            pool(service, [Text([1]), text])


def test_the_doctor_names_the_back_end_or_the_reason_for_transformers(tmp_path, cpp):
    def backend_of(folder):
        return diagnose({"model_id": str(folder), "task": "text-embedding", "device_id": "-1"})["backend"]

    assert backend_of(write(tmp_path / "tuned", "bert"))["name"] == "cpu"
    assert "'electra'" in backend_of(write_encoder(tmp_path / "other", "electra"))["why"]
