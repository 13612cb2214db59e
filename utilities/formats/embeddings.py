"""The wire formats of embedding and reranking: OpenAI's embeddings, the rerank API of Cohere and Jina, and LMI's."""

from __future__ import annotations

import base64
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from utilities.errors import RequestError
from utilities.formats.base import Renderer
from utilities.formats.callers import without_caller_keys
from utilities.formats.lmi import LmiRenderer
from utilities.formats.openai import OpenAiRenderer
from utilities.formats.parameters import Integer, ModelName
from utilities.types import Route

MAX_TEXTS = 2048  # as at OpenAI
GENERATION_KEYS = ("instructions", "max_output_tokens", "messages", "prompt", "stream", "text_inputs", "tools")
GENERATION_PARAMETERS = ("do_sample", "max_new_tokens", "max_tokens", "temperature")
EXPECTED_BODIES = (
    'Send a JSON object with "input" (OpenAI) or "inputs" (LMI) to embed, or "query" and "documents" to rerank'
)


def _list_texts(value: Any) -> Any:
    """Accept a lone text. Token ids are refused, because clients make them with OpenAI's tokenizer and not ours."""
    if isinstance(value, list) and value and isinstance(value[0], int | list):
        raise ValueError("should be text, and not token ids. In LangChain, set check_embedding_ctx_length=False")
    return [value] if isinstance(value, str) else value


def _unwrap_text(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and "text" in value else value


Texts = Annotated[list[str], Field(min_length=1, max_length=MAX_TEXTS), BeforeValidator(_list_texts)]


class Results(NamedTuple):
    """What a reply is written from."""

    vectors: NDArray[np.float32]  # [texts, dimensions], where a pair's one dimension is its score
    tokens: int
    model_name: str
    request_id: str


class EmbeddingRequest(BaseModel):
    """A request in one of the formats. A subclass has that format's keys, and writes its reply."""

    model_config = ConfigDict(extra="allow")
    FIELD: ClassVar[str]  # the key that holds the texts, for error messages
    RENDERER: ClassVar[type[Renderer]] = LmiRenderer  # writes its errors
    # LMI and Text Embeddings Inference normalize every vector and put every score through a sigmoid. They read neither
    # a checkpoint's default prompt nor its number of dimensions. The other formats get sentence-transformers' numbers.
    HAS_LMI_DEFAULTS: ClassVar[bool] = False

    model: ModelName | None = None
    prompt_name: str | None = Field(None, max_length=128)
    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    dimensions: Integer | None = Field(None, ge=1)
    normalize: bool | None = None
    raw_scores: bool | None = None

    @property
    @abstractmethod
    def texts(self) -> Sequence[str]: ...

    @property
    def queries(self) -> Sequence[str] | None:
        """For a cross-encoder, what each text is scored against. None asks for embeddings."""
        return None

    @property
    def repeated_characters(self) -> int:
        """How much of its texts the reply quotes."""
        return 0

    @property
    def ignored_keys(self) -> list[str]:
        for_other_models = ("dimensions", "normalize") if self.queries else ("raw_scores",)
        unknown = without_caller_keys(self.model_extra or {})  # nothing is cached here, so callers are apart anyway
        return [*unknown, *(key for key in for_other_models if getattr(self, key))]

    @abstractmethod
    def render(self, results: Results) -> Any: ...


class OpenAiEmbeddings(EmbeddingRequest):
    FIELD = "input"
    RENDERER = OpenAiRenderer

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"

    @property
    def texts(self) -> Sequence[str]:
        return self.input

    def render(self, results: Results) -> Any:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(results.vectors)
        ]
        usage = {"prompt_tokens": results.tokens, "total_tokens": results.tokens}
        return {"object": "list", "data": data, "model": self.model or results.model_name, "usage": usage}

    def _encode(self, vector: NDArray[np.float32]) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class Rerank(EmbeddingRequest):
    FIELD = "documents"
    RENDERER = OpenAiRenderer

    query: str
    documents: list[Annotated[str, BeforeValidator(_unwrap_text)]] = Field(min_length=1, max_length=MAX_TEXTS)
    top_n: Integer = Field(0, ge=0)  # 0 returns them all
    return_documents: bool = True

    @property
    def texts(self) -> Sequence[str]:
        return self.documents

    @property
    def queries(self) -> Sequence[str]:
        return [self.query] * len(self.documents)

    @property
    def repeated_characters(self) -> int:
        longest_first = sorted(map(len, self.documents), reverse=True)
        return sum(longest_first[: self.top_n or None]) if self.return_documents else 0

    def render(self, results: Results) -> Any:
        scores = results.vectors[:, 0]
        best_first = np.argsort(-scores, kind="stable")[: self.top_n or None].tolist()
        ranked: list[dict[str, Any]] = [
            {"index": index, "relevance_score": float(scores[index])} for index in best_first
        ]
        if self.return_documents:
            ranked = [entry | {"document": {"text": self.documents[entry["index"]]}} for entry in ranked]
        return {
            "id": f"rerank-{results.request_id}",
            "model": self.model or results.model_name,
            "results": ranked,
            "usage": {"prompt_tokens": results.tokens, "total_tokens": results.tokens},
        }


