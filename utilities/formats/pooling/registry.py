"""Match a request to its format. Products share keys, so the route, the model's task and the client also count."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from utilities.errors import RequestError
from utilities.formats.base import Body
from utilities.formats.pooling.base import PoolingBody
from utilities.formats.pooling.classification import (
    HubClassification,
    PipelineClassification,
    TeiPredict,
    VllmMessages,
    VllmTexts,
)
from utilities.formats.pooling.embeddings import (
    LmiEmbeddings,
    OpenAiEmbeddings,
    TeiSimilarity,
    ToolkitEmbeddings,
    ToolkitSimilarity,
)
from utilities.formats.pooling.rerank import LmiPairs, LmiRerank, Rerank, TeiRerank, ToolkitPairs, ToolkitRerank
from utilities.settings import Task
from utilities.types import POOLING_ROUTES, Route

Values: TypeAlias = dict[str, Any]
Match: TypeAlias = tuple[type[PoolingBody], Values]

GENERATION_KEYS = (
    "instructions",
    "max_output_tokens",
    "previous_response_id",
    "prompt",
    "stream",
    "text_inputs",
    "tools",
)
GENERATION_PARAMETERS = ("do_sample", "max_completion_tokens", "max_new_tokens", "max_tokens", "temperature")
EXPECTED_BODIES = (
    'Send a JSON object with "input" or "inputs" to embed or classify, or "query" and "documents" to rerank'
)


def asks_for_generation(body: Body, route: Route, headers: Mapping[str, str], task: Task) -> bool:
    """Whether a request is meant for a model that generates text."""
    if route in POOLING_ROUTES or not isinstance(body, dict):
        return False
    if route not in ("invocations", "tgi") or any(body.get(key) for key in GENERATION_KEYS):
        return True
    parameters, given = body.get("parameters"), body.get("input")
    if isinstance(parameters, dict) and any(key in parameters for key in GENERATION_PARAMETERS):
        return True
    # Under DJL, a chat may look just like a conversation to classify, and a Responses body like one for embeddings.
    # But OpenAI's clients have no call that classifies, and for embeddings they name an encoding.
    from_openai_client = headers.get("x-stainless-lang") in ("python", "js")
    if body.get("messages"):
        return task == "text-embedding" or from_openai_client or any(key in body for key in GENERATION_PARAMETERS)
    lists_items = isinstance(given, list) and any(isinstance(item, dict) for item in given[:1])
    return lists_items or (given is not None and from_openai_client and "encoding_format" not in body)


def detect_pooling_format(body: Body, route: Route, headers: Mapping[str, str], task: Task) -> Match:
    """Return a body's format, and its values under that format's keys."""
    values = _without_nulls({"inputs": body} if isinstance(body, str) else body)
    if "texts" in values:
        return (TeiRerank if route == "rerank" else LmiRerank), values
    if route == "rerank" or "documents" in values:
        return Rerank, values
    if route == "embeddings" or ("input" in values and route != "classify" and _embeds(values, task)):
        return OpenAiEmbeddings, values
    if route == "classify" or "input" in values or "messages" in values:
        return (VllmMessages if "messages" in values else VllmTexts), values
    if isinstance(values.get("parameters"), dict):
        values = _without_nulls(values.pop("parameters")) | values
    if "candidate_labels" in values:
        raise RequestError("candidate_labels: zero-shot classification is not served. Send pairs of text and text_pair")
    if "inputs" not in values and not {"text_pair", "value"}.isdisjoint(values):
        values["inputs"] = {key: values.pop(key) for key in ("text", "text_pair", "key", "value") if key in values}
    if "inputs" not in values:
        raise RequestError(f"The body has no text. {EXPECTED_BODIES}")

    from_hub_client = "hf_hub/" in headers.get("user-agent", "")
    inputs = values.pop("inputs")
    if isinstance(inputs, dict) and not {"sentences", "texts"}.isdisjoint(inputs):
        return _match_named_inputs(values | _without_nulls(inputs), task, route == "similarity" or from_hub_client)
    return _match_inputs(inputs, values, route, task, from_hub_client)


def _match_named_inputs(values: Values, task: Task, wants_bare_list: bool) -> Match:
    """Match the toolkit's bodies whose `inputs` holds the arguments of one of sentence-transformers' tasks."""
    if "source_sentence" in values:
        return (TeiSimilarity if wants_bare_list else ToolkitSimilarity), values
    if "texts" in values:
        return ToolkitRerank, values
    if task == "text-embedding":
        return ToolkitEmbeddings, values | {"is_batch": isinstance(values.get("sentences"), list)}
    return ToolkitPairs, _with_rows(values.pop("sentences", None), values)


def _match_inputs(inputs: Any, values: Values, route: Route, task: Task, from_hub_client: bool) -> Match:
    """Match a body whose `inputs` is a text, a pair, or a list of either."""
    is_object = isinstance(inputs, dict)
    if isinstance(inputs, str) and "text_pair" in values:  # as in a row of a table
        inputs = {"text": inputs, "text_pair": values.pop("text_pair")}
    is_batch = isinstance(inputs, list)
    items = inputs if is_batch else [inputs]
    first = items[0] if items else None
    listed = values | {"inputs": items, "is_batch": is_batch}
    if route == "embed":
        return LmiEmbeddings, listed | {"is_batch": True}
    if route == "predict" or (task == "text-classification" and isinstance(first, list)):
        return TeiPredict, _with_rows(inputs, values)
    if task != "text-classification" and isinstance(first, dict):
        return LmiPairs, listed
    if task == "text-embedding":
        return LmiEmbeddings, listed
    if isinstance(first, list):
        return ToolkitPairs, listed
    if from_hub_client:
        return HubClassification, listed
    return PipelineClassification, listed | {"is_object": is_object}


def _with_rows(inputs: Any, values: Values) -> Values:
    """Add the inputs of a format in which a flat list of texts is one pair, and only a nested list is a batch."""
    is_batch = isinstance(inputs, list) and not any(isinstance(item, str) for item in inputs[:1])
    return values | {"inputs": inputs if is_batch else [inputs], "is_batch": is_batch}


def _embeds(values: Values, task: Task) -> bool:
    """Whether `input` is OpenAI's, for embeddings, and not vLLM's, to classify."""
    return task == "text-embedding" or "encoding_format" in values or "dimensions" in values


def _without_nulls(values: Mapping[str, Any]) -> Values:
    """Drop the keys whose value is null, but for `top_k`, which then asks for every label."""
    return {key: value for key, value in values.items() if value is not None or key == "top_k"}
