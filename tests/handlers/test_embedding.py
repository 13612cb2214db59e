"""Embedding and reranking, compared with sentence-transformers."""

import base64
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import numpy as np
import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from tokenizers import Tokenizer

from handlers import LLM, EmbeddingService
from handlers.hosts import sagemaker
from tests.support import driving, hosts
from tests.support.checkpoints import write_encoder, write_reranker
from tests.support.driving import TEXT, ask, chunks_for
from tests.support.tools import djl_llm
from utilities.checkpoint.files import locate
from utilities.embedding.tokenizing import InputTokenizer, TextOptions
from utilities.errors import LoadError
from utilities.settings import Settings
from utilities.types import RawRequest

MINILM = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
E5 = "intfloat/e5-small-v2", "ffb93f3bd4047442299a41ebb6fa998a38507c52"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a"
TEXTS = ["Paris is in France.", "", "  A 🦊 ate 鱼, [SEP] TODAY\n", TEXT, TEXT * 5]
SPACED = "Invoice" + " " * 20_000 + "The payment is due on Monday."
QUERY = "Where is Paris?"
load = partial(driving.load, dtype="fp32")  # the default rounds too much for these tests' tolerances


def download(model):
    return locate(Settings(model_id=model[0], revision=model[1]))


@pytest.fixture(scope="module")
def embedder():
    return driving.load(download(MINILM))


@pytest.fixture(scope="module")
def reranker():
    return driving.load(download(MS_MARCO))


@pytest.fixture(scope="module")
def short_tokenizers(reranker):
    """Ours and the tokenizers library's own, for an even and an odd length."""
    theirs = Tokenizer.from_file(str(download(MS_MARCO) / "tokenizer.json"))
    return {length: (InputTokenizer(reranker.tokenizer, None, length, False, True), theirs) for length in (12, 13)}


def embed(service, texts, **options):
    return np.array([entry["embedding"] for entry in ask(service, {"input": texts, **options})["data"]])


def refusal(service, body, route="invocations", headers=None):
    (chunk,) = chunks_for(service, body, headers, route)
    assert chunk.status == 400
    return chunk.data


def save_with_modules(folder, modules, model_type="bert", config=None, **options):
    transformer = Transformer(str(write_encoder(folder / "base", model_type, **config or {})), max_seq_length=40)
    model = SentenceTransformer(modules=[transformer, *modules], device="cpu", **options)
    model.save(str(folder / "saved"), create_model_card=False)
    return model, folder / "saved"


@pytest.mark.parametrize("model", [MINILM, E5], ids=["minilm", "e5"])
def test_embeddings_agree_with_sentence_transformers(model):
    folder = download(model)
    expected = SentenceTransformer(str(folder), device="cpu").encode([*TEXTS, SPACED])
    vectors = embed(driving.load(folder), [*TEXTS, SPACED])
    np.testing.assert_allclose(vectors, expected, atol=1e-3)
    assert (vectors * expected).sum(1).min() > 0.9999


def test_scores_agree_with_sentence_transformers(reranker):
    expected = CrossEncoder(str(download(MS_MARCO)), device="cpu").predict([(QUERY, text) for text in TEXTS])
    results = ask(reranker, {"query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]})["results"]
    assert [entry["index"] for entry in results] == np.argsort(-expected).tolist()
    assert [entry["relevance_score"] for entry in results] == pytest.approx(sorted(expected, reverse=True), abs=5e-3)
    assert results[0]["document"] == {"text": TEXTS[0]}
    (best,) = ask(reranker, {"query": QUERY, "documents": TEXTS[:2], "top_n": 1, "return_documents": False})["results"]
    assert best.keys() == {"index", "relevance_score"}


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("cls", "mean")], ids=str)
@pytest.mark.parametrize("include_prompt", [True, False])
def test_each_pooling_with_a_default_prompt(tmp_path, mode, include_prompt):
    prompts = {"prompts": {"query": "Monday, ", "document": ""}, "default_prompt_name": "query"}
    model, folder = save_with_modules(tmp_path, [Pooling(32, mode, include_prompt)], **prompts)
    texts = ["My garden", TEXT]
    service = load(folder)
    np.testing.assert_allclose(embed(service, texts), model.encode(texts), atol=1e-4)
    np.testing.assert_allclose(
        embed(service, texts, prompt_name="document"), model.encode(texts, prompt_name="document"), atol=1e-4
    )


