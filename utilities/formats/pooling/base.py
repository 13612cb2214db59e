"""What the bodies for embedding, reranking and classifying have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from utilities.formats.base import Renderer
from utilities.formats.callers import without_caller_keys
from utilities.formats.lmi import LmiRenderer
from utilities.formats.parameters import ModelName

MAX_TEXTS = 2048  # as at OpenAI

Action: TypeAlias = Literal["embed", "rerank", "classify"]
Sides: TypeAlias = Sequence[str]  # what the model reads at once: a text, or a pair of texts


def _list_texts(value: Any) -> Any:
    """Accept a lone text. Token ids are refused, because clients make them with OpenAI's tokenizer and not ours."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first[0] if isinstance(first, list) and first else first, int):
        raise ValueError("should be text, and not token ids. In LangChain, set check_embedding_ctx_length=False")
    return [value] if isinstance(value, str) else value


def _list_sides(value: Any) -> Any:
    """Accept a lone text, and a pair as an object with transformers' keys or LMI's."""
    if not isinstance(value, dict):
        return [value] if isinstance(value, str) else value
    text, text_pair = value.get("text", value.get("key")), value.get("text_pair", value.get("value"))
    if text is None:
        raise ValueError("should have the key text, and for a pair text_pair")
    return [text] if text_pair is None else [text, text_pair]


BATCH = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
Texts = Annotated[list[str], BATCH, BeforeValidator(_list_texts)]
Pair = Annotated[list[str], Field(min_length=2, max_length=2), BeforeValidator(_list_sides)]
TextOrPair = Annotated[list[str], Field(min_length=1, max_length=2), BeforeValidator(_list_sides)]
Direction: TypeAlias = Literal["left", "right", "Left", "Right"]


class Results(NamedTuple):
    """What a reply is written from."""

    vectors: NDArray[np.float32]  # [texts, dimensions], or the scores [texts, labels]
    labels: Sequence[str]
    tokens: int
    model_name: str
    request_id: str

    @property
    def usage(self) -> dict[str, int]:
        return {"prompt_tokens": self.tokens, "total_tokens": self.tokens}


class PoolingBody(BaseModel):
    """A request in one of the formats. A subclass has that format's keys, and writes its reply."""

    model_config = ConfigDict(extra="allow")
    ACTION: ClassVar[Action]
    FIELD: ClassVar[str]  # the key that holds the texts
    RENDERER: ClassVar[type[Renderer]] = LmiRenderer  # writes its errors
    # LMI and Text Embeddings Inference normalize every vector and put every score through a sigmoid. They read neither
    # a checkpoint's default prompt nor its number of dimensions. The other formats get sentence-transformers' numbers.
    HAS_LMI_DEFAULTS: ClassVar[bool] = False
    LIMIT_FIELD: ClassVar[str]  # the key of `token_limit`, if the format has one
    HOW_TO_TRUNCATE: ClassVar[str] = "set truncate to true"

    model: ModelName | None = None
    prompt_name: str | None = Field(None, max_length=128)
    truncate: bool = True
    truncation_direction: Direction | None = None

    @property
    @abstractmethod
    def sequences(self) -> Sequence[Sides]: ...

    def name_sequence(self, index: int) -> str:
        """Say where a sequence is in the body, for an error message."""
        return f"{self.FIELD}[{index}]"

    @property
    def prompt(self) -> str | None:
        """What goes before each text in place of the checkpoint's prompt."""
        return None

    @property
    def token_limit(self) -> int | None:
        """The length that the request has its texts cut to, which implies `truncate`."""
        return None

    @property
    def adds_special_tokens(self) -> bool:
        return True

    @property
    def repeated_characters(self) -> int:
        """How much of its texts the reply quotes."""
        return 0

    def count_numbers(self, width: int) -> int:
        """Return how many numbers the reply writes out, if the model gives `width` for each text."""
        return len(self.sequences)

    @property
    def ignored_keys(self) -> list[str]:
        return list(without_caller_keys(self.model_extra or {}))  # nothing is cached here, so callers are apart anyway

    @abstractmethod
    def render(self, results: Results) -> Any: ...


class ScoringBody(PoolingBody):
    """A request for a reranker or a classifier."""

    raw_scores: bool | None = None

    @property
    def score_function(self) -> str | None:
        """What the request puts the logits through: softmax, sigmoid or none."""
        return "none" if self.raw_scores else None