class LmiRequest(EmbeddingRequest):
    """LMI answers with a bare array for each text, or with that array alone if the text was not in a list."""

    FIELD = "inputs"
    HAS_LMI_DEFAULTS = True

    is_batch: bool  # set by `detect_embedding_format`

    def render(self, results: Results) -> Any:
        return (results.vectors if self.is_batch else results.vectors[0]).tolist()


class LmiEmbeddings(LmiRequest):
    inputs: Texts

    @property
    def texts(self) -> Sequence[str]:
        return self.inputs


class Pair(BaseModel):
    text: str = Field(validation_alias=AliasChoices("text", "key"))
    text_pair: str = Field(validation_alias=AliasChoices("text_pair", "value"))


class LmiPairs(LmiRequest):
    inputs: list[Pair] = Field(min_length=1, max_length=MAX_TEXTS)

    @property
    def texts(self) -> Sequence[str]:
        return [pair.text_pair for pair in self.inputs]

    @property
    def queries(self) -> Sequence[str]:
        return [pair.text for pair in self.inputs]


class LmiRerank(LmiRequest):
    FIELD = "texts"

    query: str
    documents: Texts = Field(alias="texts")

    @property
    def texts(self) -> Sequence[str]:
        return self.documents

    @property
    def queries(self) -> Sequence[str]:
        return [self.query] * len(self.documents)


class TeiRerank(LmiRerank):
    """LMI's body on a rerank route, where it comes from a client of Hugging Face's Text Embeddings Inference."""

    return_text: bool = False

    @property
    def repeated_characters(self) -> int:
        return sum(map(len, self.documents)) if self.return_text else 0

    def render(self, results: Results) -> Any:
        ranked = [{"index": index, "score": score} for index, (score,) in enumerate(results.vectors.tolist())]
        if self.return_text:
            ranked = [entry | {"text": text} for entry, text in zip(ranked, self.documents, strict=True)]
        return sorted(ranked, key=itemgetter("score"), reverse=True)


def asks_for_generation(body: Any, route: Route, headers: Mapping[str, str]) -> bool:
    """Whether a request is meant for a model that generates text."""
    if route in ("embeddings", "rerank") or not isinstance(body, dict):
        return False
    if route not in ("invocations", "tgi") or any(body.get(key) for key in GENERATION_KEYS):
        return True
    parameters, given = body.get("parameters"), body.get("input")
    if isinstance(parameters, dict) and any(key in parameters for key in GENERATION_PARAMETERS):
        return True
    # Under DJL, a Responses body may look just like one for embeddings. But for those, these clients name an encoding.
    from_openai_client = headers.get("x-stainless-lang") in ("python", "js")
    lists_items = isinstance(given, list) and any(isinstance(item, dict) for item in given[:1])
    return lists_items or (given is not None and from_openai_client and "encoding_format" not in body)


def detect_embedding_format(body: Any, route: Route) -> tuple[type[EmbeddingRequest], dict[str, Any]]:
    """Return a body's format, and its values under that format's keys. A key whose value is null counts as absent."""
    if isinstance(body, str):
        body = {"inputs": body}
    values = {key: value for key, value in body.items() if value is not None}
    if "texts" in values:
        return (TeiRerank if route == "rerank" else LmiRerank), values | {"is_batch": True}
    if route == "rerank" or "documents" in values:
        return Rerank, values
    if route == "embeddings" or "input" in values:
        return OpenAiEmbeddings, values
    if "text_pair" in values or "value" in values:
        values = {"inputs": values}
    if "inputs" not in values:
        raise RequestError(f"The body has no text. {EXPECTED_BODIES}")
    if isinstance(values.get("parameters"), dict):
        values = {key: value for key, value in values.pop("parameters").items() if value is not None} | values
    is_batch = isinstance(values["inputs"], list)
    items = values["inputs"] if is_batch else [values["inputs"]]
    holds_pairs = any(isinstance(item, dict) for item in items[:1])
    return (LmiPairs if holds_pairs else LmiEmbeddings), values | {"inputs": items, "is_batch": is_batch}