@pytest.mark.parametrize(
    ("model_type", "config"), [("roberta", {}), ("mpnet", {}), ("qwen3", {"num_key_value_heads": 1, "head_dim": 8})]
)
def test_other_architectures_with_dense_layers(tmp_path, model_type, config):
    modules = [Pooling(32, "lasttoken"), Dense(32, 24), Dense(24, 16, False, torch.nn.Identity()), Normalize()]
    model, folder = save_with_modules(tmp_path, modules, model_type, config, truncate_dim=12)
    texts = ["My garden", "The capital of France is", TEXT]
    np.testing.assert_allclose(embed(load(folder), texts), model.encode(texts), atol=1e-4)


def test_a_plain_encoder_needs_the_option_and_stays_within_its_positions(tmp_path):
    folder = write_encoder(tmp_path, "roberta")
    model = SentenceTransformer(str(folder), device="cpu")
    model.max_seq_length = 62
    np.testing.assert_allclose(embed(load(folder, task="feature-extraction"), [TEXT]), model.encode([TEXT]), atol=1e-4)


def test_a_cross_encoder_that_names_no_activation_has_a_sigmoid(tmp_path):
    folder = write_reranker(tmp_path / "plain")
    model = CrossEncoder(str(folder), device="cpu", max_length=20)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    scores = ask(load(tmp_path / "saved"), {"query": "My garden", "texts": ["is green", TEXT]})
    np.testing.assert_allclose(
        np.ravel(scores), model.predict([("My garden", "is green"), ("My garden", TEXT)]), atol=1e-4
    )


def test_a_module_that_we_lack_is_refused(tmp_path):
    _, folder = save_with_modules(tmp_path, [Pooling(32), Dense(32, 32, use_residual=True)])
    with pytest.raises(LoadError, match="2_Dense is not supported"):
        load(folder)


def test_dimensions_and_base64(embedder):
    (whole,) = embed(embedder, TEXTS[0])
    (encoded,) = embed(embedder, TEXTS[0], dimensions=10, encoding_format="base64")
    np.testing.assert_allclose(
        np.frombuffer(base64.b64decode(encoded), "<f4"), whole[:10] / np.linalg.norm(whole[:10]), atol=1e-6
    )
    assert "at most the model's 384" in refusal(embedder, {"input": "a", "dimensions": 385})


def test_truncation_is_reported_or_refused(embedder):
    (chunk,) = chunks_for(embedder, {"input": TEXTS, "colour": "red", "user": "me"})
    assert (chunk.headers["X-Truncated-Inputs"], chunk.headers["X-Ignored-Parameters"]) == ("1", "colour")
    assert json.loads(chunk.data)["usage"]["prompt_tokens"] == sum(
        min(len(embedder.tokenizer.encode(text)), 256) for text in TEXTS
    )
    assert "input[4]: has more tokens than the limit of 256" in refusal(embedder, {"input": TEXTS, "truncate": False})


def test_a_text_is_cut_by_its_tokens_and_not_its_characters(embedder):
    (chunk,) = chunks_for(embedder, {"input": SPACED, "truncate": False})
    assert json.loads(chunk.data)["usage"]["prompt_tokens"] == len(embedder.tokenizer.encode(SPACED))
    assert "has 600001 characters, and the limit is 524288" in refusal(embedder, {"input": " " * 600_000 + "a"})
    left_cut = embed(embedder, ["b " * 300 + "a " * 254], truncation_direction="Left")
    np.testing.assert_allclose(left_cut, embed(embedder, ["a " * 254]), atol=1e-6)


