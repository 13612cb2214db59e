"""Chat templates, multimodal configs and the settings of sentence-transformers' files."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import driving, tokenizers
from tests.support.checkpoints import VOCAB_SIZE, randomised, write_encoder
from tests.support.driving import TEXT, ask
from utilities.errors import LoadError

QWEN3 = {"num_key_value_heads": 1, "head_dim": 8}
PAIRS = [("My garden", "is green"), ("My garden", "The capital of France is"), ("Monday", TEXT)]
TEXTS = ["My garden", "The capital of France is", TEXT]
FLAT = (
    "{% for message in messages %}{{ message.role[0] }}: {{ message.content }}\n{% endfor %}"
    "So{% if add_generation_prompt %} then{% endif %}:"
)
STRUCTURED = FLAT.replace("message.content", "message.content[0].text")
USERS_ONLY = "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}"
load = partial(driving.load, dtype="fp32")  # the default rounds too much for these tests' tolerances


def write_qwen3(folder, template, model_class=AutoModel, **changes):
    write_encoder(folder, "qwen3", model_class, **QWEN3, **changes)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def write_classifier(folder, template):
    return write_qwen3(folder, template, AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)


def update(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def vectors(service, **options):
    return [entry["embedding"] for entry in ask(service, {"input": TEXTS, **options})["data"]]


def scores(service):
    return np.ravel(ask(service, [{"text": query, "text_pair": text} for query, text in PAIRS]))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    modules = [Transformer(str(write_encoder(folder / "base"))), Pooling(32)]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.mark.parametrize("template", [FLAT, STRUCTURED], ids=["flat", "structured"])
def test_a_rerankers_template_is_used_and_keeps_its_ending(tmp_path, template):
    folder = write_classifier(tmp_path / "plain", template)
    model = CrossEncoder(str(folder), device="cpu")
    np.testing.assert_allclose(scores(load(folder)), model.predict(PAIRS), atol=1e-4)

    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.save(str(tmp_path / "saved"), create_model_card=False)
    np.testing.assert_allclose(scores(load(tmp_path / "saved")), model.predict(PAIRS), atol=1e-4)
    (tmp_path / "saved/chat_template.jinja").write_text(USERS_ONLY)
    with pytest.raises(LoadError, match="none that writes query and document messages"):
        load(tmp_path / "saved")


def test_a_chat_models_template_that_would_drop_the_pair_is_not_used(tmp_path):
    expected = CrossEncoder(str(write_classifier(tmp_path, None)), device="cpu").predict(PAIRS)
    (tmp_path / "chat_template.jinja").write_text(USERS_ONLY)
    np.testing.assert_allclose(scores(load(tmp_path)), expected, atol=1e-4)


def test_an_embedders_template_is_used_only_if_its_settings_say_so(tmp_path):
    modules = [Transformer(str(write_qwen3(tmp_path / "base", FLAT))), Pooling(32, "lasttoken")]
    model = SentenceTransformer(modules=modules, device="cpu", prompts={"query": "Find it."})
    model.save(str(tmp_path / "saved"), create_model_card=False)
    templated = model.encode(TEXTS, prompt_name="query")
    np.testing.assert_allclose(vectors(load(tmp_path / "saved"), prompt_name="query"), templated, atol=1e-4)

    (tmp_path / "saved/sentence_bert_config.json").unlink()
    plain = SentenceTransformer(str(tmp_path / "saved"), device="cpu").encode(TEXTS, prompt_name="query")
    assert not np.allclose(plain, templated, atol=1e-2)
    np.testing.assert_allclose(vectors(load(tmp_path / "saved"), prompt_name="query"), plain, atol=1e-4)


def test_a_plain_language_model_is_pooled_at_its_last_token(tmp_path):
    folder = write_qwen3(tmp_path, FLAT, AutoModelForCausalLM)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(load(folder, task="text-embedding")), expected, atol=1e-4)


def test_attention_in_both_directions_is_used(tmp_path):
    folder = write_qwen3(tmp_path, None)
    causal = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    update(folder / "config.json", is_causal=False)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    if np.allclose(expected, causal):
        pytest.skip("This version of transformers ignores the setting")
    np.testing.assert_allclose(vectors(load(folder, task="text-embedding")), expected, atol=1e-4)


SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 48}
MULTIMODAL = {
    "qwen3_vl": {
        "text_config": SIZES | {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
        | {"out_hidden_size": 32, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
    },
    "embedding_gemma2": {
        "text_config": SIZES
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "embedding_dim": 24, "sliding_window": 8}
        | {"layer_types": ["sliding_attention", "full_attention"]},
    },
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_model_embeds_text(tmp_path, saved, model_type):
    """sentence-transformers needs torchvision for these, so the model is called directly, on one text at a time."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {model_type}")
    folder = shutil.copytree(saved, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "special*"))
    model = AutoModel.from_config(AutoConfig.for_model(model_type, **MULTIMODAL[model_type])).eval()
    model.load_state_dict(randomised({name: each.shape for name, each in model.named_parameters()}), strict=False)
    model.save_pretrained(folder)
    tokenizers.save(tokenizers.byte_level, folder)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = ("<|endoftext|>", backend.token_to_id("<|endoftext|>"))
    backend.post_processor = processors.TemplateProcessing(single=f"$A {end[0]}", special_tokens=[end])
    backend.save(str(folder / "tokenizer.json"))

    @torch.no_grad()
    def pooled(text):
        token_ids = backend.encode(text).ids
        return model(input_ids=torch.tensor([[*token_ids[:-1][:47], end[1]]])).last_hidden_state[0].mean(0)

    np.testing.assert_allclose(vectors(load(folder)), [pooled(text) for text in TEXTS], atol=1e-4)

    (folder / "chat_template.jinja").write_text(STRUCTURED)
    update(folder / "sentence_bert_config.json", modality_config={"message": {"format": "structured"}})
    np.testing.assert_allclose(vectors(load(folder))[0], pooled("u: My garden\nSo:"), atol=1e-4)


