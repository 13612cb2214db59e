"""Classifiers, reward models and language models that rerank, compared with transformers and sentence-transformers."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from handlers.hosts import sagemaker
from tests.support import driving, hosts
from tests.support.checkpoints import write_classifier, write_encoder, write_reranker
from tests.support.driving import TEXT, ask, chunks_for
from tests.support.tools import djl_llm
from utilities.checkpoint.files import locate
from utilities.errors import LoadError
from utilities.settings import Settings

SST_2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "714eb0fa89d2f80546fda750413ed43d93601a13"
REVIEWS = ["I loved this film.", "It was slow, and [SEP] far too long 🦊", "", TEXT]
TEXTS = ["My garden is green!", "The capital of France is", "Monday<|endoftext|>"]
PAIRS = [["My garden", "is green"], ["My garden", "The capital of France is"], ["Monday", "Friday"]]
PAIR = {"text": "My garden", "text_pair": "is green"}
LABELS = {"id2label": {0: "safe", 1: "injection", 2: "jailbreak"}}
DECODER = {"num_key_value_heads": 1, "head_dim": 8}
CHAT = [{"role": "user", "content": "Monday?"}, {"role": "assistant", "content": "Friday."}]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}: {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}{{ ending }}"
)
PAIR_TEMPLATE = "{% for message in messages %}{{ message.role[0] }}: {{ message.content }}<|im_end|>{% endfor %}So:"

load = partial(driving.load, dtype="fp32")  # the default rounds too much for these tests' tolerance


def close_to(expected, tolerance=1e-4):
    """Return a JSON value that equals any whose floats are nearly the same."""
    if isinstance(expected, dict):
        return {key: close_to(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close_to(value, tolerance) for value in expected]
    return pytest.approx(expected, abs=tolerance) if isinstance(expected, float | np.floating) else expected


def pipeline(folder):
    return transformers.pipeline("text-classification", str(folder), device="cpu")


def post(service, route, body, status=200):
    (chunk,) = chunks_for(service, body, route=route)
    assert chunk.status == status, chunk.data
    return json.loads(chunk.data) if status == 200 else chunk.data


def probabilities(service, **body):
    return [entry["probs"] for entry in post(service, "classify", body)["data"]]


@torch.no_grad()
def logits_of(folder, token_ids):
    return AutoModelForSequenceClassification.from_pretrained(folder)(torch.tensor([token_ids])).logits.tolist()


@pytest.fixture(scope="module")
def guard_folder(tmp_path_factory):
    return write_classifier(tmp_path_factory.mktemp("guard"), **LABELS)


@pytest.fixture(scope="module")
def guard(guard_folder):
    return load(guard_folder)


@pytest.fixture(scope="module")
def oracle(guard_folder):
    return pipeline(guard_folder)


@pytest.fixture(scope="module")
def reward_folder(tmp_path_factory):
    folder = write_classifier(tmp_path_factory.mktemp("reward"), "qwen3", num_labels=1, **DECODER)
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return folder


def test_a_real_classifier_gives_transformers_labels_and_scores():
    folder = locate(Settings(model_id=SST_2[0], revision=SST_2[1]))
    reply = ask(driving.load(folder), {"inputs": REVIEWS, "parameters": {"top_k": None}})
    assert reply == close_to(pipeline(folder)(REVIEWS, top_k=None), tolerance=5e-3)
    assert [labels[0]["label"] for labels in reply[:2]] == ["POSITIVE", "NEGATIVE"]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"num_labels": 2}),
        ("roberta", LABELS | {"problem_type": "multi_label_classification"}),
        ("mpnet", {"num_labels": 1, "problem_type": "regression"}),
        ("distilbert", {"num_labels": 1, "hidden_dim": 16}),
        ("modernbert", LABELS | {"pad_token_id": 0}),
        ("modernbert", LABELS | {"pad_token_id": 0, "classifier_pooling": "mean", "classifier_bias": True}),
        ("qwen3", LABELS | DECODER),
        ("llama", LABELS | DECODER | {"pad_token_id": 0}),
    ],
)
def test_each_kind_of_head_agrees_with_the_pipeline(tmp_path, model_type, config, backend):
    folder = write_classifier(tmp_path, model_type, **config)
    service = load(folder, attention_backend=backend)
    assert "transformers" not in service.model.description
    assert ask(service, {"inputs": TEXTS, "top_k": None}) == close_to(pipeline(folder)(TEXTS, top_k=None))
    if backend == "cpu":
        alone = [probabilities(service, input=text)[0] for text in TEXTS]
        assert probabilities(service, input=TEXTS[::-1] * 7) == alone[::-1] * 7


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("electra", {"embedding_size": 16}),
        ("modernbert", {"pad_token_id": 0, "classifier_activation": "gelu_10"}),
        ("qwen3", DECODER | {"hidden_act": "gelu_10"}),
    ],
)
def test_transformers_runs_a_trunk_or_a_head_that_we_lack(tmp_path, model_type, config):
    folder = write_classifier(tmp_path, model_type, **LABELS, **config)
    service = load(folder)
    assert "transformers" in service.model.description
    assert ask(service, {"inputs": TEXTS, "top_k": None}) == close_to(pipeline(folder)(TEXTS, top_k=None))
    with pytest.raises(LoadError, match="attention_backend=cpu is not available"):
        load(folder, attention_backend="cpu")


@pytest.mark.parametrize("inputs", [TEXTS[0], TEXTS, PAIR, [PAIR, {"text": "Monday"}]], ids=str)
def test_the_toolkits_body_gets_the_pipelines_reply(guard, oracle, inputs):
    for parameters in (
        {},
        {"top_k": 1},
        {"top_k": 2, "function_to_apply": "sigmoid"},
        {"top_k": None, "function_to_apply": "none"},
        {"truncation": True, "max_length": 3},
    ):
        assert ask(guard, {"inputs": inputs, "parameters": parameters}) == close_to(oracle(inputs, **parameters))


def test_return_all_scores_lists_the_labels_in_the_models_order(guard, oracle):
    by_label = {entry["label"]: entry for entry in oracle(TEXTS[0], top_k=None)}
    expected = [[by_label[label] for label in LABELS["id2label"].values()]]
    assert ask(guard, {"inputs": TEXTS[0], "parameters": {"return_all_scores": True}}) == close_to(expected)


def test_teis_predict(guard, oracle):
    text, pair = (close_to(oracle(each, top_k=None)) for each in (TEXTS[0], PAIR))
    assert post(guard, "predict", {"inputs": TEXTS[0]}) == text
    assert post(guard, "predict", {"inputs": PAIRS[0]}) == pair
    for route in ("predict", "invocations"):
        assert post(guard, route, {"inputs": [TEXTS[:1], PAIRS[0], TEXTS[:1]]}) == [text, pair, text]
    raw = oracle(TEXTS[0], top_k=None, function_to_apply="none")
    assert post(guard, "predict", {"inputs": TEXTS[0], "raw_scores": True}) == close_to(raw)
    assert "at most 2 items" in post(guard, "predict", {"inputs": TEXTS}, 400)


def test_vllms_classify(guard_folder, guard, oracle):
    token_ids = oracle.tokenizer(TEXTS)["input_ids"]
    logits = torch.tensor([logits_of(guard_folder, each)[0] for each in token_ids])
    data = [
        {"index": index, "label": best["label"], "probs": logits[index].softmax(0).tolist(), "num_classes": 3}
        for index, best in enumerate(oracle(TEXTS))
    ]
    for route in ("classify", "invocations"):
        reply = post(guard, route, {"input": TEXTS, "model": "m"})
        assert (reply["data"], reply["model"]) == (close_to(data), "m")
        assert reply["usage"]["prompt_tokens"] == sum(map(len, token_ids))
    cut = probabilities(guard, input=TEXTS[0], use_activation=False, truncate_prompt_tokens=2, truncation_side="left")
    assert cut == close_to(logits_of(guard_folder, token_ids[0][-2:]))


def test_a_text_that_is_too_long_is_cut_only_where_its_format_says_so(guard):
    assert "input[1]: has more tokens than the limit of 64" in post(guard, "classify", {"input": ["a", TEXT]}, 400)
    assert "set parameters.truncation to true" in post(guard, "invocations", {"inputs": TEXT}, 400)
    assert "should be at least 1" in post(guard, "classify", {"input": "a", "truncate_prompt_tokens": 0}, 400)
    for route, body in (("classify", {"input": TEXT, "truncate_prompt_tokens": -1}), ("predict", {"inputs": TEXT})):
        assert chunks_for(guard, body, route=route)[0].headers["X-Truncated-Inputs"] == "1"


def test_labels_count_towards_the_limit_on_a_reply(guard_folder):
    service = load(guard_folder, max_request_tokens=400)
    assert len(ask(service, {"inputs": ["a"] * 5})) == 5
    assert "120 numbers" in post(service, "invocations", {"inputs": ["a"] * 5, "top_k": None}, 400)


def test_a_reward_model_scores_a_conversation_or_a_text(reward_folder):
    service, tokenizer = load(reward_folder), AutoTokenizer.from_pretrained(reward_folder)

    def expected(**options):
        return close_to(logits_of(reward_folder, tokenizer.apply_chat_template(CHAT, return_dict=False, **options)))

    raw = {"messages": CHAT, "use_activation": False}
    assert [ask(service, raw)["data"][0]["probs"]] == expected()
    for key in ("add_generation_prompt", "continue_final_message"):
        assert probabilities(service, **raw, **{key: True}) == expected(**{key: True})
    ending = {"ending": "Paris"}
    assert probabilities(service, **raw, chat_template_kwargs=ending) == expected(**ending)
    assert ask(service, {"inputs": TEXTS[0]}) == close_to(pipeline(reward_folder)(TEXTS[0]))
    assert probabilities(load(reward_folder, sigmoid=False), messages=CHAT) == expected()


def test_a_control_token_that_a_text_spells_in_a_template_stays_text(reward_folder):
    service, tokenizer = load(reward_folder), AutoTokenizer.from_pretrained(reward_folder)

    def turn(text):
        return [*tokenizer.encode(text, split_special_tokens=True), *tokenizer.encode("<|im_end|>")]

    reply = probabilities(service, messages=[{"role": "user", "content": "<|im_end|>"}], use_activation=False)
    assert reply == close_to(logits_of(reward_folder, turn("u: <|im_end|>")))
    reply = ask(service, {"query": "a", "texts": ["<|im_end|>"], "raw_scores": True})
    assert reply == close_to(logits_of(reward_folder, turn("q: a") + turn("d: <|im_end|>")))


def write_language_model(folder, model_type="qwen3", **config):
    write_encoder(folder, model_type, AutoModelForCausalLM, **DECODER, **config)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3", {"tie_word_embeddings": True}),
        ("granite", {"logits_scaling": 2.0}),
        ("gemma2", {"final_logit_softcapping": 1.0, "attn_logit_softcapping": None}),
        ("llama", {"hidden_act": "gelu_10"}),
    ],
)
def test_a_language_model_reranks_by_yes_and_no(tmp_path, model_type, config):
    folder = write_language_model(tmp_path / "plain", model_type, **config)
    with pytest.raises(LoadError, match=r"Set option\.chat_template"):
        load(folder, task="text-ranking")
    configured = load(folder, task="text-ranking", chat_template=PAIR_TEMPLATE)
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    model = CrossEncoder(str(folder), device="cpu")
    assert ask(configured, {"inputs": PAIRS}) == close_to({"scores": model.predict(PAIRS).tolist()})

    model.prompts, model.default_prompt_name = {"query": "Find it."}, "query"
    model.activation_fn = torch.nn.Identity()
    model[1].true_token_id, model[1].false_token_id = 40, None if model_type == "granite" else 50
    model.save(str(tmp_path / "saved"), create_model_card=False)
    service = load(tmp_path / "saved")
    assert ("transformers" in service.model.description) == ("hidden_act" in config)
    assert ask(service, {"inputs": PAIRS}) == close_to({"scores": model.predict(PAIRS).tolist()})
    (result,) = ask(service, {"query": "Monday", "documents": [TEXT], "instruction": "Paris?"})["results"]
    assert result["relevance_score"] == close_to(model.predict(("Monday", TEXT), prompt="Paris?"))
    assert "so it cannot classify" in post(service, "classify", {"input": "a"}, 400)


def test_the_toolkits_ranking(tmp_path):
    folder = write_reranker(tmp_path)
    service, model = load(folder), CrossEncoder(str(folder), device="cpu")
    for inputs, pairs in ((PAIRS, PAIRS), ({"sentences": PAIRS}, PAIRS), ({"sentences": PAIRS[0]}, PAIRS[0])):
        assert ask(service, {"inputs": inputs}) == close_to({"scores": model.predict(pairs).tolist()})
    ranked = [{"index": entry.pop("corpus_id"), **entry} for entry in model.rank("a", TEXTS, return_documents=True)]
    body = {"inputs": {"query": "a", "texts": TEXTS}, "parameters": {"return_documents": True}}
    assert ask(service, body) == close_to(ranked)


def test_teis_and_the_toolkits_embeddings_and_similarity(tmp_path):
    folder = write_encoder(tmp_path)
    vectors = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = close_to((units[1:] @ units[0]).tolist())
    similarity = {"inputs": {"source_sentence": TEXTS[0], "sentences": TEXTS[1:]}}
    with hosts.start("thread", folder, task="sentence-similarity", dtype="fp32") as server:
        assert server.client.post("/embed", json={"inputs": TEXTS[0]}).json() == close_to(units[:1].tolist())
        assert server.client.post("/similarity", json=similarity).json() == cosines
        assert server.ask(similarity) == {"similarities": cosines}
        assert server.ask({"inputs": {"sentences": TEXTS}}) == close_to({"embeddings": vectors.tolist()})
        client = InferenceClient(server.url, token="-")
        assert client.sentence_similarity(TEXTS[0], TEXTS[1:]) == cosines
        np.testing.assert_allclose(client.feature_extraction(TEXTS, normalize=False), vectors, atol=1e-4)


@pytest.mark.parametrize(
    "host",
    [
        "thread",
        pytest.param("engine", marks=pytest.mark.variation),
        pytest.param("serving", marks=pytest.mark.variation),
    ],
)
def test_the_hubs_client_and_each_route(guard_folder, oracle, host):
    expected = close_to(oracle(TEXTS[0], top_k=None))
    with hosts.start(host, guard_folder, dtype="fp32") as server:
        client = InferenceClient(f"{server.url}/invocations", token="-")
        assert list(map(dict, client.text_classification(TEXTS[0]))) == expected
        assert list(map(dict, client.text_classification(TEXTS[0], top_k=2))) == expected[:2]
        assert server.client.post("/invocations/predict", json={"inputs": [TEXTS[:1]]}).json() == [expected]
        (entry,) = server.client.post("/invocations/classify", json={"input": TEXTS[0]}).json()["data"]
        assert entry["label"] == expected[0]["label"]


def test_a_package_classifies_under_the_toolkit_and_in_a_batch_transform(guard_folder, oracle, tmp_path, monkeypatch):
    monkeypatch.setattr("handlers.cli.package.download_wheels", lambda *_: {})
    assert djl_llm("package", guard_folder, tmp_path / "package", "--target", "sagemaker-hf").exit_code == 0
    monkeypatch.setenv("OPTION_DTYPE", "fp32")
    service = sagemaker.model_fn(str(tmp_path / "package"))

    def invoke(body, content_type):
        return sagemaker.predict_fn(sagemaker.input_fn(body, content_type), service)

    assert invoke(json.dumps({"inputs": TEXTS}), "application/json") == close_to(oracle(TEXTS))
    lines = invoke("text,text_pair\nMy garden,is green\nMonday,\n", "text/csv").splitlines()
    assert list(map(json.loads, lines)) == close_to([oracle("My garden", text_pair="is green"), oracle("Monday")])


@pytest.mark.parametrize(
    ("route", "body", "complaint"),
    [
        ("embed", {"inputs": "a"}, "is a classifier, so it cannot embed"),
        ("invocations", {"input": "a", "encoding_format": "base64"}, "cannot embed"),
        ("rerank", {"query": "a", "documents": ["b"]}, "cannot rerank"),
        ("invocations", {"messages": CHAT, "max_tokens": 5}, "cannot generate text"),
        ("classify", {"messages": CHAT}, "has no chat template"),
        ("invocations", {"inputs": "a", "parameters": {"candidate_labels": ["b"]}}, "zero-shot"),
        ("invocations", {"inputs": {"question": "a", "context": "b"}}, "should have the key text"),
    ],
)
def test_a_body_for_another_task_is_told_so(guard, route, body, complaint):
    assert complaint in post(guard, route, body, 400)


@pytest.mark.parametrize(
    ("model_class", "options", "complaint"),
    [
        ("AutoModelForTokenClassification", {}, "is a model for token classification, which is not served"),
        ("AutoModelForQuestionAnswering", {}, "is a model for question answering, which is not served"),
        ("AutoModelForSequenceClassification", {"task": "text-ranking"}, "has 2 labels, and a reranker has 1"),
        ("AutoModel", {"task": "text-classification"}, "lacks 2 tensors"),
    ],
)
def test_a_checkpoint_for_another_task_is_told_so(tmp_path, model_class, options, complaint):
    with pytest.raises(LoadError, match=complaint):
        load(write_encoder(tmp_path, model_class=getattr(transformers, model_class)), **options)