WORDS = st.lists(st.sampled_from(["a ", "garden ", "鱼", "unaffable, ", " " * 400, "z" * 120]), max_size=25).map(
    "".join
)


@given(st.lists(WORDS, min_size=1, max_size=2), st.integers(12, 13), st.sampled_from(["left", "right"]))
def test_texts_are_cut_and_joined_as_their_tokenizer_does_it(short_tokenizers, sides, length, direction):
    ours, theirs = short_tokenizers[length]
    theirs.enable_truncation(length, direction=direction)
    expected = theirs.encode(*sides)
    (text,) = ours.tokenize([sides], TextOptions(length, cuts_left=direction == "left"))
    assert (text.token_ids, text.type_ids) == (expected.ids, expected.type_ids)
    theirs.no_truncation()
    assert text.is_truncated == (len(theirs.encode(*sides)) > length)


def test_lmis_forms(embedder, reranker):
    expected = embed(embedder, TEXTS[:2])
    np.testing.assert_allclose(ask(embedder, {"inputs": TEXTS[0]}), expected[0], atol=1e-5)
    for body in ({"inputs": TEXTS[:2]}, TEXTS[:2]):
        np.testing.assert_allclose(ask(embedder, body), expected, atol=1e-5)
    (chunk,) = chunks_for(embedder, b'{"inputs": "a"}\n{"inputs": 5}', {"content-type": "application/jsonlines"})[1:]
    assert "inputs: should be text" in chunk.data
    from_a_client = {"content-type": "application/jsonlines", "x-stainless-lang": "python"}
    assert all('"embedding"' in line.data for line in chunks_for(embedder, b'{"input": "a"}\n' * 2, from_a_client))

    (score,) = ask(reranker, {"query": QUERY, "texts": TEXTS[:1]})
    assert ask(reranker, {"key": QUERY, "value": TEXTS[0]}) == score
    assert ask(reranker, [{"text": QUERY, "text_pair": TEXTS[0]}]) == [score]


def test_lmis_body_gets_unit_vectors_with_no_default_prompt_and_every_dimension(tmp_path):
    settings = {"prompts": {"query": "Monday, "}, "default_prompt_name": "query", "truncate_dim": 12}
    model, folder = save_with_modules(tmp_path, [Pooling(32)], **settings)
    service = load(folder)
    np.testing.assert_allclose(embed(service, TEXT)[0], model.encode(TEXT), atol=1e-4)
    model.truncate_dim = None
    raw = model.encode(TEXT, prompt="")
    np.testing.assert_allclose(ask(service, {"inputs": TEXT}), raw / np.linalg.norm(raw), atol=1e-4)
    np.testing.assert_allclose(ask(service, {"inputs": TEXT, "normalize": False}), raw, atol=1e-4)


@pytest.mark.parametrize(("option", "mode"), [("cls", "cls"), ("mean_sqrt_len", "mean_sqrt_len_tokens")])
def test_lmis_options_replace_the_checkpoints_pooling_and_normalization(tmp_path, option, mode):
    model, folder = save_with_modules(tmp_path, [Pooling(32, "max"), Normalize()])
    raw = SentenceTransformer(modules=[model[0], Pooling(32, mode)], device="cpu").encode(TEXT)
    service = load(folder, pooling=option, normalize=False)
    np.testing.assert_allclose(ask(service, {"inputs": TEXT}), raw, atol=1e-4)
    np.testing.assert_allclose(embed(service, TEXT)[0], raw, atol=1e-4)
    np.testing.assert_allclose(embed(service, TEXT, normalize=True)[0], raw / np.linalg.norm(raw), atol=1e-4)