def test_an_early_versions_settings_file_is_read(tmp_path, saved):
    folder = shutil.copytree(saved, tmp_path / "model")
    (folder / "sentence_bert_config.json").unlink()
    update(folder / "sentence_roberta_config.json", max_seq_length=5, do_lower_case=True)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(vectors(load(folder)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [
        ("sentence_bert_config.json", {"query_length": 8}, "sets query_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 8}}}, "sets text"),
        ("sentence_bert_config.json", {"processing_kwargs": {"chat_template": {"restore_suffix": False}}}, "suffix"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "attentions"}}}, "output"),
        ("sentence_bert_config.json", {"modality_config": {"image": {}}}, "takes no text"),
        ("config_sentence_transformers.json", {"query_prefix": "[Q]"}, "sets query_prefix"),
        ("config_sentence_transformers.json", {"default_prompt_name": "title"}, "no prompt 'title'"),
        ("config_sentence_transformers.json", {"requirements": {"pytorch": ">=99"}}, "requires torch>=99"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "sets pooling_mode_median"),
    ],
)
def test_a_setting_that_we_would_not_follow_is_refused(tmp_path, saved, file, changes, complaint):
    folder = shutil.copytree(saved, tmp_path / "model")
    update(folder / file, **changes)
    with pytest.raises(LoadError, match=complaint):
        load(folder)


@pytest.mark.parametrize(
    ("index", "changes", "complaint"),
    [
        (0, {"type": "custom_st.Transformer"}, "got custom_st.Transformer"),
        (1, {"type": "custom_st.Pooling"}, "should hold a Pooling module"),
        (1, {"path": "../pooling"}, "outside its folder"),
    ],
)
def test_a_module_of_other_code_or_from_another_folder_is_refused(tmp_path, saved, index, changes, complaint):
    folder = shutil.copytree(saved, tmp_path / "model")
    shutil.copytree(folder / "1_Pooling", tmp_path / "pooling")
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= changes
    (folder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(LoadError, match=complaint):
        load(folder)


def test_a_length_with_no_room_for_a_text_is_refused(tmp_path, saved):
    folder = shutil.copytree(saved, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    end = (tokenizer.eos_token, tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(end, end)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    with pytest.raises(LoadError, match="max_model_len should be at least 3"):
        load(folder, max_model_len=2)
