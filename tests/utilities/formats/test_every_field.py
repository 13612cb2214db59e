"""Requests are built from the parameter models' own schemas, so a new field is covered as soon as it is declared."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import write_classifier, write_encoder, write_reranker
from tests.support.driving import chunks_for, load
from tests.support.tools import variation
from utilities.formats.anthropic import MessagesParameters
from utilities.formats.chat import ChatParameters
from utilities.formats.completions import CompletionParameters
from utilities.formats.lmi import LmiParameters
from utilities.formats.parameters import Parameters
from utilities.formats.pooling import classification, embeddings, rerank
from utilities.formats.pooling.base import PoolingBody
from utilities.formats.responses import ResponsesParameters
from utilities.formats.tokenize import TokenizeBody
from utilities.text.chat.templates import CHATML

MAX_TOKENS = 1024
MAX_CHARACTERS_PER_TOKEN = 3000  # a chunk with the longest model name and 20 alternatives
USER = [{"role": "user", "content": "z"}]
LONG = "z" * 5000
TEXTS = st.sampled_from(["z", "f", "", " \n", "🦊\0<|endoftext|>", "([", "z" * 100, LONG])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, -1, 2**70, 0.5, float("nan")]) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "value", "z"]), inner),
    max_leaves=3,
)
# What the fields that their models leave open hold in real requests.
OPEN_VALUES = st.sampled_from(
    [
        "required",
        "z+",
        ["z", "zz"],
        {"type": "object"},
        {"type": "json_object"},
        {"type": "regex", "value": "z{3}"},
        {"type": "json_schema", "schema": {"type": "array"}},
        {"choice": ["z"]},
        {"5": 1},
    ]
)


def flat(**usual):
    return lambda fields: usual | fields


def nested(inputs):
    return lambda fields: {"inputs": inputs, "parameters": fields}


def named(**usual):
    return lambda fields: {"inputs": usual | fields}


# For each format: its service, its model, its route, and how fields become a body.
FORMATS = {
    "LMI": ("text", LmiParameters, "invocations", nested(["z", "zz"])),
    "LMI's vLLM handler": ("lmi_compat", LmiParameters, "invocations", nested("z")),
    "TGI": ("text", LmiParameters, "generate_stream", nested("z")),
    "JumpStart": ("text", Parameters, "invocations", flat(text_inputs="z")),
    "dialogs": ("text", LmiParameters, "invocations", nested([USER])),
    "completions": ("text", CompletionParameters, "openai", flat(prompt="zzz")),
    "chat": ("text", ChatParameters, "openai", flat(messages=USER)),
    "Responses": ("text", ResponsesParameters, "responses", flat(input="z")),
    "Messages": ("text", MessagesParameters, "messages", flat(messages=USER, max_tokens=9)),
    "count_tokens": ("text", MessagesParameters, "count_tokens", flat(messages=USER)),
    "tokenize": ("text", TokenizeBody, "tokenize", flat(prompt="z")),
    "embeddings": ("embedding", embeddings.OpenAiEmbeddings, "embeddings", flat(input="z")),
    "LMI's embeddings": ("embedding", embeddings.LmiEmbeddings, "invocations", flat(inputs="z")),
    "rerank": ("reranking", rerank.Rerank, "rerank", flat(query="z", documents=["z"])),
    "TEI's rerank": ("reranking", rerank.TeiRerank, "rerank", flat(query="z", texts=["z"])),
    "LMI's pairs": ("reranking", rerank.LmiPairs, "invocations", flat(inputs={"key": "z", "value": "z"})),
    "the toolkit's embeddings": ("embedding", embeddings.ToolkitEmbeddings, "invocations", named(sentences="z")),
    "similarity": ("embedding", embeddings.ToolkitSimilarity, "tgi", named(source_sentence="z", sentences=["z"])),
    "the toolkit's pairs": ("reranking", rerank.ToolkitPairs, "invocations", flat(inputs=[["z", "z"]])),
    "the toolkit's rerank": ("reranking", rerank.ToolkitRerank, "invocations", named(query="z", texts=["z"])),
    "pipeline": ("classifying", classification.PipelineClassification, "invocations", flat(inputs="z")),
    "classify": ("classifying", classification.VllmTexts, "classify", flat(input="z")),
    "classify messages": ("classifying", classification.VllmMessages, "classify", flat(messages=USER)),
}


def values_of(schema, definitions):
    """Return a strategy for the values that fit a JSON schema, and that favours its limits."""
    if "$ref" in schema:
        return values_of(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return st.one_of([values_of(choice, definitions) for choice in choices])
    if "enum" in schema or "const" in schema:
        return st.sampled_from(schema.get("enum") or [schema["const"]])
    kind = schema.get("type")
    if kind in ("integer", "number"):
        limits = [schema[key] for key in ("maximum", "le", "minimum", "ge") if key in schema]
        return st.sampled_from([*limits, 2, 1, 20, 100, 2**70, *([0.5, 1e-300] if kind == "number" else [])])
    if kind == "array":
        items = st.lists(values_of(schema.get("items", {}), definitions), min_size=1, max_size=2)
        return items | items.map(lambda few: few[:1] * min(schema.get("maxItems", 50), 50))
    if "properties" in schema:
        fields = {name: values_of(field, definitions) for name, field in schema["properties"].items()}
        required = {name: fields.pop(name) for name in schema.get("required", [])}
        return st.fixed_dictionaries(required, optional=fields)
    if kind == "string":
        return TEXTS | st.just("z" * min(schema.get("maxLength", 1), len(LONG)))
    return {"boolean": st.booleans(), "null": st.none()}.get(kind, OPEN_VALUES | ANYTHING)


@pytest.fixture(scope="module")
def services(tiny_mpt, tmp_path_factory):
    small = {"max_request_tokens": MAX_TOKENS}
    return {
        "text": load(tiny_mpt, max_model_len=64, **small),
        "lmi_compat": load(tiny_mpt, max_model_len=64, lmi_compat=True, **small),
        "embedding": load(write_encoder(tmp_path_factory.mktemp("encoder")), task="text-embedding", **small),
        "reranking": load(write_reranker(tmp_path_factory.mktemp("reranker")), **small),
        "classifying": load(
            write_classifier(tmp_path_factory.mktemp("labels")), chat_template=CHATML.template, **small
        ),
    }


def spent(service):
    """Return how many tokens the service has generated, and how many of its requests have ended with a 5xx."""
    samples = [sample for metric in service.metrics.registry.collect() for sample in metric.samples]
    tokens = sum(sample.value for sample in samples if sample.name == "djl_llm_generated_tokens_total")
    errors = [sample for sample in samples if sample.name == "djl_llm_errors_total"]
    return tokens, sum(sample.value for sample in errors if int(sample.labels["status"]) >= 500)


@pytest.mark.parametrize("examples", [4, variation(12)])
@pytest.mark.parametrize("name", FORMATS)
def test_no_request_gets_a_5xx_or_passes_the_bounds(services, name, examples):
    kind, model, route, body_of = FORMATS[name]
    service, schema = services[kind], model.model_json_schema()
    fields = {key: values_of(field, schema.get("$defs", {})) for key, field in schema["properties"].items()}
    growth = 64 if route == "tokenize" else 10  # TGI's form lists an object for each token of the body
    statuses = set()

    def check(values):
        body = json.dumps(body_of(values)).encode()
        tokens_before, errors_before = spent(service)
        chunks = chunks_for(service, body, route=route)
        tokens, errors = spent(service)
        assert errors == errors_before, chunks[-1].data
        assert tokens - tokens_before <= MAX_TOKENS
        allowed = growth * len(body) + MAX_CHARACTERS_PER_TOKEN * (tokens - tokens_before + 64)
        assert sum(len(chunk.data) for chunk in chunks) <= allowed
        statuses.add(chunks[0].status)

    @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def vary_each_field(data):
        for key, values in fields.items():
            others = data.draw(st.lists(st.sampled_from(list(fields)), max_size=3))
            check({other: data.draw(fields[other]) for other in others} | {key: data.draw(values)})
            check({key: data.draw(ANYTHING)})

    vary_each_field()
    assert statuses == {200, 422 if name == "TGI" else 400}


def test_every_model_of_parameters_is_among_the_formats():
    def with_subclasses(model):
        return {model}.union(*map(with_subclasses, model.__subclasses__()))

    covered = {base for _, model, _, _ in FORMATS.values() for base in model.__mro__}
    assert with_subclasses(Parameters) | with_subclasses(PoolingBody) <= covered