def test_lmis_and_teis_scores_go_through_a_sigmoid_unless_they_are_raw(reranker):
    oracle = CrossEncoder(str(download(MS_MARCO)), device="cpu")
    pairs, body = [(QUERY, text) for text in TEXTS[:2]], {"query": QUERY, "texts": TEXTS[:2]}
    logits, scores = oracle.predict(pairs), oracle.predict(pairs, activation_fn=torch.nn.Sigmoid())
    np.testing.assert_allclose(np.ravel(ask(reranker, body)), scores, rtol=5e-3)
    for raw_scores, expected in ((None, scores), (True, logits)):
        (chunk,) = chunks_for(reranker, body | {"raw_scores": raw_scores, "return_text": True}, route="rerank")
        assert json.loads(chunk.data) == [
            {"index": index, "score": pytest.approx(expected[index], rel=5e-3), "text": TEXTS[index]}
            for index in (0, 1)
        ]
        assert "X-Ignored-Parameters" not in chunk.headers


def test_lmis_options_for_a_reranker(tmp_path, caplog):
    folder = write_reranker(tmp_path)
    service = load(folder, task="text_embedding", reranking=True, sigmoid=False, pooling="cls")
    logit = CrossEncoder(str(folder), device="cpu").predict(("My garden", "is"), activation_fn=torch.nn.Identity())
    assert ask(service, {"key": "My garden", "value": "is"}) == pytest.approx([logit], abs=1e-4)
    assert "no effect on a model that reranks: pooling\n" in caplog.text


def test_text_for_the_wrong_kind_of_model_is_told_so(embedder, reranker, mpt_service):
    for body in (
        {"messages": [{"role": "user"}]},
        {"prompt": "a"},
        {"inputs": "a", "parameters": {"max_new_tokens": 5}},
    ):
        assert "is an embedding model, so it cannot generate text" in refusal(embedder, body)
    assert "cannot generate text" in refusal(embedder, {"input": "a"}, "responses")
    assert "cannot rerank" in refusal(embedder, {"query": "a", "documents": ["b"]})
    assert "is a cross-encoder, so it cannot embed" in refusal(reranker, {"input": "a"}, "embeddings")
    for body, route in (
        ({"input": "a"}, "embeddings"),
        ({"input": ["a"]}, "invocations"),
        ({"query": "a", "documents": ["b"]}, "invocations"),
    ):
        assert "generates text, so it cannot embed, rerank or classify" in refusal(mpt_service, body, route)
    with pytest.raises(LoadError, match="embeds, reranks or classifies"):
        LLM(download(MINILM))


def test_token_ids_from_another_tokenizer_are_refused(embedder):
    assert "check_embedding_ctx_length=False" in refusal(embedder, {"input": [[9906, 1917]]})


def test_unknown_keys_and_repeated_documents_are_bounded(embedder, reranker):
    assert "the limit is 262144" in refusal(embedder, {"input": "a", "unknown": [1] * 300_000})
    body = {"query": "a", "documents": ["b " * 2_500_000] * 2}
    assert "10000000 characters for its reply to repeat" in refusal(reranker, body)
    assert len(ask(reranker, body | {"return_documents": False})["results"]) == 2


def hold_first_batch(service):
    """Return the list of every batch's size, and the event that lets the first one run."""
    runner = service.model.engine.runner
    sizes, release, launch = [], threading.Event(), runner.launch

    def held(step, previous):
        sizes.append(len(step))
        release.wait()
        return launch(step, previous)

    runner.launch = held
    return sizes, release


def submit(service, texts):
    replies = SimpleQueue()
    return replies, service.submit(RawRequest(json.dumps({"input": texts}).encode()), replies.put)


