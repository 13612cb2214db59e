"""The formats of reranking: that of Cohere, Jina and vLLM, and those of LMI, TEI and the Hugging Face toolkit."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from utilities.formats.openai import OpenAiRenderer
from utilities.formats.parameters import Integer
from utilities.formats.pooling.base import BATCH, Pair, Results, ScoringBody, Sides, Texts

MAX_INSTRUCTION_LENGTH = 8192


def _unwrap_text(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and "text" in value else value


class RerankBody(ScoringBody):
    ACTION = "rerank"

    instruction: str | None = Field(None, max_length=MAX_INSTRUCTION_LENGTH)

    @property
    def prompt(self) -> str | None:
        return self.instruction


class Rerank(RerankBody):
    FIELD = "documents"
    RENDERER = OpenAiRenderer

    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_unwrap_text)]], BATCH]
    top_n: Integer = Field(0, ge=0)  # 0 returns them all
    return_documents: bool = True

    @property
    def sequences(self) -> Sequence[Sides]:
        return [(self.query, document) for document in self.documents]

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
            "usage": results.usage,
        }


class LmiPairs(RerankBody):
    """LMI answers with an array of one score for each pair, or with that array alone if the pair was not in a list."""

    FIELD = "inputs"
    HAS_LMI_DEFAULTS = True

    inputs: Annotated[list[Pair], BATCH]
    is_batch: bool  # set by `detect_pooling_format`

    @property
    def sequences(self) -> Sequence[Sides]:
        return self.inputs

    def render(self, results: Results) -> Any:
        return (results.vectors if self.is_batch else results.vectors[0]).tolist()


class ToolkitPairs(LmiPairs):
    """The toolkit's sentence-ranking task."""

    HAS_LMI_DEFAULTS = False

    def render(self, results: Results) -> Any:
        scores = results.vectors[:, 0].tolist()
        return {"scores": scores if self.is_batch else scores[0]}


class LmiRerank(RerankBody):
    FIELD = "texts"
    HAS_LMI_DEFAULTS = True

    query: str
    texts: Texts

    @property
    def sequences(self) -> Sequence[Sides]:
        return [(self.query, text) for text in self.texts]

    def render(self, results: Results) -> Any:
        return results.vectors.tolist()


class TeiRerank(LmiRerank):
    """LMI's body on a rerank route, where it comes from a client of Hugging Face's Text Embeddings Inference."""

    return_text: bool = False

    @property
    def repeated_characters(self) -> int:
        return sum(map(len, self.texts)) if self.return_text else 0

    def render(self, results: Results) -> Any:
        ranked = [{"index": index, "score": score} for index, (score,) in enumerate(results.vectors.tolist())]
        if self.return_text:
            ranked = [entry | {"text": text} for entry, text in zip(ranked, self.texts, strict=True)]
        return sorted(ranked, key=itemgetter("score"), reverse=True)


class ToolkitRerank(TeiRerank):
    """The same body inside `inputs`."""

    HAS_LMI_DEFAULTS = False

    return_text: bool = Field(False, alias="return_documents")
