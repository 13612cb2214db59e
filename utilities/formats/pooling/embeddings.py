"""The formats of embedding: OpenAI's, LMI's, Text Embeddings Inference's (TEI) and the Hugging Face toolkit's."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from utilities.formats.openai import OpenAiRenderer
from utilities.formats.parameters import Integer
from utilities.formats.pooling.base import BATCH, PoolingBody, Results, Sides, Texts


class EmbeddingBody(PoolingBody):
    ACTION = "embed"

    dimensions: Integer | None = Field(None, ge=1)
    normalize: bool | None = None

    def count_numbers(self, width: int) -> int:
        return len(self.sequences) * (self.dimensions or width)


class OpenAiEmbeddings(EmbeddingBody):
    FIELD = "input"
    RENDERER = OpenAiRenderer

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"

    @property
    def sequences(self) -> Sequence[Sides]:
        return list(zip(self.input))

    def count_numbers(self, width: int) -> int:
        return 0 if self.encoding_format == "base64" else super().count_numbers(width)

    def render(self, results: Results) -> Any:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode(vector)}
            for index, vector in enumerate(results.vectors)
        ]
        return {"object": "list", "data": data, "model": self.model or results.model_name, "usage": results.usage}

    def _encode(self, vector: NDArray[np.float32]) -> Any:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class LmiEmbeddings(EmbeddingBody):
    """LMI answers with a bare array for each text, or with that array alone if the text was not in a list."""

    FIELD = "inputs"
    HAS_LMI_DEFAULTS = True

    inputs: Texts
    is_batch: bool  # set by `detect_pooling_format`

    @property
    def sequences(self) -> Sequence[Sides]:
        return list(zip(self.inputs))

    def render(self, results: Results) -> Any:
        return (results.vectors if self.is_batch else results.vectors[0]).tolist()


class ToolkitEmbeddings(LmiEmbeddings):
    """The toolkit's sentence-embeddings task."""

    FIELD = "sentences"
    HAS_LMI_DEFAULTS = False

    inputs: Texts = Field(alias="sentences")

    def render(self, results: Results) -> Any:
        return {"embeddings": super().render(results)}


class TeiSimilarity(EmbeddingBody):
    """Asks for the cosine of one text's vector with each of the others'."""

    HAS_LMI_DEFAULTS = True

    source_sentence: str
    sentences: Annotated[list[str], BATCH]

    @property
    def sequences(self) -> Sequence[Sides]:
        return list(zip([self.source_sentence, *self.sentences]))

    def name_sequence(self, index: int) -> str:
        return f"sentences[{index - 1}]" if index else "source_sentence"

    def count_numbers(self, width: int) -> int:
        return len(self.sentences)

    def render(self, results: Results) -> Any:
        vectors = unit(results.vectors)
        return (vectors[1:] * vectors[0]).sum(axis=1).tolist()


class ToolkitSimilarity(TeiSimilarity):
    HAS_LMI_DEFAULTS = False

    def render(self, results: Results) -> Any:
        return {"similarities": super().render(results)}


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    unit_vectors: NDArray[np.float32] = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return unit_vectors