def test_requests_share_batches_and_fail_alone(tmp_path):
    """Only transformers' code can fail on one text."""
    folder = write_encoder(tmp_path, "electra")
    service = load(folder, task="text-embedding", max_rolling_batch_size=6, max_queued_requests=0)
    model, (bad,) = service.model.engine.runner.model, service.tokenizer.encode("!")
    run, model.run = model.run, lambda texts: 1 / 0 if any(bad in text.token_ids for text in texts) else run(texts)
    sizes, release = hold_first_batch(service)
    submit(service, "first")
    hosts.wait_until(lambda: sizes)
    requests = [submit(service, text) for text in ("a", "b", "a!", "c", "d")]
    assert submit(service, "one too many")[0].get().status == 429
    requests.pop()[1]()  # its client leaves
    release.set()
    assert [replies.get(timeout=60).status for replies, _ in requests] == [200, 200, 500, 200]
    assert sizes[:2] == [1, 4]


def test_a_large_request_does_not_hold_up_a_small_one():
    service = load(download(MINILM), max_rolling_batch_prefill_tokens=12)
    sizes, release = hold_first_batch(service)
    large, _ = submit(service, ["a"] * 200)
    hosts.wait_until(lambda: sizes)
    assert service.metrics.registry.get_sample_value("djl_llm_queued_sequences") == 200 - sizes[0]
    finished_after = SimpleQueue()
    service.submit(RawRequest(b'{"input": "b"}'), lambda _: finished_after.put(len(sizes)))
    release.set()
    assert finished_after.get(timeout=60) < 10  # of the large one's 50
    assert len(json.loads(large.get(timeout=60).data)["data"]) == 200


@pytest.mark.parametrize("host", ["thread", "engine", "serving"])
def test_openais_client_needs_only_the_base_url(embedder, host):
    with (
        hosts.start(host, download(MINILM)) as server,
        openai.OpenAI(base_url=f"{server.url}/invocations", api_key="-") as client,
    ):
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda text: client.embeddings.create(model="m", input=text), TEXTS))
        vectors = [type(reply).model_validate(reply.to_dict()).data[0].embedding for reply in replies]
        np.testing.assert_allclose(vectors, embed(embedder, TEXTS), atol=1e-5)
        with pytest.raises(openai.BadRequestError) as raised:
            client.responses.create(model="m", input="Hi")
        assert "cannot generate text" in str(raised.value.body)


def test_a_package_keeps_the_modules_and_runs_under_the_toolkit(tmp_path, monkeypatch):
    monkeypatch.setattr("handlers.cli.package.download_wheels", lambda *_: {})
    model, folder = save_with_modules(tmp_path, [Pooling(32, "max"), Dense(32, 8)])
    assert djl_llm("package", folder, tmp_path / "package", "--target", "sagemaker-hf").exit_code == 0
    service = sagemaker.model_fn(str(tmp_path / "package"))
    assert isinstance(service, EmbeddingService)
    reply = sagemaker.predict_fn(sagemaker.input_fn('{"inputs": ["My garden"]}', "application/json"), service)
    np.testing.assert_allclose(reply, model.encode(["My garden"], normalize_embeddings=True), atol=1e-3)


def test_a_long_query_with_a_long_document(reranker):
    pairs = [(TEXT * 6, TEXT * 5), (TEXT * 5, "." * 9000)]
    expected = CrossEncoder(str(download(MS_MARCO)), device="cpu").predict([pairs[0], (TEXT * 5, "." * 800)])
    body = {"inputs": [{"text": query, "text_pair": text} for query, text in pairs], "raw_scores": True}
    np.testing.assert_allclose(np.ravel(ask(reranker, body)), expected, atol=5e-3)


def test_a_model_that_fails_every_batch_gives_up(tmp_path):
    service = load(save_with_modules(tmp_path, [Pooling(32)])[1])
    service.model.engine.runner.forward = lambda _: 1 / 0
    assert chunks_for(service, {"input": "a"})[0].status == 500
    assert "must be loaded again" in str(service.failure.result(timeout=60))
    assert chunks_for(service, {"input": "a"})[0].status == 503
